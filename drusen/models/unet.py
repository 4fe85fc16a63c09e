"""A plain U-Net: `drw` without its low-level branch and its random walk."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from drusen.models.base import PRIOR_LOGIT, Network
from drusen.models.components.encoders import DEFAULT_ENCODER
from drusen.models.components.pretrained import Standardise
from drusen.models.components.semantic import SemanticBranch


class UNet(Network):
    """An encoder, a decoder with skip connections, and a logit for each pixel.

    Args:
        widths: The decoder's channels, finest first.
        encoder: `resnet18`, or another of timm's model names.
    """

    def __init__(
        self, widths: Sequence[int] = (32, 48, 64), encoder: str = DEFAULT_ENCODER
    ) -> None:
        super().__init__()
        self.standardise = Standardise()
        self.semantic = SemanticBranch(widths, encoder)
        self.output_stride = self.semantic.output_stride
        self.receptive_radius = self.semantic.receptive_radius
        self.head = nn.Conv2d(widths[0], 4, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        features, _ = self.semantic(self.standardise(image))
        return pixel_shuffle(self.head(features).contiguous(), 2).float() + PRIOR_LOGIT

    def load_pretrained(self, source: bool | str) -> None:
        self.semantic.load_pretrained(source)
