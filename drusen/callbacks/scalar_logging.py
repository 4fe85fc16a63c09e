"""Logs the hyperparameters with the best score, and the training speed."""

import time
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger


class HyperparameterLogger(Callback):
    """Logs `hyperparameters` once, and the best validation score after each epoch.

    It waits for the first score, so that TensorBoard's HParams tab never shows a placeholder.
    """

    def __init__(self, hyperparameters: Mapping[str, Any], checkpoint: ModelCheckpoint) -> None:
        self.hyperparameters = dict(hyperparameters)
        self.checkpoint = checkpoint
        self._is_logged = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.checkpoint.best_model_score is None:
            return
        best = {f"val/best_{pl_module.metadata.monitor}": float(self.checkpoint.best_model_score)}
        for logger in trainer.loggers:
            if self._is_logged:
                logger.log_metrics(best, trainer.global_step)
            elif isinstance(logger, TensorBoardLogger):
                logger.log_hyperparams(self.hyperparameters, best, trainer.global_step)
            else:
                logger.log_hyperparams(self.hyperparameters)
                logger.log_metrics(best, trainer.global_step)
        self._is_logged = True


class ThroughputLogger(Callback):
    """Logs `train/patches_per_second` over all ranks, without the time spent validating."""

    def __init__(self) -> None:
        self._patch_count = 0
        self._start_time = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart_interval()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart_interval()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._patch_count += len(batch.get("image", ())) * trainer.world_size
        if trainer.global_step % max(trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            self._log_rate(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_rate(trainer)

    def _log_rate(self, trainer: Trainer) -> None:
        if self._patch_count:
            rate = self._patch_count / (time.perf_counter() - self._start_time)
            for logger in trainer.loggers:
                logger.log_metrics({"train/patches_per_second": rate}, trainer.global_step)
            self._restart_interval()

    def _restart_interval(self) -> None:
        self._patch_count = 0
        self._start_time = time.perf_counter()
