# @package _global_
# Fine-tune the bundled model on a few corrected masks. Needs dataset.manifest=FILE.
defaults:
  - override /dataset: manifest
  - override /model: drw

init: bundled

task: # Masks only, whatever labels the manifest has.
  _target_: drusen.tasks.DeepRandomWalkTask

dataset: # Ten images are too few for a test split, unless the manifest names one.
  test_fraction: 0
  val_fraction: 0.3

model:
  patches:
    batch_size: 8
    plaque_share: 0
  training:
    lr: 2e-3 # Times model.training.fine_tuning.
    epoch_steps: 50
    epochs: 6
