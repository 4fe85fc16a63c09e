"""The callbacks, on in-memory batches."""

import signal
from functools import partial

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from drusen.callbacks import (
    AtomicCheckpointIO,
    BestCheckpoint,
    InterruptionHandler,
    LatestCheckpoint,
    NonFiniteLossGuard,
    ProportionalEMA,
    checkpointing,
)
from drusen.errors import DrusenError, Interrupted
from drusen.tasks import SegmentationTask
from tests.training_support import make_loader, make_plain_module, make_trainer

WEIGHT = "model.module.0.weight"


class ScriptedTask(SegmentationTask):
    """Reports `scores` as the AUPR of its successive validations."""

    def __init__(self, scores=(), lr=0.1):
        super().__init__(make_plain_module(), optimizer=partial(torch.optim.SGD, lr=lr))
        self.scores = iter(scores)

    def compute_validation_metrics(self):
        return {"aupr": next(self.scores, 0.0)}


def fit_task(task, callbacks, checkpoint_path=None, **options):
    trainer = make_trainer(
        callbacks=callbacks, plugins=[AtomicCheckpointIO()], enable_checkpointing=True, **options
    )
    trainer.fit(task, make_loader(5, size=8), make_loader(1, size=8), ckpt_path=checkpoint_path)
    return trainer


def make_checkpoint_callbacks(directory):
    interruption = InterruptionHandler()
    latest = LatestCheckpoint(directory / "last.ckpt", interruption)
    return [interruption, BestCheckpoint(directory / "best.ckpt"), latest]


def read_step(path):
    return torch.load(path, weights_only=True)["global_step"]


def raise_signals_at(step, *signal_numbers):
    def raise_signals(trainer, *_):
        for signal_number in signal_numbers if trainer.global_step == step else ():
            signal.raise_signal(signal_number)

    return LambdaCallback(on_train_batch_end=raise_signals)


def test_best_is_kept_across_a_resume_and_last_is_the_latest(tmp_path):
    best, last = tmp_path / "best.ckpt", tmp_path / "last.ckpt"
    fit_task(ScriptedTask([0.3, 0.7, 0.5]), make_checkpoint_callbacks(tmp_path), max_steps=15)
    assert (read_step(best), read_step(last)) == (10, 15)
    fit_task(ScriptedTask([0.6]), make_checkpoint_callbacks(tmp_path), last, max_steps=20)
    assert (read_step(best), read_step(last)) == (10, 20)
    # The last step is validated, although it ends no epoch.
    fit_task(ScriptedTask([0.8]), make_checkpoint_callbacks(tmp_path), last, max_steps=22)
    assert (read_step(best), read_step(last)) == (22, 22)
    assert sorted(tmp_path.iterdir()) == [best, last]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_and_restores_the_handler(tmp_path, signal_number):
    handler = signal.getsignal(signal_number)
    callbacks = [raise_signals_at(7, signal_number), *make_checkpoint_callbacks(tmp_path)]
    with pytest.raises(Interrupted, match="Stopped at step 7"):
        fit_task(ScriptedTask(), callbacks, max_steps=20)
    assert read_step(tmp_path / "last.ckpt") == 7 and signal.getsignal(signal_number) == handler


def test_second_ctrl_c_does_not_wait_for_the_save(tmp_path):
    signals = raise_signals_at(7, signal.SIGINT, signal.SIGINT)
    with pytest.raises(Interrupted):
        fit_task(ScriptedTask(), [signals, *make_checkpoint_callbacks(tmp_path)], max_steps=20)
    assert read_step(tmp_path / "last.ckpt") == 5


def test_last_is_saved_within_an_epoch_when_due(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointing, "_MAX_SAVE_SECONDS", 0)
    steps = []

    def record_saved_step(trainer, *_):
        if trainer.global_step:
            steps.append(read_step(tmp_path / "last.ckpt"))

    recorder = LambdaCallback(on_train_batch_start=record_saved_step)
    fit_task(ScriptedTask(), [recorder, *make_checkpoint_callbacks(tmp_path)], max_steps=4)
    assert steps == [1, 2, 3]


def test_diverged_weights_are_never_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointing, "_MAX_SAVE_SECONDS", 0)

    def corrupt_batch(trainer, task, batch, batch_idx):
        if trainer.global_step == 2:
            batch["image"] = batch["image"] * torch.nan

    callbacks = [LambdaCallback(on_train_batch_start=corrupt_batch), NonFiniteLossGuard()]
    with pytest.raises(DrusenError, match="NaN by step 3"):
        fit_task(ScriptedTask(), callbacks + make_checkpoint_callbacks(tmp_path), max_steps=20)
    assert read_step(tmp_path / "last.ckpt") == 2


def test_failed_save_is_an_error_and_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "last.ckpt"
    path.write_bytes(b"old")

    def deny_permission(descriptor):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("os.fsync", deny_permission)
    with pytest.raises(DrusenError, match="cannot write"):
        AtomicCheckpointIO().save_checkpoint({}, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_average_is_what_is_validated_saved_and_tested(tmp_path):
    task = ScriptedTask([0.1, 0.2, 0.3, 0.4])
    history, validated = [], []

    def get_weight():
        return task.state_dict()[WEIGHT].clone()

    recorder = LambdaCallback(
        on_train_batch_end=lambda *_: history.append(get_weight()),
        on_validation_batch_start=lambda *_: validated.append(get_weight()),
    )
    callbacks = [recorder, ProportionalEMA(1.0), BestCheckpoint(tmp_path / "best.ckpt")]
    trainer = fit_task(task, callbacks, max_steps=20)

    expected = history[3]
    for index in range(4, 20, 4):
        expected = expected + 4 / (index + 1) * (history[index] - expected)
    assert not torch.allclose(expected, history[-1])
    torch.testing.assert_close(validated[-1], expected)
    torch.testing.assert_close(torch.load(tmp_path / "best.ckpt")["state_dict"][WEIGHT], expected)
    trainer.test(task, make_loader(1, size=8), ckpt_path=tmp_path / "best.ckpt", verbose=False)
    torch.testing.assert_close(get_weight(), expected)
