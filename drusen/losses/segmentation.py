"""Per-pixel losses combined with the soft Dice loss."""

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.ops import sigmoid_focal_loss

from drusen.errors import require


def compute_dice_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return the soft Dice loss of the whole batch: most single patches contain no lesion."""
    probability = logits.sigmoid()
    return 1 - (2 * (probability * target).sum() + 1) / (probability.sum() + target.sum() + 1)


class BCEDiceLoss(nn.Module):
    """Binary cross-entropy plus `dice_weight` times the soft Dice loss."""

    def __init__(self, dice_weight: float) -> None:
        super().__init__()
        self.dice_weight = dice_weight

    def forward(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return the total as `loss`, and its terms for logging."""
        cross_entropy = binary_cross_entropy_with_logits(logits, target)
        dice_loss = compute_dice_loss(logits, target)
        loss = cross_entropy + self.dice_weight * dice_loss
        return {"loss": loss, "cross_entropy": cross_entropy, "dice_loss": dice_loss}


class FocalDiceLoss(nn.Module):
    """The focal loss plus `dice_weight` times the soft Dice loss.

    Args:
        gamma: The exponent that down-weights well-classified pixels. 0 gives cross-entropy.
        alpha: The weight of the lesion class, in (0, 1), or None to weight both classes by 1.
        dice_weight: The weight of the Dice term.
    """

    def __init__(self, gamma: float, alpha: float | None, dice_weight: float) -> None:
        super().__init__()
        require(gamma >= 0, f"loss.gamma must be at least 0, got {gamma}")
        require(alpha is None or 0 < alpha < 1, f"loss.alpha must be in (0, 1), got {alpha}")
        self.gamma = gamma
        self.alpha = -1 if alpha is None else alpha  # torchvision's value for no weighting.
        self.dice_weight = dice_weight

    def forward(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return the total as `loss`, and its terms for logging."""
        focal_loss = sigmoid_focal_loss(logits, target, self.alpha, self.gamma, "mean")
        dice_loss = compute_dice_loss(logits, target)
        loss = focal_loss + self.dice_weight * dice_loss
        return {"loss": loss, "focal_loss": focal_loss, "dice_loss": dice_loss}
