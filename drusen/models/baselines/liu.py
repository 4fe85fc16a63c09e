"""Classification of local maxima, followed by GrowCut, after Liu et al. 2014."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from drusen.errors import require
from drusen.models.base import Example, FitReport, Model
from drusen.models.components.kernel import KernelClassifier
from drusen.models.components.sampling import PixelSamples
from drusen.ops.filters import compute_local_contrast, gaussian_blur
from drusen.ops.growcut import run_growcut

_RING_RADII = (1.5, 3.0, 5.0, 8.0, 13.0, 21.0)
_POINTS_PER_RING = 12
_MIN_CONTRAST = 0.015  # A maximum with less contrast is noise.
_MAX_CLASS_COUNT = 100_000  # Maxima of each class that `fit` keeps in memory.


class Liu(Model):
    """An SVM classifies each local maximum by concentric rings; GrowCut grows the accepted ones.

    The background seeds are the rejected maxima, the local minima and the low-contrast pixels.

    Args:
        samples: The number of maxima that the SVM is fitted to.
        svm_c: The SVM's C.
        svm_gamma: The RBF kernel's gamma, in units of 1 / (the features' total variance).
        accept: The minimum posterior of a foreground seed. Its region inherits that posterior.
        steps: GrowCut's iterations: the maximum growth, in pixels.
        span: The contrast difference at which growth stops entirely.
        floor: Pixels with less contrast are background seeds.
    """

    def __init__(
        self,
        samples: int = 4000,
        svm_c: float = 3.0,
        svm_gamma: float = 0.5,
        accept: float = 0.05,
        steps: int = 12,
        span: float = 0.6,
        floor: float = 0.03,
    ) -> None:
        super().__init__()
        require(samples >= 30, f"model.samples must be at least 30, got {samples}")
        for name, value in ("svm_c", svm_c), ("svm_gamma", svm_gamma), ("span", span):
            require(value > 0, f"model.{name} must be positive, got {value}")
        self.samples, self.svm_c, self.svm_gamma = samples, svm_c, svm_gamma
        self.accept, self.steps, self.span, self.floor = accept, steps, span, floor
        self.classifier = KernelClassifier()

    def probability(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        contrast, maxima, minima = _find_extrema(image, fov_mask)
        posterior = torch.zeros_like(contrast[1])
        posterior[maxima] = self.classifier(_extract_ring_features(image, contrast, maxima))
        labels = posterior * (posterior >= self.accept)
        seeds = maxima | minima | ~fov_mask | (contrast[1] < self.floor)
        grown = run_growcut(contrast[1:2], labels, seeds.float(), self.span, self.steps)
        return gaussian_blur(grown[None, None], 0.7)[0, 0]

    def fit(self, examples: Sequence[Example], rng: np.random.Generator) -> FitReport:
        quota = _MAX_CLASS_COUNT / len(examples)
        parts = []
        for image, fov_mask, target in examples:
            contrast, maxima, _ = _find_extrema(image, fov_mask)
            label = target[maxima]
            probability = (quota / torch.where(label, label.sum(), (~label).sum())).clamp(max=1)
            is_sampled = torch.from_numpy(rng.random(len(label))).to(probability) < probability
            features = _extract_ring_features(image, contrast, maxima)
            parts.append(PixelSamples(features, label, 1 / probability).select(is_sampled))
        pool = PixelSamples.concatenate(parts).shuffle(rng)
        positive_count = int(pool.label.sum())
        require(
            5 <= positive_count <= len(pool.label) - 5,
            f"{positive_count} of {len(pool.label)} local maxima lie in a lesion, and each class "
            "needs 5: add images, or raise model.preprocessing.field_px",
        )
        training_count = min(self.samples // 3, positive_count * 3 // 4)
        indices = pool.get_first_indices(training_count, self.samples - training_count)
        features, label, _ = pool.select(indices)
        self.classifier.fit_svm(features, label, self.svm_c, self.svm_gamma, whiten=1.0)
        self.classifier.calibrate(pool, indices)
        return FitReport()


def _find_extrema(image: Tensor, fov_mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the contrast `(3, H, W)`, and masks of its green channel's local maxima and minima."""
    contrast = gaussian_blur(compute_local_contrast(image, cell_size=10), 0.6)[0]
    green = contrast[1:2]
    maxima = (green == max_pool2d(green, 3, 1, 1)) & (green > _MIN_CONTRAST)
    minima = -green == max_pool2d(-green, 7, 1, 3)
    return contrast, maxima[0] & fov_mask, minima[0]


def _extract_ring_features(image: Tensor, contrast: Tensor, points: Tensor) -> Tensor:
    """Extract each point's contrast and colour, and its contrast differences from each ring."""
    y, x = points.nonzero(as_tuple=True)
    angles = torch.arange(_POINTS_PER_RING, device=y.device) * (2 * torch.pi / _POINTS_PER_RING)
    radii = angles.new_tensor(_RING_RADII)[:, None]
    height, width = points.shape
    rows = (y[:, None, None] + (radii * angles.sin()).round().long()).clamp(0, height - 1)
    columns = (x[:, None, None] + (radii * angles.cos()).round().long()).clamp(0, width - 1)
    centre = contrast[:, y, x]
    differences = centre[..., None, None] - contrast[:, rows, columns]  # (3, points, radii, angles)
    summaries = *differences.mean(3), differences[1].amin(2), differences[1].amax(2)
    return torch.cat([centre.T, image[0, :, y, x].T, *summaries], dim=1)
