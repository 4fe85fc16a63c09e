# Linear warm-up, a plateau, and linear decay to 0. Lengths are fractions of the run.
_target_: drusen.tasks.schedulers.TrapezoidLR
warmup: 0.03
decay: 0.7
anneal: ${model.training.anneal}
