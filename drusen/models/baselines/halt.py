"""Histogram-based adaptive local thresholding (HALT), after Rapantzikos et al. 2003."""

import itertools
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, max_pool2d

from drusen.errors import require
from drusen.models.base import Example, FitReport, Model
from drusen.models.components.platt import PlattScaling
from drusen.ops.filters import compute_local_contrast, gaussian_blur, median_blur

_GREY_LEVELS = 256
# The grid that `fit` searches.
_CLIP_LIMITS = 0.0, 0.5, 2.0  # Of CLAHE.
_GRID_SIZES = 1, 3, 9  # Windows along each axis.
_QUANTILES = 0.9, 0.99, 0.9995  # The threshold of a window without lesions.
_MIN_SKEWNESSES = 0.0, 0.5, 1.5  # Above it, a window is taken to hold lesions.
_SEARCH_IMAGE_COUNT = 16
_BACKGROUND_STEP = 16  # Platt scaling is fitted to every 16th background pixel.


class Halt(Model):
    """Corrects the illumination, equalises at several scales, and thresholds each window.

    A pixel's score is its median-filtered margin above the threshold.

    Attributes:
        settings: The fitted clip limit, grid size, quantile and minimum skewness.
    """

    settings: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("settings", torch.empty(0, dtype=torch.float64))
        self.platt = PlattScaling()

    def probability(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        posterior: Tensor = self.platt(self._compute_scores(image, fov_mask))
        return posterior

    def fit(self, examples: Sequence[Example], rng: np.random.Generator) -> FitReport:
        indices = rng.permutation(len(examples))[:_SEARCH_IMAGE_COUNT].tolist()
        # The image with the largest lesion area ensures that the subset has positives.
        indices.append(int(np.argmax([int(example.target.sum()) for example in examples])))
        subset = [examples[index] for index in dict.fromkeys(indices)]
        target = torch.cat([example.target[example.fov_mask] for example in subset])
        require(
            target.any() and not target.all(),
            "the training masks hold one class only at this model.preprocessing.field_px",
        )
        self.settings = self.settings.new_tensor(_search_settings(subset))
        scores = torch.cat(
            [self._compute_scores(image, fov_mask)[fov_mask] for image, fov_mask, _ in subset]
        )
        is_sampled = target.clone()
        is_sampled[::_BACKGROUND_STEP] = True
        labels = target[is_sampled]
        self.platt.fit(scores[is_sampled], labels, torch.where(labels, 1.0, _BACKGROUND_STEP))
        return FitReport()

    def _compute_scores(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        clip_limit, grid_size, quantile, min_skewness = self.settings.tolist()
        grey = _enhance_contrast(image, fov_mask, clip_limit)
        margin = grey - _compute_thresholds(grey, fov_mask, int(grid_size), quantile, min_skewness)
        return median_blur(margin[None, None], 3)[0, 0] / 32


def compute_otsu_thresholds(histograms: Tensor) -> Tensor:
    """For each row, find the last level of the darker class by maximum between-class variance."""
    weight = histograms.cumsum(1)
    moment = (histograms * torch.arange(histograms.shape[1]).to(histograms)).cumsum(1)
    between = (moment[:, -1:] * weight - moment * weight[:, -1:]) ** 2
    return (between / (weight * (weight[:, -1:] - weight)).clamp(min=1e-12)).argmax(1)


def _search_settings(examples: Sequence[Example]) -> tuple[float, ...]:
    """Find the settings with the highest Dice, each at its own best margin."""
    dice_by_settings = {}
    for clip_limit in _CLIP_LIMITS:
        greys = [_enhance_contrast(image, fov_mask, clip_limit) for image, fov_mask, _ in examples]
        for settings in itertools.product(_GRID_SIZES, _QUANTILES, _MIN_SKEWNESSES):
            histograms = []
            for grey, (_, fov_mask, target) in zip(greys, examples, strict=True):
                margin = grey - _compute_thresholds(grey, fov_mask, *settings)
                histograms.append(_compute_margin_histogram(margin, fov_mask, target))
            fp, tp = torch.stack(histograms).sum(0).flip(1).cumsum(1)
            dice_by_settings[clip_limit, *settings] = float((2 * tp / (tp + fp + tp[-1])).max())
    return max(dice_by_settings, key=lambda settings: dice_by_settings[settings])


def _enhance_contrast(image: Tensor, fov_mask: Tensor, clip_limit: float) -> Tensor:
    """Convert the green contrast to grey levels, equalised over successively smaller windows."""
    # Next to the dark border of the field of view, the filled background looks like a lesion.
    eroded_fov_mask = max_pool2d((~fov_mask)[None].float(), 9, 1, 4)[0] == 0
    contrast = gaussian_blur(compute_local_contrast(image, cell_size=6)[:, 1:2], 0.5)[0, 0]
    grey = (96 + 320 * (contrast * eroded_fov_mask)).clamp(0, _GREY_LEVELS - 1).byte().cpu().numpy()
    if clip_limit:
        for grid_size in 1, 3, 9:
            grey = cv2.createCLAHE(clip_limit, (grid_size, grid_size)).apply(grey)
    return torch.from_numpy(grey).to(image)


def _compute_thresholds(
    grey: Tensor, fov_mask: Tensor, grid_size: int, quantile: float, min_skewness: float
) -> Tensor:
    """Compute a threshold for each window, and interpolate between the windows' centres.

    A symmetric histogram is all background, and is thresholded at `quantile`. For a positively
    skewed one, Otsu's method is applied twice: the second time to the levels above the first.
    """
    row, column = (torch.arange(n, device=grey.device) * grid_size // n for n in grey.shape)
    index = ((row[:, None] * grid_size + column) * _GREY_LEVELS + grey.long())[fov_mask]
    counts = index.bincount(minlength=grid_size**2 * _GREY_LEVELS).view(-1, _GREY_LEVELS).double()
    counts += counts.sum(0) / counts.sum()  # An empty window gets the global distribution.
    density = counts / counts.sum(1, keepdim=True)
    levels = torch.arange(_GREY_LEVELS).to(counts)
    deviation = levels - (density @ levels)[:, None]
    variance = (density * deviation**2).sum(1).clamp(min=1e-9)
    skewness = (density * deviation**3).sum(1) / variance**1.5
    otsu = compute_otsu_thresholds(density * (levels > compute_otsu_thresholds(density)[:, None]))
    thresholds = torch.where(skewness > min_skewness, otsu, (density.cumsum(1) < quantile).sum(1))
    interpolated: Tensor = interpolate(
        thresholds.view(1, 1, grid_size, grid_size).float(), grey.shape, mode="bilinear"
    )
    return interpolated[0, 0]


def _compute_margin_histogram(margin: Tensor, fov_mask: Tensor, target: Tensor) -> Tensor:
    """Count background and lesion pixels by their margin above the threshold, as `(2, 512)`."""
    index = (margin + _GREY_LEVELS).long() + 2 * _GREY_LEVELS * target
    return index[fov_mask].bincount(minlength=4 * _GREY_LEVELS).view(2, -1)
