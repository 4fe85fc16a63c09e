# @package _global_
# Ren et al. 2018: SFL against HALT and Liu, from 5 training images.
dataset:
  train_count: 5

report:
  title: The protocol of Ren et al. 2018
  main: sfl_paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: sfl_paper,halt,liu
