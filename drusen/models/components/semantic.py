"""The semantic branch: the first stages of an encoder, under a light U-Net decoder."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import interpolate

from drusen.errors import require
from drusen.models.components.encoders import build_encoder


class DecoderBlock(nn.Module):
    """Upsample by 2, add the skip connection, and apply one 3×3 convolution."""

    def __init__(self, coarse_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.coarse = nn.Conv2d(coarse_channels, out_channels, 1, bias=False)
        self.skip = nn.Conv2d(skip_channels, out_channels, 1)
        self.conv = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        x = self.skip(skip).add_(interpolate(self.coarse(coarse), scale_factor=2)).relu_()
        y: Tensor = self.norm(self.conv(x))
        return y.relu_()


class SemanticBranch(nn.Module):
    """Features at half the input's resolution.

    Args:
        widths: The decoder's channels, finest first: one number for each encoder stage to keep.
        encoder: `resnet18`, or another of timm's model names.

    Attributes:
        encoder_channels: Of the encoder's deepest feature map, whose stride is `output_stride`.
    """

    def __init__(self, widths: Sequence[int], encoder: str) -> None:
        super().__init__()
        require(
            1 <= len(widths) <= 4 and min(widths) > 0,
            f"model.widths must list 1 to 4 positive numbers, got {list(widths)}",
        )
        self.encoder = build_encoder(encoder, len(widths))
        self.output_stride: int = 2 ** (len(widths) + 1)
        self.receptive_radius = self.encoder.receptive_radius
        skip_channels = self.encoder.channels[:-1]
        self.encoder_channels: int = self.encoder.channels[-1]
        coarse_channels = [*widths[1:], self.encoder_channels]
        self.decoder = nn.ModuleList(
            map(DecoderBlock, coarse_channels, skip_channels, widths, strict=True)
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the decoder's output, and the encoder's deepest feature map."""
        skips = self.encoder(image)
        x = deepest = skips.pop()
        for block in reversed(self.decoder):
            x = block(x, skips.pop())
        return x, deepest

    def load_pretrained(self, source: bool | str) -> None:
        """Load the encoder's ImageNet weights."""
        self.encoder.load_pretrained(source)
