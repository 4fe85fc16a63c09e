# Optuna, maximising the validation AUPR. Needs the optuna extra.
defaults:
  - optuna
  - _self_

direction: maximize
n_trials: 20
n_jobs: 1
sampler:
  seed: 0 # A repeated command then repeats its trials, and finds those that it has finished.
