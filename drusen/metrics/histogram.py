"""Pixel metrics of a probability map against a mask, from integer histograms.

A probability's bin is the leading bits of its float32 representation. That needs no arithmetic,
gives small probabilities the same relative resolution as large ones, and makes `p >= threshold`
exact at each bin edge. Every function works on its input's device.
"""

import math

import torch
from torch import Tensor

METRIC_NAMES = ("dice", "aupr", "auroc", "sensitivity", "specificity", "accuracy")

_IGNORED_BITS = 10
_MIN_BITS = (127 - 32) << 23  # Of 2^-32, where the bins start.
_MAX_BITS = 127 << 23  # Of 1.
# A confident model saturates the last 2^16 floats below 1, so each of those has its own bin.
_EXACT_START = _MAX_BITS - _MIN_BITS - 2**16
_EXACT_OFFSET = _EXACT_START - (_EXACT_START >> _IGNORED_BITS)
BIN_COUNT = _MAX_BITS - _MIN_BITS - _EXACT_OFFSET + 1
_COARSE_BIN_COUNT = 2048


def compute_histogram(
    probability: Tensor, target: Tensor, fov_mask: Tensor | None = None
) -> Tensor:
    """Count the background and lesion pixels in each bin, as `(2, BIN_COUNT)`.

    Args:
        probability: In [0, 1], of any shape.
        target: Boolean, of the same shape.
        fov_mask: Boolean, of the same shape. Only its pixels are counted.
    """
    bins = _compute_bins(probability)
    if fov_mask is not None:
        bins.masked_fill_(~fov_mask, BIN_COUNT)  # An overflow bin, which is dropped.
    total = bins.flatten().bincount(minlength=BIN_COUNT + 1)[:BIN_COUNT]
    positive = bins[target].bincount(minlength=BIN_COUNT + 1)[:BIN_COUNT]
    return torch.stack([total - positive, positive])


def compute_weighted_histogram(probability: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Estimate the histogram from a sample of pixels with inverse-probability weights."""
    bins = _compute_bins(probability) + BIN_COUNT * target
    return bins.bincount(weight.double(), minlength=2 * BIN_COUNT).view(2, BIN_COUNT)


def coarsen_histogram(histogram: Tensor) -> Tensor:
    """Merge into 2048 bins of equal width in the logit: small enough to store for each image."""
    logits = _compute_bin_edges(torch.arange(BIN_COUNT, device=histogram.device)).double().logit()
    # The finite logits are in [-22.2, 16.6].
    coarse_bins = (52 * logits + 1160).clamp(0, _COARSE_BIN_COUNT - 1).long()
    return histogram.new_zeros(2, _COARSE_BIN_COUNT).index_add_(1, coarse_bins, histogram)


class ThresholdCurves:
    """The confusion counts at the lower edge of each non-empty bin, in descending order.

    Of a coarsened histogram, the counts and the areas are valid, and the thresholds are not.
    """

    def __init__(self, histogram: Tensor) -> None:
        bins = histogram.sum(0).nonzero()[:, 0].flip(0)
        self.thresholds = _compute_bin_edges(bins)
        self.false_positives, self.true_positives = histogram[:, bins].cumsum(1).double()
        self.negative_count, self.positive_count = histogram.sum(1).tolist()

    def find_best_threshold(self) -> float:
        """Find the threshold with the highest Dice; 0.5 if there are no positives."""
        if not self.positive_count:
            return 0.5
        tp, fp = self.true_positives, self.false_positives
        return float(self.thresholds[(tp / (tp + fp + self.positive_count)).argmax()])

    def get_confusion(self, threshold: float) -> tuple[float, float, float, float]:
        """Return the true positives, false positives, false negatives and true negatives."""
        bin_count = int((self.thresholds >= threshold).sum())
        tp = float(self.true_positives[bin_count - 1]) if bin_count else 0.0
        fp = float(self.false_positives[bin_count - 1]) if bin_count else 0.0
        return tp, fp, self.positive_count - tp, self.negative_count - fp

    def compute_areas(self) -> dict[str, float]:
        """Compute `aupr`, as average precision, and `auroc`."""
        tp, fp = self.true_positives, self.false_positives
        zero = tp.new_zeros(1)
        tp_increments = tp.diff(prepend=zero)
        precision_sum = (tp_increments * (tp / (tp + fp))).sum()
        concordant_pairs = (fp.diff(prepend=zero) * (tp - tp_increments / 2)).sum()
        pair_count = self.positive_count * self.negative_count
        return {
            "aupr": float(precision_sum) / (self.positive_count or math.nan),
            "auroc": float(concordant_pairs) / (pair_count or math.nan),
        }

    def compute_metrics(self, threshold: float) -> dict[str, float]:
        """Compute all of `METRIC_NAMES`. A metric that needs an absent class is NaN."""
        return self.compute_metrics_from_confusion(*self.get_confusion(threshold))

    def compute_metrics_from_confusion(
        self, tp: float, fp: float, fn: float, tn: float
    ) -> dict[str, float]:
        """Compute all of `METRIC_NAMES` for a mask with known confusion counts."""
        positive_count = tp + fn or math.nan
        return {
            "dice": 2 * tp / (tp + fp + positive_count),
            **self.compute_areas(),
            "sensitivity": tp / positive_count,
            "specificity": tn / (tn + fp or math.nan),
            "accuracy": (tp + tn) / (tp + fp + fn + tn or math.nan),
        }


def _compute_bins(probability: Tensor) -> Tensor:
    bits = probability.float().view(torch.int32).clamp(_MIN_BITS, _MAX_BITS).sub_(_MIN_BITS)
    return (bits >> _IGNORED_BITS).clamp_(min=bits.sub_(_EXACT_OFFSET))


def _compute_bin_edges(bins: Tensor) -> Tensor:
    """Compute the lowest probability in each bin."""
    bits = torch.minimum(bins << _IGNORED_BITS, bins + _EXACT_OFFSET) + _MIN_BITS
    return bits.int().view(torch.float32)
