defaults:
  - /dataset_base@_here_
  - _self_

_target_: drusen.data.sources.StareSource
masks: null
