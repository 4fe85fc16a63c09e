# @package _global_
# Yan et al. 2018: the deep random walk against four methods, from 20 training images.
# The paper's whole schedule needs a GPU; trainer.max_steps shortens it.
dataset:
  train_count: 20

report:
  title: The protocol of Yan et al. 2018
  main: drw_paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: drw_paper,halt,liu,sfl_paper,zheng
