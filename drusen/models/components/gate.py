"""The coarse gating head of `drw` checkpoints that release 0.1 trained on image labels.

The segmentation head has high recall, and the gate suppresses its false positives region by region.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout2d, interpolate, logsigmoid

# A lesion of this area under a gate logit of 0 gives an image logit of 0.
_REFERENCE_AREA_PX = 20
_DROPOUT = 0.3
# Subtracted from the gate logit when `image_logit` equals `image_threshold`.
_GATE_MARGIN = 1.0
_MAX_GATE_SHIFT = 4.0


class Gate(nn.Module):
    """Two channels at the input's resolution, from the encoder's deepest features.

    Channel 0 is a linear probe, whose mean over the field of view is added to the image logit.
    Channel 1 is the gate logit.

    Attributes:
        probe: The probe's weights, then its bias.
        image_threshold: The image logit that best separates positive from negative images.
        image_logit_weight: 1 if the image logit shifts the gate logit, else 0.
    """

    probe: Tensor
    image_threshold: Tensor
    image_logit_weight: Tensor

    def __init__(self, in_channels: int, hidden_channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.head = nn.Sequential(
            nn.Conv2d(in_channels, hidden_channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(hidden_channels, 1, 1),
        )
        self.register_buffer("probe", torch.zeros(in_channels + 1))
        self.register_buffer("image_threshold", torch.zeros(()))
        self.register_buffer("image_logit_weight", torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        probed = (features.detach() * self.probe[:-1, None, None]).sum(1, True) + self.probe[-1]
        gate_logits = self.head(dropout2d(features, _DROPOUT, self.training)).float()
        channels = torch.cat([probed, gate_logits], dim=1)
        return interpolate(channels, scale_factor=self.stride, mode="bilinear")

    def set_image_threshold(self, threshold: float | None) -> None:
        """Set `image_threshold`. With None, the image logit no longer shifts the gate logit."""
        self.image_threshold.fill_(threshold or 0)
        self.image_logit_weight.fill_(threshold is not None)

    def shift_logits(self, gate_logits: Tensor, image_logit: Tensor) -> Tensor:
        """Raise the gate logits in an image that is probably positive, and lower them otherwise."""
        shift = (image_logit - self.image_threshold - _GATE_MARGIN).clamp(max=_MAX_GATE_SHIFT)
        return gate_logits + self.image_logit_weight * shift


def compute_image_logit(segmentation_logits: Tensor, gate_logits: Tensor) -> Tensor:
    """Pool `(..., H, W)` logits to the logarithm of the segmented area times the gate's odds."""
    pixel_logits = 2 * logsigmoid(segmentation_logits) + gate_logits
    return pixel_logits.flatten(-2).logsumexp(-1) - math.log(_REFERENCE_AREA_PX)


def compute_joint_logit(a: Tensor, b: Tensor) -> Tensor:
    """Compute `logit(sigmoid(a) * sigmoid(b))`."""
    return -torch.logaddexp(torch.logaddexp(-a, -b), -a - b)
