# How a network is trained. docs/configuration.md describes every key.
defaults:
  - override /loss@_global_.loss: bce_dice
  - override /optimizer@_global_.optimizer: adamw
  - override /scheduler@_global_.scheduler: trapezoid

pretrained: true # Or false, or a local model.safetensors of the encoder.
gradient_clip: 1.0

preprocessing:
  field_px: 1280
  balance: 0.5
  contrast: 0

patches:
  batch_size: ${by_device:8,64} # On a CPU, on a GPU.
  margin: 32
  lesion_share: 0.55
  bright_share: 0.14
  plaque_share: 0.08

augmentation:
  rotation: 180
  scale: 0.25
  stretch: 0.1
  bias_field: 0.06
  colour: 0.07
  contrast: 0
  sharpness: 0.2
  noise: 0.15

training:
  lr: ${by_device:2e-3,4e-3}
  fine_tuning: 0.15 # With init=, the factor on the default lr.
  keep_score: true # With init=, freeze what computes drusen_score.
  weight_decay: 0.05
  anneal: true
  dice: 1.0
  average: 0.1
  patches_per_photograph: 350
  epoch_steps: 2000
  epochs: 10
  patience: null
  compile: false # true, or a torch.compile mode such as reduce-overhead.
