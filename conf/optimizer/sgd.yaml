_target_: torch.optim.SGD
lr: ${model.training.lr}
weight_decay: ${model.training.weight_decay}
momentum: 0.9
