"""Multi-scale features, AdaBoost selection and a least-squares SVM, after Zheng et al. 2013."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from drusen.errors import require
from drusen.models.base import Example, FitReport, Model
from drusen.models.components.kernel import KernelClassifier
from drusen.models.components.sampling import PixelSamples, sample_pixels
from drusen.ops.filters import (
    compute_hessian_eigenvalues,
    compute_local_contrast,
    denoise_total_variation,
    gaussian_blur,
)

_SIGMAS = (1.0, 2.0, 4.0, 8.0)
_TV_WEIGHTS = (0.03, 0.1, 0.3)
_FEATURE_COUNT = 6 + 5 * len(_SIGMAS) + 2 * len(_TV_WEIGHTS)


class Zheng(Model):
    """Classifies each pixel from colour, curvature and total variation at several scales.

    Args:
        features: How many of the 32 features AdaBoost selects.
        samples: The number of pixels that the SVM is fitted to.
        svm_c: The SVM's C.
        svm_gamma: The RBF kernel's gamma, in units of 1 / (the features' total variance).
    """

    selected: Tensor

    def __init__(
        self, features: int = 14, samples: int = 3000, svm_c: float = 3.0, svm_gamma: float = 0.5
    ) -> None:
        super().__init__()
        require(
            1 <= features <= _FEATURE_COUNT,
            f"model.features must be in [1, {_FEATURE_COUNT}], got {features}",
        )
        require(30 <= samples <= 20000, f"model.samples must be in [30, 20000], got {samples}")
        for name, value in ("svm_c", svm_c), ("svm_gamma", svm_gamma):
            require(value > 0, f"model.{name} must be positive, got {value}")
        self.features, self.samples = features, samples
        self.svm_c, self.svm_gamma = svm_c, svm_gamma
        self.register_buffer("selected", torch.empty(0, dtype=torch.long))
        self.classifier = KernelClassifier()

    def forward(self, image: Tensor, margin: int = 0) -> Tensor:
        """Compute the posterior `(B, 1, H, W)`, cropped by `margin` pixels of context."""
        height, width = image.shape[2:]
        maps = _compute_feature_maps(image)
        maps = maps[:, self.selected, margin : height - margin, margin : width - margin]
        posterior: Tensor = self.classifier(maps.permute(0, 2, 3, 1).flatten(0, 2))
        return posterior.view(len(image), 1, *maps.shape[2:])

    def probability(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        return self.forward(image)[0, 0]

    def fit(self, examples: Sequence[Example], rng: np.random.Generator) -> FitReport:
        from sklearn.ensemble import AdaBoostClassifier

        def extract_features(example: Example, y: Tensor, x: Tensor) -> Tensor:
            return _compute_feature_maps(example.image)[0, :, y, x].T

        # The rows beyond `samples` are for hard negative mining and calibration.
        counts = self.samples + 4000, self.samples + 50000
        pool = sample_pixels(examples, extract_features, *counts, rng, bright_fraction=0.3)
        indices = pool.get_first_indices(self.samples // 3, self.samples - self.samples // 3)
        adaboost = AdaBoostClassifier(n_estimators=150, random_state=int(rng.integers(2**31)))
        adaboost.fit(pool.features[indices].cpu().numpy(), pool.label[indices].cpu().numpy())
        ranking = np.argsort(-adaboost.feature_importances_, kind="stable")
        self.selected = torch.tensor(ranking[: self.features], device=indices.device)
        pool = pool._replace(features=pool.features[:, self.selected])
        self._fit_svm(pool.select(indices))
        decisions = self.classifier.compute_decision(pool.features)
        indices = pool.swap_in_hard_negatives(indices, decisions)
        self._fit_svm(pool.select(indices))
        self.classifier.calibrate(pool, indices)
        return FitReport()

    def _fit_svm(self, samples: PixelSamples) -> None:
        features, label, _ = samples
        self.classifier.fit_least_squares(features, label, self.svm_c, self.svm_gamma)


def _compute_feature_maps(image: Tensor) -> Tensor:
    """Compute all the features of a batch, as `(B, 32, H, W)`."""
    contrast = compute_local_contrast(image, cell_size=10)
    maps = [contrast, gaussian_blur(image, 1)]
    for sigma in _SIGMAS:
        blurred = gaussian_blur(contrast, sigma)
        maps += [blurred, sigma**2 * compute_hessian_eigenvalues(blurred[:, 1:2])]
    green = contrast[:, 1:2].repeat(1, len(_TV_WEIGHTS), 1, 1)
    structure = denoise_total_variation(green, green.new_tensor(_TV_WEIGHTS))
    return torch.cat([*maps, structure, gaussian_blur((green - structure).abs(), 2)], dim=1)
