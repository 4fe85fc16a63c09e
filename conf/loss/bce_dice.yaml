_target_: drusen.losses.BCEDiceLoss
dice_weight: ${model.training.dice}
