defaults:
  - _self_
  - command
  - dataset: synthetic
  - trainer: default

checkpoint: null
