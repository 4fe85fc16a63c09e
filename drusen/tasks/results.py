"""The result of testing one image, and the metrics in which each image counts once."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score
from torch import Tensor

from drusen.metrics.histogram import ThresholdCurves, coarsen_histogram

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageResult:
    """One test image's result.

    Attributes:
        index: The image's index in the test split.
        has_mask: If false, `metrics` are against an empty mask and must not be reported.
        label: The image-level label, if it has one.
        metrics: The pixel metrics.
        confusion: True positives, false positives, false negatives and true negatives.
        histogram: The coarsened probability histogram, `(2, 2048)`.
        drusen_score: The calibrated image score, if the model gives one.
    """

    index: int
    has_mask: bool
    label: bool | None
    metrics: dict[str, float]
    confusion: tuple[float, float, float, float]
    histogram: np.ndarray
    drusen_score: float | None

    @classmethod
    def from_histogram(
        cls, batch: Mapping[str, Any], histogram: Tensor, threshold: float, score: float | None
    ) -> ImageResult:
        """Summarise the histogram of a whole-image batch at `threshold`."""
        curves = ThresholdCurves(histogram)
        return cls(
            batch["index"],
            batch["has_mask"],
            batch["label"],
            curves.compute_metrics(threshold),
            curves.get_confusion(threshold),
            coarsen_histogram(histogram).int().numpy(),
            score,
        )

    @property
    def mask_fraction(self) -> float:
        """The fraction of the field of view that is predicted positive."""
        true_positives, false_positives, _, _ = self.confusion
        return (true_positives + false_positives) / sum(self.confusion)

    @property
    def is_positive(self) -> bool:
        """By the label if there is one, else by the mask."""
        true_positives, _, false_negatives, _ = self.confusion
        return true_positives + false_negatives > 0 if self.label is None else self.label


def compute_image_level_metrics(
    results: Sequence[ImageResult], is_calibrated: bool
) -> dict[str, float]:
    """Return the mean Dice, the AUROCs of the image labels, and the image count."""
    dice_values = [result.metrics["dice"] for result in results if result.has_mask]
    dice_values = [dice for dice in dice_values if not math.isnan(dice)]
    image_auroc = mask_auroc = _compute_auroc(results, "mask_fraction")
    if is_calibrated:
        scored = [result for result in results if result.drusen_score is not None]
        image_auroc = _compute_auroc(scored, "drusen_score")
        if unscored_count := len(results) - len(scored):
            log.info("%d images are too small for a drusen_score", unscored_count)
    return {
        "mean_dice": float(np.mean(dice_values)) if dice_values else math.nan,
        "image_auroc": image_auroc,
        "mask_auroc": mask_auroc,
        "photographs": len(results),
    }


def _compute_auroc(results: Sequence[ImageResult], attribute: str) -> float:
    """Return the AUROC of `attribute`, or NaN if no image has a label or one class is absent."""
    labels = [result.is_positive for result in results]
    if len(set(labels)) < 2 or all(result.label is None for result in results):
        return math.nan
    return float(roc_auc_score(labels, [getattr(result, attribute) for result in results]))
