"""Platt scaling: a logistic curve from a score to a calibrated probability."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

# A slope of 0 or less would destroy or reverse the ranking of a weak score.
_MIN_SLOPE = 0.05


def fit_platt_scaling(
    scores: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
) -> tuple[float, float]:
    """Fit `sigmoid(slope * score + offset)` to binary labels; return the slope and the offset.

    Args:
        scores: `(n,)`.
        labels: `(n,)`, with both classes.
        weights: `(n,)`: inverse sampling probabilities, which restore the population's prior.
    """
    from sklearn.linear_model import LogisticRegression

    sample_weight = None if weights is None else np.asarray(weights, float)
    if sample_weight is not None:
        sample_weight = sample_weight / sample_weight.mean()
    features = np.asarray(scores, float)[:, None]
    regression = LogisticRegression().fit(features, np.asarray(labels, bool), sample_weight)
    return max(float(regression.coef_[0, 0]), _MIN_SLOPE), float(regression.intercept_[0])


class PlattScaling(nn.Module):
    """Maps scores to probabilities. The buffer `line` holds the slope and the offset."""

    line: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("line", torch.tensor([1.0, 0.0]))

    def fit(self, scores: Tensor, labels: Tensor, weights: Tensor) -> None:
        """Set `line` by `fit_platt_scaling`."""
        arrays = (tensor.cpu().numpy() for tensor in (scores, labels, weights))
        self.line = scores.new_tensor(fit_platt_scaling(*arrays))

    def forward(self, scores: Tensor) -> Tensor:
        return torch.sigmoid(scores * self.line[0] + self.line[1])
