"""An RBF kernel classifier with a calibrated posterior, stored as tensors."""

import torch
from torch import Tensor

from drusen.models.base import DynamicBufferModule
from drusen.models.components.platt import PlattScaling
from drusen.models.components.sampling import PixelSamples
from drusen.ops.rbf import compute_rbf_decision

_MIN_HELD_OUT_COUNT = 25


class KernelClassifier(DynamicBufferModule):
    """The decision function `Σ coefficient · exp(-‖x·scale - centre‖²) + bias`, and its posterior.

    In both fits, `gamma` is in units of 1 / (the total variance of the features).
    """

    scale: Tensor
    centres: Tensor
    coefficients: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in "scale", "centres", "coefficients", "bias":
            self.register_buffer(name, torch.empty(0))
        self.platt = PlattScaling()

    def fit_svm(self, x: Tensor, label: Tensor, c: float, gamma: float, whiten: float) -> object:
        """Fit scikit-learn's SVC to `x * scale`, and return it."""
        from sklearn.svm import SVC

        scaled = self._fit_scale(x, gamma, whiten)
        svm = SVC(C=c, gamma=1.0, cache_size=500).fit(scaled.cpu().numpy(), label.cpu().numpy())
        self.centres = torch.tensor(svm.support_vectors_).to(x)
        self.coefficients = torch.tensor(svm.dual_coef_[0]).to(x)
        self.bias = torch.tensor(svm.intercept_).to(x)
        return svm

    def fit_least_squares(self, x: Tensor, label: Tensor, c: float, gamma: float) -> None:
        """Fit a least-squares SVM (Suykens and Vandewalle 1999), which is one linear system."""
        scaled = self._fit_scale(x, gamma, whiten=1)
        system = torch.cdist(scaled.double(), scaled.double()).square_().neg_().exp_()
        system.diagonal().add_(1 / c)
        rhs = torch.stack([2.0 * label - 1, torch.ones_like(label)], dim=1).double()
        label_solution, ones_solution = torch.cholesky_solve(rhs, torch.linalg.cholesky(system)).T
        bias = label_solution.sum(0, keepdim=True) / ones_solution.sum()
        self.centres = scaled
        self.coefficients = (label_solution - bias * ones_solution).to(x)
        self.bias = bias.to(x)

    def calibrate(self, samples: PixelSamples, training_indices: Tensor) -> None:
        """Fit the posterior to `samples`, of which the SVM was fitted to `training_indices`."""
        # The decision is overconfident on the training rows, so their weight moves to the
        # held-out rows of the same class, if there are enough of those.
        weight = samples.weight.index_fill(0, training_indices, 0)
        for in_class in samples.label, ~samples.label:
            if (weight[in_class] > 0).sum() >= _MIN_HELD_OUT_COUNT:
                weight[in_class] *= samples.weight[in_class].sum() / weight[in_class].sum()
            else:
                weight[in_class] = samples.weight[in_class]
        self.platt.fit(self.compute_decision(samples.features), samples.label, weight)

    def compute_decision(self, x: Tensor) -> Tensor:
        """Evaluate the decision function on each row; it is positive for a lesion."""
        scaled = x * self.scale
        decision = compute_rbf_decision(scaled, self.centres, self.coefficients) + self.bias
        # Thousands of terms nearly cancel at the boundary, where float32 could give the wrong sign.
        near_boundary = decision.abs() < 2e-3
        precise = compute_rbf_decision(
            scaled[near_boundary].double(), self.centres.double(), self.coefficients.double()
        )
        return decision.masked_scatter_(near_boundary, (precise + self.bias).to(decision))

    def forward(self, x: Tensor) -> Tensor:
        """Compute the posterior of each row."""
        posterior: Tensor = self.platt(self.compute_decision(x))
        return posterior

    def _fit_scale(self, x: Tensor, gamma: float, whiten: float) -> Tensor:
        """Set `scale` and apply it. `whiten` equalises the variances: 0 not at all, 1 fully."""
        variance = x.var(0).clamp(min=1e-12)
        self.scale = (gamma * variance**-whiten / (variance ** (1 - whiten)).sum()).sqrt()
        return x * self.scale
