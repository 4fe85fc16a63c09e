# Concurrent jobs on this machine, spread over the visible GPUs. Needs the joblib extra.
defaults:
  - joblib
  - _self_

n_jobs: 2
