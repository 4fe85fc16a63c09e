# Any network of segmentation_models.pytorch. Needs the smp extra.
defaults:
  - /network_base@_here_
  - _self_

name: smp
architecture: Unet
encoder: resnet18
