"""A moving average of the weights that needs no tuning to the run's length."""

from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import WeightAveraging
from torch import Tensor, nn

from drusen.errors import require

_UPDATE_INTERVAL = 4


class ProportionalEMA(WeightAveraging):
    """An exponential moving average whose time constant is `fraction` of the steps so far.

    The average, buffers included, is what is validated and what a checkpoint predicts with.
    """

    def __init__(self, fraction: float) -> None:
        super().__init__()
        require(fraction > 0, f"model.training.average must be over 0, got {fraction}")
        self.fraction = fraction

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:  # Copy the task again: `on_fit_start` may resize buffers.
            self.setup(trainer, pl_module, "fit")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # `AveragedModel.update_parameters` would copy its counter to the host at each update.
        step_index = trainer.global_step - 1
        is_accumulating = (batch_idx + 1) % trainer.accumulate_grad_batches != 0
        if is_accumulating or (step_index % _UPDATE_INTERVAL and step_index > _UPDATE_INTERVAL):
            return
        assert self._average_model is not None
        weight = min(1, _UPDATE_INTERVAL / (self.fraction * step_index + 1))
        torch._foreach_lerp_(
            _get_float_tensors(self._average_model.module), _get_float_tensors(pl_module), weight
        )

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # After a fit, the base class would load the online weights for `test(ckpt_path=...)` too.
        if trainer.state.fn == "fit":
            super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            super().on_validation_epoch_start(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            super().on_validation_epoch_end(trainer, pl_module)


def _get_float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
