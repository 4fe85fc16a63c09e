"""Progress for a log file, where the redraws of a progress bar would pile up."""

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar

from drusen.tasks.base import MONITOR


class LineProgress(ProgressBar):
    """Prints one line after each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_enabled and MONITOR in trainer.callback_metrics:
            score = trainer.callback_metrics[MONITOR]
            self.print(f"Step {trainer.global_step}: {MONITOR} {score:.4f}", flush=True)
