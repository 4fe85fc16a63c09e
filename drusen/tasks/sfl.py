"""Solves supervised feature learning (Ren et al. 2018), and fits its classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drusen.errors import require
from drusen.models.base import Example, FitReport
from drusen.models.components.sampling import PixelSamples
from drusen.models.sfl import SupervisedFeatures
from drusen.ops.sfl import Projections, solve_projections
from drusen.tasks.baseline import BaselineTask


class SFLTask(BaselineTask):
    """Learns the patch projections U and V by alternating eigen-decompositions, then an SVM.

    Args:
        model: `sfl`, `sfl_paper`, or an instance of `SupervisedFeatures`.
        **kwargs: The other arguments of `BaseTask`, and those of the model, such as `ranks`.
    """

    model: SupervisedFeatures

    def __init__(self, model: nn.Module | str = "sfl", **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        require(
            isinstance(self.model, SupervisedFeatures),
            f"model must be sfl or sfl_paper, got {type(self.model).__name__}: use BaselineTask",
        )

    def solve(self, samples: PixelSamples, ranks: Sequence[Sequence[int]]) -> Projections:
        """Return U and V for each `(m, n)` in `ranks`, from one batched eigen-solve.

        The patches' moments are computed once, and shared by all ranks. No trainer is needed.
        """
        model = self.model
        data_moment, graph_moment = model.compute_moments(samples)
        return solve_projections(
            data_moment,
            graph_moment,
            model.patch_rows,
            torch.tensor(ranks),
            model.gamma,
            model.rounds,
        )

    def fit_examples(self, examples: Sequence[Example], rng: np.random.Generator) -> FitReport:
        """Sample patches, solve, solve again with hard negatives if configured, and fit the SVM."""
        model = self.model
        pool = model.sample_patches(examples, rng)
        indices = pool.get_first_indices(*model.class_counts)
        objective = self._fit_projections(pool.select(indices))
        if model.hard_negatives:
            indices = model.mine_hard_negatives(pool, indices)
            objective = self._fit_projections(pool.select(indices))
        model.fit_classifier(pool, indices)
        return FitReport(
            curves={"sfl/objective": objective.tolist()},
            filters={"sfl/filters": model.compute_filters()},
        )

    def _fit_projections(self, samples: PixelSamples) -> Tensor:
        """Set the model's U and V, and return the objective after each round."""
        projections = self.solve(samples, [self.model.ranks])
        self.model.set_projections(projections)
        return projections.objective[0]
