# Needs the mlflow extra.
mlflow:
  _target_: pytorch_lightning.loggers.MLFlowLogger
  experiment_name: drusen
  tracking_uri: sqlite:///${output_dir}/mlflow.db
  artifact_location: ${output_dir}/mlflow
