"""Segmentation losses: modules that map logits and soft targets `(B, 1, h, w)` to named terms."""

from drusen.losses.segmentation import BCEDiceLoss, FocalDiceLoss, compute_dice_loss

__all__ = ["BCEDiceLoss", "FocalDiceLoss", "compute_dice_loss"]
