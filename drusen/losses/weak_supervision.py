"""Losses for whole images whose masks may be missing or model-labelled, and labels noisy."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, max_pool2d

# Lesions cover about 1% of a positive image, so the mean cross-entropy alone would be negligible.
_CROSS_ENTROPY_WEIGHT = 8.0
_DICE_SMOOTHING_PX = 100
_RECALL_WEIGHT = 0.5
_LABEL_NOISE = 0.03
_DISTILLATION_TEMPERATURE = 2.0


def compute_mask_loss(
    logits: Tensor, target: Tensor, pixel_weights: Tensor, background_weight: Tensor
) -> Tensor:
    """Cross-entropy plus each image's soft Dice loss, so that a lone druse or false mark counts.

    Args:
        logits: `(B, 1, H, W)`.
        target: `(B, 1, H, W)`, from 0 to 1.
        pixel_weights: `(B, 1, H, W)`; 0 outside the field of view, and for images with no mask.
        background_weight: `(B,)`, the weight of pixels over 3 pixels from any lesion.
            Below 1 it tolerates lesions that `target` omits, and still holds the boundaries.
    """
    is_near_lesion = max_pool2d(target, 7, 1, 3) > 0.5
    weights = pixel_weights * torch.where(is_near_lesion, 1, background_weight.view(-1, 1, 1, 1))
    cross_entropy = binary_cross_entropy_with_logits(logits, target, weights)
    probability = logits.sigmoid()
    total = (weights * (probability + target)).sum((1, 2, 3))
    overlap = (weights * probability * target).sum((1, 2, 3))
    dice_loss = (total - 2 * overlap) / (total + _DICE_SMOOTHING_PX)
    # The Dice loss has almost no gradient where the gate is closed; this term opens it.
    lesion_weights = weights * target
    missed = -(lesion_weights * logsigmoid(logits)).sum((1, 2, 3))
    recall_loss = missed / (lesion_weights.sum((1, 2, 3)) + _DICE_SMOOTHING_PX)
    return _CROSS_ENTROPY_WEIGHT * cross_entropy + (dice_loss + _RECALL_WEIGHT * recall_loss).mean()


def compute_label_loss(image_logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy for labels `(B, L)` that are wrong with a small probability; NaN is unknown.

    The loss of one label is bounded, so a mislabelled image need not be memorised.
    """
    probability = torch.where(labels > 0.5, image_logits, -image_logits).sigmoid()
    losses = -(_LABEL_NOISE + (1 - _LABEL_NOISE) * probability).log()
    return (losses * ~labels.isnan()).mean(0).sum()


def compute_distillation_loss(
    image_logits: Tensor, teacher_logits: Tensor, features: Tensor, teacher_features: Tensor
) -> Tensor:
    """Match a teacher's softened image logits `(B, L)` and feature directions `(B, C, h, w)`."""
    target = (teacher_logits / _DISTILLATION_TEMPERATURE).sigmoid()
    losses = binary_cross_entropy_with_logits(
        image_logits / _DISTILLATION_TEMPERATURE, target, reduction="none"
    )
    # Centred, as most of a token's norm is the same for every fundus image.
    centred = teacher_features - teacher_features.mean((0, 2, 3), keepdim=True)
    distance = 1 - torch.cosine_similarity(features, centred, dim=1)
    return _DISTILLATION_TEMPERATURE * losses.mean(0).sum() + 2 * distance.mean()
