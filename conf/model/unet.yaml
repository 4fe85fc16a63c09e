defaults:
  - /network_base@_here_
  - _self_

name: unet
encoder: resnet18 # Any timm name.
widths: [32, 48, 64]
