"""Trains the deep random walk network of Yan et al. 2018."""

from typing import Any

from torch import nn

from drusen.errors import require
from drusen.models.drw import DeepRandomWalk
from drusen.models.drw_paper import PaperRandomWalk
from drusen.tasks.segmentation import SegmentationTask


class DeepRandomWalkTask(SegmentationTask):
    """Trains the seed and the pixel affinities end to end, through the random walk.

    `drw` solves the walk in training too, and its gradient is a second solve. `drw_paper` takes one
    step of the walk from a seed model, which is fitted to the training images before step 0.

    Args:
        model: `drw`, `drw_paper`, or an instance of either.
        **kwargs: The arguments of `SegmentationTask`, such as `pretrained`, and those of the model,
            such as `encoder` and `alpha`.
    """

    def __init__(self, model: nn.Module | str = "drw", **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        require(
            isinstance(self.model, DeepRandomWalk | PaperRandomWalk),
            f"model must be drw or drw_paper, got {type(self.model).__name__}: "
            "use SegmentationTask",
        )

    def on_fit_start(self) -> None:
        super().on_fit_start()
        require(
            not isinstance(self.model, PaperRandomWalk) or self.model.zheng.selected.numel(),
            "drw_paper's seed model is not fitted: train with a PatchDataModule, or first call "
            "task.fit_examples(examples, rng)",
        )
