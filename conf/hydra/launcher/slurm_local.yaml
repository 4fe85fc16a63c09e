# submitit without a cluster, for trying a sweep out. Needs the slurm extra.
defaults:
  - submitit_local
  - _self_

timeout_min: 240
