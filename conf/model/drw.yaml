defaults:
  - /network_base@_here_
  - _self_

name: drw
encoder: resnet18 # Any timm name.
widths: [32, 48, 64]
low_level: 16
affinity_features: 3
alpha: 0.5 # 0 omits the random walk.
bound: 3.0
context: 128 # Built only where some images have a label and no mask. 0 ignores the labels.
