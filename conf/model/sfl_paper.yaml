# Ren et al. 2018. docs/methods.md lists the departures.
name: sfl
pretrained: false # Unused; lets a sweep set the key for every model.
channels: luminance
flatten: false
context: false
patch: 15
taper: 0.0
ranks: [9, 5]
gamma: 1.0
rounds: 6

graph: patch # Or label: all pairs of like label.
neighbours: 10
heat: 0.25
normalise: true # false is the paper's literal sum.
repel: 0.0

samples: 4000
lesion_share: 0.5
hard_negatives: false
svm_c: 10.0
svm_gamma: 1.0
whiten: 0.0
smooth: 0.0

preprocessing:
  field_px: 650 # STARE's own scale.
  needs_colour: false
