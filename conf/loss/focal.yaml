_target_: drusen.losses.FocalDiceLoss
gamma: 2.0
alpha: null # The weight of the lesion class, in (0, 1); null weights both classes equally.
dice_weight: ${model.training.dice}
