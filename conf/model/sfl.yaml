defaults:
  - sfl_paper
  - _self_

channels: rgb
flatten: true
context: true
patch: 11
taper: 2.0
ranks: [14, 3]
repel: 1.0
hard_negatives: true
samples: 20000
lesion_share: 0.12
svm_c: 1.0
whiten: 0.6
smooth: 0.7

preprocessing:
  field_px: 800
  needs_colour: true
