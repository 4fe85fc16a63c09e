"""Fits a model in one step, without gradients."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import nn

from drusen.errors import require
from drusen.models.base import Example, Network
from drusen.tasks.base import BaseTask, Batch, split_batch


class BaselineTask(BaseTask):
    """Calls the model's `fit` on the whole training split, validates, and stops the trainer.

    A training batch is `{"examples": Sequence[Example]}` or `{"image": (B, 3, h, w), "mask":
    (B, 1, h, w)}`. The epoch's batches are collected, and the fit follows the last. Under DDP it
    uses those of rank 0.

    Args:
        model: `halt`, `liu`, `zheng`, or any `Model` that implements `fit` and `probability`.
        **kwargs: The other arguments of `BaseTask`.
    """

    is_full_batch: ClassVar[bool] = True

    def __init__(self, model: nn.Module | str, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        require(
            not isinstance(self.model, Network),
            f"{self.metadata.model or 'the model'} is trained by gradient: use SegmentationTask",
        )
        self.automatic_optimization = False
        self._examples: Sequence[Example] = ()

    def on_train_epoch_start(self) -> None:
        self._examples = ()

    def training_step(self, batch: Batch, batch_idx: int = 0) -> None:
        """Collect the batch's examples, and fit the model after the last batch."""
        examples = batch["examples"] if "examples" in batch else list(split_batch(batch))
        # A single batch stays as it is: a data module's examples are loaded on access.
        self._examples = [*self._examples, *examples] if self._examples else examples
        if not self.trainer.is_last_batch and batch_idx + 1 < self.trainer.num_training_batches:
            return
        self.fit_on_first_rank(self._examples)
        self._examples = ()
        # Lightning's placeholder optimiser advances `global_step`, which checkpointing requires.
        self.optimizers().step()  # type: ignore[union-attr]
        self.trainer.should_stop = True

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        """Validate, except in the sanity check, which precedes the fit."""
        if self._trainer is None or not self.trainer.sanity_checking:
            super().validation_step(batch, batch_idx)

    def configure_optimizers(self) -> None:
        """There are no parameters to optimise."""
