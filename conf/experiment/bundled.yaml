# @package _global_
# A drusen model from image labels: weak supervision on whole images. With dataset=manifest it
# trains on your own labels. docs/weak-supervision.md adds the teacher.
defaults:
  - override /dataset: public
  - override /model: drw

model:
  widths: [32, 48, 64, 96]
  context: 128
  preprocessing:
    field_px: 640
    balance: 1.0
  training:
    lr: ${by_device:5e-4,1.5e-3}
    average: 0.05
    epochs: 5

task:
  _target_: drusen.tasks.weak_supervision.WeakSupervisionTask
  teacher: null
  background_weight: 0.6

datamodule:
  _target_: drusen.data.image_datamodule.ImageDataModule
  batch_size: ${by_device:4,32}
  passes_per_epoch: ${by_device:1,20}
