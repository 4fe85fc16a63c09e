# docs/configuration.md describes every key.
defaults:
  - _self_
  - command
  - dataset: synthetic
  - loss: null # A network's config selects these three.
  - optimizer: null
  - scheduler: null
  - model: drw
  - trainer: default
  - callbacks: default
  - logger: tensorboard
  - dataset@second_test: null # A second test set, as the papers use DRIVE.
  - experiment: null

seed: 0
resume: null # A last.ckpt to continue from.
init: null # A checkpoint to fine-tune, or "bundled".

# The LightningModule and the LightningDataModule. null selects them by the model and the data.
task:
  _target_: null
datamodule:
  _target_: null
