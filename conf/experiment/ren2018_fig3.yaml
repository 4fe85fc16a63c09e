# @package _global_
# Fig. 3 of Ren et al. 2018: SFL's accuracy by patch size and by each rank.
defaults:
  - override /model: sfl_paper

dataset:
  train_count: 5

rank_sweep:
  patches: [9, 15, 25, 35]
  ranks: [1, 3, 5, 7, 9, 11, 13, 15] # Each rank in turn, with the other as in model.ranks.
  pixels: 60000 # Sampled from the images that are scored.
