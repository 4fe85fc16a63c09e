"""The pixel metrics as a torchmetrics object."""

import torch
from torch import Tensor
from torchmetrics import Metric

from drusen.metrics.histogram import BIN_COUNT, ThresholdCurves, compute_histogram


class PixelMetrics(Metric):
    """Dice, AUPR, AUROC, sensitivity, specificity and accuracy, pooled over images and ranks.

    The state is one fixed-size histogram on the metric's device, whatever the number of pixels.

    Args:
        threshold: A pixel is predicted positive from this probability up. With None, `compute`
            takes the threshold with the highest Dice.
    """

    full_state_update = False
    is_differentiable = False
    higher_is_better = True
    histogram: Tensor

    def __init__(self, threshold: float | None = None) -> None:
        super().__init__(compute_with_cache=False)  # `threshold` may change between calls.
        self.threshold = threshold
        self.add_state("histogram", torch.zeros(2, BIN_COUNT, dtype=torch.int64), "sum")
        self.reset()

    def update(self, probability: Tensor, target: Tensor, fov_mask: Tensor | None = None) -> None:
        """Add the pixels of `fov_mask`, or all pixels. The three tensors have the same shape."""
        fov_mask = None if fov_mask is None else fov_mask.bool()
        self.histogram += compute_histogram(probability, target.bool(), fov_mask).to(self.device)

    def compute(self) -> dict[str, Tensor]:
        """Compute the metrics and `threshold`. A metric that needs an absent class is NaN."""
        curves = ThresholdCurves(self.histogram)
        threshold = curves.find_best_threshold() if self.threshold is None else self.threshold
        metrics = curves.compute_metrics(threshold) | {"threshold": threshold}
        values = torch.tensor(list(metrics.values()), dtype=torch.float64, device=self.device)
        return dict(zip(metrics, values, strict=True))

    def compute_curves(self) -> ThresholdCurves:
        """Compute the curves over all ranks. Every rank must call this."""
        with self.sync_context():
            return ThresholdCurves(self.histogram)

    def reset(self) -> None:
        super().reset()
        # A rank may get no image with a mask, and `compute` warns if `update` was never called.
        self.update(*torch.empty(2, 0, device=self.device))
