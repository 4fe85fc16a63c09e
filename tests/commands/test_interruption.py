import errno
import os
import shutil
import signal

import pytest
import torch

from drusen.tasks import SegmentationTask
from tests.support import (
    get_fast_overrides,
    load_raw_checkpoint,
    read_metrics,
    run_command,
    run_expecting_error,
    start_command,
    wait_for_exit,
    wait_for_file,
)
from tests.training_support import get_tiny_overrides

SETTINGS = "model.training.epoch_steps=10", "trainer.max_steps=30", "model.training.average=1"


@pytest.fixture(scope="module")
def uninterrupted(eyes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_command("train", *get_tiny_overrides(eyes, *SETTINGS), f"output_dir={directory}")
    return directory


def assert_same_run(directory, expected_directory):
    assert read_metrics(directory) == read_metrics(expected_directory)
    for name in "best", "last":
        actual, expected = (load_raw_checkpoint(d, name) for d in (directory, expected_directory))
        for key in "global_step", "epoch", "state_dict", "current_model_state":
            torch.testing.assert_close(actual[key], expected[key], atol=0, rtol=0)


def run_until_ctrl_c(step, *overrides):
    def raise_sigint(task, *_):
        if task.global_step == step - 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(SegmentationTask, "on_before_backward", raise_sigint)
        run_command("train", *overrides)


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_same_command_resumes_after_a_signal(eyes, uninterrupted, tmp_path, signal_number, status):
    command = "train", *get_tiny_overrides(eyes, *SETTINGS), f"output_dir={tmp_path}"
    process = start_command(*command, "dataset.workers=1")
    wait_for_file(tmp_path / "checkpoints/last.ckpt", process)
    os.killpg(process.pid, signal.SIGSTOP)
    assert "in use" in run_expecting_error(*command)
    os.killpg(process.pid, signal_number)
    if signal_number != signal.SIGKILL:
        os.killpg(process.pid, signal.SIGCONT)
    wait_for_exit(process, status)
    assert load_raw_checkpoint(tmp_path)["global_step"] < 30
    assert not (tmp_path / "metrics.json").exists()
    run_command(*command)
    assert_same_run(tmp_path, uninterrupted)


@pytest.mark.parametrize("steps", [(3, 13, 19), (10, 11), (30,)], ids=str)
def test_resume_is_exact_at_any_step(eyes, uninterrupted, tmp_path, capsys, steps):
    overrides = *get_tiny_overrides(eyes, *SETTINGS), f"output_dir={tmp_path}"
    for step in steps:
        run_until_ctrl_c(step, *overrides)
        assert load_raw_checkpoint(tmp_path)["global_step"] == step
        overrides = (f"resume={tmp_path / 'checkpoints/last.ckpt'}",)
        assert overrides[0] in capsys.readouterr().err
    run_command("train", *overrides)
    assert_same_run(tmp_path, uninterrupted)


def test_resume_is_exact_with_gradient_accumulation_and_in_another_directory(eyes, tmp_path):
    settings = "model.training.epoch_steps=4", "trainer.max_steps=8", "model.training.average=1"
    overrides = get_tiny_overrides(eyes, *settings, "trainer.accumulate_grad_batches=2")
    run_command("train", *overrides, f"output_dir={tmp_path / 'uninterrupted'}")
    run_until_ctrl_c(6, *overrides, f"output_dir={tmp_path / 'first'}")
    resume = f"resume={tmp_path / 'first/checkpoints/last.ckpt'}"
    run_command("train", resume, f"output_dir={tmp_path / 'second'}")
    assert_same_run(tmp_path / "second", tmp_path / "uninterrupted")


@pytest.mark.parametrize("is_in_place", [True, False])
def test_resume_takes_new_settings_and_keeps_a_better_best(uninterrupted, tmp_path, is_in_place):
    source = shutil.copytree(uninterrupted, tmp_path / "run")
    directory = source if is_in_place else tmp_path / "other"
    ruinous = "trainer.max_steps=34", "model.training.lr=300", "model.training.weight_decay=0"
    resume = f"resume={source / 'checkpoints/last.ckpt'}"
    run_command("train", resume, *ruinous, f"output_dir={directory}")
    last = load_raw_checkpoint(directory)
    assert last["global_step"] == 34
    assert last["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0
    assert last["drusen"]["validation"]["aupr"] < read_metrics(uninterrupted)["val/aupr"] / 2
    assert read_metrics(directory) == read_metrics(uninterrupted)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("dataset.split_seed=1", "other images, masks or splits"),
        ("model.alpha=0.7", "another model"),
        ("optimizer=sgd", "another optimizer"),
    ],
)
def test_resume_rejects_what_cannot_change(uninterrupted, tmp_path, override, expected):
    resume = f"resume={uninterrupted / 'checkpoints/last.ckpt'}"
    assert expected in run_expecting_error("train", resume, override, f"output_dir={tmp_path}")


def test_full_disk_stops_a_direct_fit_which_then_resumes(eyes, trained, tmp_path, monkeypatch):
    expected = read_metrics(trained("halt"))
    command = "train", *get_fast_overrides(eyes, "halt"), f"output_dir={tmp_path}"

    def fsync(descriptor):
        if (tmp_path / "checkpoints/last.ckpt").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in run_expecting_error(*command)
    assert not (tmp_path / "metrics.json").exists() and not list(tmp_path.rglob("*.partial"))
    run_command(*command)
    assert read_metrics(tmp_path) == expected
