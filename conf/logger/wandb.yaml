# Needs the wandb extra.
wandb:
  _target_: pytorch_lightning.loggers.WandbLogger
  save_dir: ${output_dir}
  project: drusen
  offline: true
