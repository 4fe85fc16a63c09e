"""Stops a diverged run before its weights are validated or saved."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from drusen.errors import require


class NonFiniteLossGuard(Callback):
    """Sums the losses on the device, and reads the sum back only when something else does.

    That is at each logging step, before a validation, and before a checkpoint is written.
    """

    def __init__(self) -> None:
        self._loss_sum = torch.zeros(())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loss_sum = torch.zeros((), device=pl_module.device)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if outputs:
            self._loss_sum += outputs["loss"].reshape(())
        if trainer.global_step % max(trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            self._check_loss(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_loss(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._check_loss(trainer)

    def _check_loss(self, trainer: Trainer) -> None:
        is_finite = bool(self._loss_sum.isfinite())
        require(
            trainer.strategy.reduce_boolean_decision(is_finite),
            f"the loss became NaN by step {trainer.global_step}: lower model.training.lr, or set "
            "trainer.precision=32. The checkpoints hold an earlier state",
        )
