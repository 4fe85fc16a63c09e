"""Writes `best.ckpt` and `last.ckpt`, atomically."""

import io
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint
from pytorch_lightning.plugins.io import CheckpointIO

from drusen.callbacks.interruption import InterruptionHandler
from drusen.errors import Interrupted
from drusen.io.files import write_bytes
from drusen.models.checkpoint import read_checkpoint
from drusen.tasks.base import MONITOR

# The interval between saves equals the time trained so far, within these bounds.
_MIN_SAVE_SECONDS = 10
_MAX_SAVE_SECONDS = 300
# On several GPUs, agreeing on a save blocks the host, so the ranks do so only this often.
_GPU_POLL_STEPS = 20


class AtomicCheckpointIO(CheckpointIO):
    """Writes beside the target and renames, and verifies checksums on loading.

    Lightning's default moves the file in from another file system, and hides a PermissionError.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_bytes(Path(path), buffer.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))[1]

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class BestCheckpoint(ModelCheckpoint):
    """Keeps the state with the highest `val/score` at `path`.

    The score to beat is read from the file itself, not from the resumed checkpoint: a kill can fall
    between the two saves, and fine-tuning writes the initial model there.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(
            path.parent,
            path.stem,
            monitor=MONITOR,
            mode="max",
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        )
        self.path = path

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self.path.exists():
            score = torch.tensor(read_checkpoint(self.path)[0].monitor_value)
            self.best_model_path = self.kth_best_model_path = self.format_checkpoint_name({})
            self.best_model_score = self.kth_value = score.to(pl_module.device)
            self.best_k_models = {self.best_model_path: self.best_model_score}

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, *args, **kwargs)
        # Lightning validates a partial last epoch after `should_stop`, but not after `max_steps`.
        trainer.should_stop |= trainer.global_step == trainer.max_steps

    def state_dict(self) -> dict[str, Any]:
        return {}


class LatestCheckpoint(Checkpoint):
    """Saves the latest state at `path`: after each epoch, periodically, and on a signal.

    `ModelCheckpoint` cannot save on a signal, and its time trigger synchronises the ranks at every
    step.

    Raises:
        Interrupted: After the save that follows a signal.
    """

    def __init__(self, path: Path, interruption: InterruptionHandler) -> None:
        self.path = path
        self.interruption = interruption
        self._start_time = self._save_time = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time = self._save_time = time.monotonic()
        # A run that had stopped early, and was interrupted during its test, trains no further.
        trainer.should_stop |= any(
            callback.wait_count >= max(callback.patience, 1)
            for callback in trainer.early_stopping_callbacks
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_accumulating = (batch_idx + 1) % trainer.accumulate_grad_batches != 0
        # Lightning would resume from an epoch's last batch without validating it.
        if is_accumulating or trainer.is_last_batch or trainer.should_stop:
            return
        is_multi_gpu = trainer.world_size > 1 and pl_module.device.type != "cpu"
        if is_multi_gpu and trainer.global_step % _GPU_POLL_STEPS:
            return
        interval = self._save_time - self._start_time
        interval = min(max(interval, _MIN_SAVE_SECONDS), _MAX_SAVE_SECONDS)
        is_due = time.monotonic() - self._save_time > interval
        if _is_true_on_any_rank(trainer, is_due or self.interruption.is_signalled):
            self._save_and_check_signal(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_and_check_signal(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_signal(trainer)

    def _save_and_check_signal(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self._save_time = time.monotonic()
        self._check_signal(trainer)

    def _check_signal(self, trainer: Trainer) -> None:
        if _is_true_on_any_rank(trainer, self.interruption.is_signalled):
            raise Interrupted(
                f"Stopped at step {trainer.global_step}. To continue, run the same command again, "
                f"or add resume={self.path}"
            )


def _is_true_on_any_rank(trainer: Trainer, value: bool) -> bool:
    """Ranks that decided separately would block in different collectives."""
    return bool(trainer.strategy.reduce_boolean_decision(value, all=False))
