# Yan et al. 2018. docs/methods.md lists the departures.
defaults:
  - /network_base@_here_
  - _self_
  - override /optimizer@_global_.optimizer: sgd

name: drw_paper
window: ${dataset.window}
stride: ${dataset.stride}
alpha: 0.5
threshold: 0.01
gradient_clip: null

preprocessing:
  field_px: 650 # STARE's own scale.
  balance: 1.0

patches:
  batch_size: 16
  margin: 48 # Context for the seed only: the network's input is the window.
  lesion_share: 0.5
  bright_share: 0
  plaque_share: 0

augmentation:
  scale: 0
  stretch: 0.2
  bias_field: 0.1
  colour: 0
  sharpness: 0
  noise: 0

training:
  lr: 1e-3
  fine_tuning: 1.0
  weight_decay: 0.0
  anneal: false
  dice: 0.0
  average: 0
  patches_per_photograph: 144000 # 2.88 million for the paper's 20 images.
  epoch_steps: 180000
  epochs: 30
