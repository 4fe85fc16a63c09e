_target_: torch.optim.AdamW
lr: ${model.training.lr}
weight_decay: ${model.training.weight_decay}
betas: [0.9, 0.99]
fused: true
