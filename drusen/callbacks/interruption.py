"""Handles SIGINT and SIGTERM. Lightning's handlers save nothing, and exit with 0 on SIGTERM."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from drusen.errors import Interrupted


class InterruptionHandler(Callback):
    """Defers a signal during training until `LatestCheckpoint` has saved; otherwise stops at once.

    Lightning restores the previous handlers when its loop ends.
    """

    def __init__(self) -> None:
        self._signal_number = 0

    @property
    def is_signalled(self) -> bool:
        """Whether this rank has received a signal during training."""
        return bool(self._signal_number)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _install_handler(trainer, self._record_signal)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            _install_handler(trainer, _raise_interrupted)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _install_handler(trainer, _raise_interrupted)

    def _record_signal(self, signal_number: int, frame: Any) -> None:
        if signal_number == self._signal_number == signal.SIGINT:
            raise Interrupted  # A second Ctrl-C does not wait for the save.
        self._signal_number = signal_number


def _install_handler(trainer: Trainer, handler: Callable[[int, Any], None]) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handler)
        signal.signal(signal.SIGTERM, handler)
    if trainer.received_sigterm:  # It arrived while the loaders were starting.
        raise Interrupted


def _raise_interrupted(signal_number: int, frame: Any) -> None:
    raise Interrupted
