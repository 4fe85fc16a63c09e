# An entry whose `enabled` is false, 0 or null is omitted. Checkpointing is not optional.
weight_averaging:
  _target_: drusen.callbacks.ProportionalEMA
  enabled: ${.fraction}
  fraction: ${oc.select:model.training.average,0}

early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  enabled: ${.patience}
  monitor: val/score
  mode: max
  check_on_train_epoch_end: false # A resumed run can end an epoch without validating again.
  patience: ${oc.select:model.training.patience,null}

lr_monitor:
  _target_: pytorch_lightning.callbacks.LearningRateMonitor
  enabled: ${oc.select:optimizer._target_,false}

throughput:
  _target_: drusen.callbacks.ThroughputLogger

images:
  _target_: drusen.callbacks.ImageLogger
