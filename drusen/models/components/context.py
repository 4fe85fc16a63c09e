"""The context head: coarse logit maps from deep features, and their pooling over an image."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

# The channels of a context map, and the columns of its pooled logits.
IMAGE_LABELS = ("drusen", "other_lesion", "ungradable")
# A region of this many pixels with logit x gives the image the logit x.
_REFERENCE_AREA_PX = 1024
_PRIOR_LOGIT = -4.0


class HeadOutputs(NamedTuple):
    """The outputs of a network with a context head, for a batch of images.

    Attributes:
        logits: `(B, 1, H, W)`, the segmentation logits, gated by the context's first channel.
        context: `(B, 3, H, W)`, a logit map for each of `IMAGE_LABELS`.
        features: `(B, C, h, w)`, the context head's input.
    """

    logits: Tensor
    context: Tensor
    features: Tensor


class ContextHead(nn.Module):
    """Predicts a logit map for each of `IMAGE_LABELS`, upsampled to the image's size.

    The drusen map gates the segmentation and is pooled to the image logit, so the mask and the
    score rest on the same evidence. It is too coarse to change a lesion's boundary.

    Args:
        in_channels: The channels of the encoder's deepest features.
        width: The hidden channels.
    """

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(in_channels, width, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, len(IMAGE_LABELS), 1),
        )

    def forward(self, features: Tensor, size: tuple[int, ...]) -> Tensor:
        cells = self.layers(features).float().contiguous() + _PRIOR_LOGIT
        return interpolate(cells, size, mode="bilinear")


def pool_context(context: Tensor, fov_mask: Tensor) -> Tensor:
    """Pool `context` `(B, 3, H, W)` over `fov_mask` `(B, H, W)` to image logits `(B, 3)`.

    One lesion makes an image positive, so lesions are pooled by log-sum-exp. Quality is the mean.
    """
    context = context.flatten(2)
    fov_mask = fov_mask.flatten(1)[:, None]
    lesions = context[:, :2].masked_fill(~fov_mask, -30).logsumexp(2)
    quality = (context[:, 2:] * fov_mask).sum(2) / fov_mask.sum(2).clamp(min=1)
    return torch.cat([lesions - math.log(_REFERENCE_AREA_PX), quality], dim=1)
