"""A small network that locates the fovea and the centre of the optic disc."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from drusen.models.components.encoders import ResNet18Encoder, resnet

INPUT_SIZE = 256  # The field of view is resized to fit a square of this many pixels.
STRIDE = 8
_CHANNELS = 128


class Locator(nn.Module):
    """Hough voting: each cell of a coarse grid predicts each landmark's position and a logit.

    A vote can lie outside the field of view, so a partly visible disc keeps its true centre. The
    receptive field covers the whole image, because in a diseased macula only the vascular arcades
    indicate the fovea.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encoder = ResNet18Encoder(stage_count=2)
        self.down = nn.ModuleList(
            nn.Sequential(
                _build_conv_block(_CHANNELS, _CHANNELS, stride=2),
                resnet.BasicBlock(_CHANNELS, _CHANNELS),
            )
            for _ in range(2)
        )
        self.up = nn.ModuleList(
            [_build_conv_block(_CHANNELS, _CHANNELS), _build_conv_block(_CHANNELS, _CHANNELS // 2)]
        )
        self.head = nn.Conv2d(_CHANNELS // 2, 6, 3, padding=1)
        self.absent = nn.Linear(_CHANNELS, 2)

    def forward(self, image: Tensor, fov_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the votes for the fovea and the disc.

        Args:
            image: `(B, 3, INPUT_SIZE, INPUT_SIZE)`, in [0, 1].
            fov_mask: `(B, 1, INPUT_SIZE, INPUT_SIZE)`, the field of view as 0 and 1.

        Returns:
            Logits `(B, 2, cells + 1)`, of which the last means that the landmark is absent; and
            each cell's vote `(B, 2, cells, 2)`, as x and y in pixels.
        """
        feature_maps = [self.encoder(_standardise_channels(image, fov_mask))[-1]]
        for down in self.down:
            feature_maps.append(down(feature_maps[-1]))
        x = feature_maps.pop()
        absent_logits = self.absent(x.mean((2, 3))).float()
        for up in self.up:
            x = up(feature_maps.pop() + interpolate(x, scale_factor=2))
        # For each landmark: a logit, and the x and y offsets from the cell's centre.
        output = self.head(x).float().flatten(2).unflatten(1, (2, 3))
        votes = get_cell_centres(image.device) + STRIDE * output[:, :, 1:].mT
        return torch.cat([output[:, :, 0], absent_logits[..., None]], dim=2), votes


def get_cell_centres(device: torch.device) -> Tensor:
    """Return x and y `(cells, 2)`, in row-major order."""
    centres = torch.arange(0, INPUT_SIZE, STRIDE, device=device) + (STRIDE - 1) / 2
    return torch.cartesian_prod(centres, centres).flip(1)


def find_consensus(probabilities: Tensor, votes: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """Find the mode of the votes `(..., cells, 2)`, and the probability mass within `radius`."""
    point = votes.take_along_dim(probabilities.argmax(-1)[..., None, None], dim=-2)
    for _ in range(3):  # Mean shift, from the most probable vote.
        weights = probabilities * ((votes - point).norm(dim=-1) < radius)
        mass = weights.sum(-1)
        weighted_sum = (weights[..., None] * votes).sum(-2, keepdim=True)
        point = weighted_sum / mass[..., None, None].clamp(min=1e-9)
    return point[..., 0, :], mass


def _build_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _standardise_channels(image: Tensor, fov_mask: Tensor) -> Tensor:
    """Remove each channel's mean and contrast within the field of view: they vary by camera."""
    fov_fraction = fov_mask.mean((2, 3), keepdim=True).clamp(min=1e-6)
    centred = (image - (image * fov_mask).mean((2, 3), keepdim=True) / fov_fraction) * fov_mask
    deviation = centred.abs().mean((2, 3), keepdim=True) / fov_fraction
    return centred / (deviation + deviation.mean(1, keepdim=True) / 2 + 0.005)
