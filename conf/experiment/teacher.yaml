# @package _global_
# The teacher of experiment=bundled, whose context head reads a fine-tuned DINOv2. It needs a GPU.
defaults:
  - bundled
  - _self_

model:
  name: teacher
  widths: [32, 48, 64]
  alpha: 0
  training:
    lr: 1e-3
    average: 0.15
    epochs: 1

task:
  background_weight: 0.3
