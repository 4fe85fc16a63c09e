"""Sufficient statistics of each test image, from which metrics are pooled over any subset."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from drusen.io.files import open_atomic
from drusen.metrics.bootstrap import draw_resample_counts
from drusen.metrics.histogram import METRIC_NAMES, ThresholdCurves

STATISTICS_FILE = "tallies.npz"
_STORED_KEYS = "image", "patient", "confusion", "counts"  # In the order of the fields.


@dataclass(frozen=True)
class PerImageStatistics:
    """One row per image.

    Attributes:
        image: Its name.
        patient: Its patient, or its own name if the patient is unknown.
        confusion: `(n, 4)`: true positives, false positives, false negatives, true negatives.
        histogram: `(n, 2, 2048)`, from `coarsen_histogram`.
    """

    image: np.ndarray
    patient: np.ndarray
    confusion: np.ndarray
    histogram: np.ndarray

    def save(self, path: Path) -> None:
        """Write a compressed `.npz` file."""
        with open_atomic(path) as file:
            np.savez_compressed(file, **dict(zip(_STORED_KEYS, vars(self).values(), strict=True)))

    @classmethod
    def load(cls, paths: Sequence[Path]) -> PerImageStatistics:
        """Read and concatenate several files, such as those of all folds, sorted by image name."""
        files = [dict(np.load(path)) for path in paths]
        columns = [np.concatenate([arrays[key] for arrays in files]) for key in _STORED_KEYS]
        order = np.argsort(columns[0], kind="stable")
        return cls(*(column[order] for column in columns))

    def compute_curves(self) -> ThresholdCurves:
        """Compute the curves of all pixels together."""
        return ThresholdCurves(torch.from_numpy(self.histogram.sum(axis=0)))

    def compute_pooled_metrics(self) -> dict[str, float]:
        """Compute the metrics of all pixels together."""
        return _compute_metrics(self.histogram.sum(axis=0), self.confusion.sum(axis=0))

    def compute_per_image_metrics(self) -> list[dict[str, float]]:
        """Compute the metrics of each image."""
        return [_compute_metrics(*row) for row in zip(self.histogram, self.confusion, strict=True)]

    def bootstrap_metrics(self) -> dict[str, np.ndarray]:
        """Compute each pooled metric in each resample of the patients."""
        counts = draw_resample_counts(self.patient).astype(float)
        rows = zip(np.tensordot(counts, self.histogram, 1), counts @ self.confusion, strict=True)
        resamples = [_compute_metrics(*row) for row in rows]
        return {name: np.array([metrics[name] for metrics in resamples]) for name in METRIC_NAMES}

    def with_empty_masks(self) -> PerImageStatistics:
        """Return the statistics of a model that predicts no lesion on the same images."""
        negatives, positives = self.histogram.sum(axis=2).T
        zeros = np.zeros_like(positives)
        confusion = np.stack([zeros, zeros, positives, negatives], axis=1)
        histogram = self.histogram.sum(axis=2, keepdims=True)
        return PerImageStatistics(self.image, self.patient, confusion, histogram)


def _compute_metrics(histogram: np.ndarray, confusion: np.ndarray) -> dict[str, float]:
    curves = ThresholdCurves(torch.from_numpy(histogram))
    return curves.compute_metrics_from_confusion(*confusion.tolist())
