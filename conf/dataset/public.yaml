defaults:
  - /dataset_base@_here_
  - _self_

_target_: drusen.data.sources.public.PublicSource
collections: [odir, odir-look-alikes, stare, deepdrid, fives, idrid-landmarks]
pseudo_labels: null # The output directory of recipes.pseudo_labels.
