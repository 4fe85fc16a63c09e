# Shared by train and evaluate.
defaults:
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

# By default outputs/<a name derived from the command line>.
output_dir: ${oc.env:DRUSEN_OUTPUT_DIR,outputs/run}

hydra:
  run:
    dir: ${output_dir}
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
  output_subdir: null # The job writes .hydra/ itself, after checking that the directory is its own.
  callbacks:
    sweep:
      _target_: drusen.sweeps.callback.SweepCallback
  help:
    template: |
      Usage: drusen-${hydra.job.config_name} [-m] [GROUP=NAME]... [KEY=VALUE]...

      Groups:
      $APP_CONFIG_GROUPS
      Common keys: dataset.root=DIR  output_dir=DIR  trainer.devices=N
        train:     trainer.max_time=00:00:20:00  seed=0  resume=FILE  init=FILE
        evaluate:  checkpoint=FILE

      -m sweeps over values with commas, as in seed=0,1,2. --cfg job lists every key.
