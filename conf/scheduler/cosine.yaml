# Linear warm-up over a fraction of the run, and cosine decay to 0.
_target_: drusen.tasks.schedulers.CosineLR
warmup: 0.03
