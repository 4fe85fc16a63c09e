defaults:
  - default
  - _self_

strategy: ddp
devices: auto # Every GPU, or two CPU processes.
