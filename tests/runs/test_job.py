"""A job's limits, its defaults by device, its identity, and the cluster that it runs on."""

import json
import logging
import os
import signal
import subprocess
import sys
import warnings
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import hydra
import pytest
import torch
from omegaconf import OmegaConf

from drusen.config import compose_config, get_config_directory
from drusen.runs.distributed import forward_signal
from drusen.runs.hardware import reserve_gpu
from drusen.runs.job import Job
from drusen.runs.limits import Limits, RunLength
from drusen.runs.overrides import read_stored_overrides
from drusen.runs.record import compute_run_id
from tests.support import load_raw_checkpoint, read_metrics, run_command, run_expecting_error
from tests.training_support import get_tiny_overrides

SBATCH_ENVIRONMENT = {
    "SLURM_JOB_ID": "1",
    "SLURM_JOB_NAME": "train",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}


def compose_unresolved(*overrides, **options):
    with hydra.initialize_config_dir(str(get_config_directory())):
        return hydra.compose("train", list(overrides), **options)


def make_job(*overrides):
    return Job.from_config("train", compose_unresolved(*overrides))


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_steps": -1}, RunLength(100, 1000)),
        ({"max_steps": 250, "max_epochs": 2}, RunLength(100, 200)),
        ({"max_epochs": 2, "limit_train_batches": 7}, RunLength(7, 14)),
        ({"max_epochs": 2, "limit_train_batches": 0.5}, RunLength(50, 100)),
        ({"max_epochs": 2, "fast_dev_run": True}, RunLength(100, 1)),
        ({"max_time": "00:00:20:00"}, RunLength(100, None, timedelta(minutes=20))),
    ],
)
def test_first_limit_ends_the_run(limits, expected):
    limits = Limits.from_config(compose_config()["trainer"] | limits)
    assert limits.compute_run_length(default_epoch_steps=100, default_epochs=10) == expected


def test_demonstration_is_short():
    limits = Limits.from_config(compose_config()["trainer"])
    assert limits.compute_run_length(700, 10, is_demonstration=True) == RunLength(200, 600)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (64, 4e-3)),
        (["trainer=cpu"], (8, 2e-3)),
        (["model.patches.batch_size=16", "model.training.lr=0.01"], (16, 0.01)),
        (["model=drw_paper"], (16, 1e-3)),
    ],
)
def test_batch_size_and_learning_rate_follow_the_device(overrides, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    config = make_job(*overrides).config
    assert (config["model"]["patches"]["batch_size"], config["optimizer"]["lr"]) == expected


def test_resumed_run_keeps_the_defaults_of_its_first_device(trained, monkeypatch):
    directory = trained()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    config = make_job(f"output_dir='{directory}'").config
    assert (config["model"]["patches"]["batch_size"], config["trainer"]["accelerator"]) == (
        json.loads((directory / "run.json").read_text())["config"]["model"]["patches"][
            "batch_size"
        ],
        "cuda",
    )


def test_drw_paper_has_every_documented_training_key():
    config = make_job("model=drw_paper", "model.training.weight_decay=0.01").config
    assert config["optimizer"] == {
        "_target_": "torch.optim.SGD",
        "lr": 1e-3,
        "weight_decay": 0.01,
        "momentum": 0.9,
    }


@pytest.mark.parametrize(
    ("overrides", "is_same_run"),
    [
        ("logger=csv trainer.log_every_n_steps=1 dataset.workers=3 output_dir=a", True),
        ("dataset=folder dataset.root=moved model.training.compile=true trainer.devices=[1]", True),
        ("seed=1", False),
        ("loss=focal", False),
        ("dataset.stride=32", False),
        ("model.augmentation.noise=0", False),
        ("trainer.max_steps=9", False),
    ],
)
def test_identity_hashes_only_what_decides_the_result(overrides, is_same_run):
    run_id = compute_run_id(make_job(*overrides.split()), "data")
    assert (run_id == compute_run_id(make_job(), "data")) == is_same_run


def test_stored_overrides_are_migrated(tmp_path):
    (tmp_path / ".hydra").mkdir()
    stored = ["++model.training.optimizer=sgd", "model.labels.own=0", "model.gate=0", "seed=3"]
    OmegaConf.save(OmegaConf.create(stored), tmp_path / ".hydra/overrides.yaml")
    assert read_stored_overrides(tmp_path) == ["optimizer=sgd", "seed=3"]


def test_newer_run_format_is_refused(eyes, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99, "version": "9.0", "finished": false}')
    message = run_expecting_error("train", *get_tiny_overrides(eyes), f"output_dir={tmp_path}")
    assert "newer format, from drusen 9.0" in message


def test_sbatch_with_several_tasks_trains_and_ignores_a_foreign_checkpoint(
    eyes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_bytes(b"another project's")
    with mock.patch.dict(os.environ, SBATCH_ENVIRONMENT):
        run_command("train", *get_tiny_overrides(eyes), "output_dir=.")
    assert load_raw_checkpoint(tmp_path)["global_step"] == 4 and read_metrics(tmp_path)


@pytest.mark.parametrize("extra", [{}, {"SLURM_NTASKS_PER_NODE": "4"}])
def test_srun_with_more_tasks_than_devices_gets_one_message(eyes, tmp_path, extra):
    with mock.patch.dict(os.environ, SBATCH_ENVIRONMENT | extra, SLURM_STEP_ID="0"):
        message = run_expecting_error("train", *get_tiny_overrides(eyes), f"output_dir={tmp_path}")
    assert "ntasks-per-node" in message


@pytest.mark.parametrize(("gpu_count", "task_count"), [(0, 1), (4, 4)])
def test_slurm_launcher_starts_at_least_one_task(gpu_count, task_count):
    overrides = "hydra/launcher=slurm", f"hydra.launcher.gpus_per_node={gpu_count}"
    config = compose_unresolved(*overrides, return_hydra_config=True)
    assert config.hydra.launcher.tasks_per_node == task_count


def test_concurrent_jobs_spread_over_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    def start_job(stack, **settings):
        trainer = OmegaConf.create({"accelerator": "auto", "devices": 1} | settings)
        stack.enter_context(reserve_gpu(trainer, tmp_path))
        return trainer.devices

    with ExitStack() as running, ExitStack() as short:
        assert [start_job(running), start_job(short), start_job(running)] == [[0], [1], [0]]
        short.close()
        assert start_job(running) == [1]
        assert start_job(running, devices=[0]) == [0]
        assert start_job(running, accelerator="cpu") == 1


def test_signals_are_forwarded_without_killpg(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    process = mock.Mock()
    forward_signal(process, signal.SIGINT)
    process.terminate.assert_not_called()
    forward_signal(process, signal.SIGTERM)
    process.terminate.assert_called_once()


def test_command_restores_logging_and_warnings(eyes, tmp_path, trained):
    def get_state():
        loggers = map(logging.getLogger, ["drusen", "pytorch_lightning", "lightning_fabric"])
        return [(each.level, each.propagate, [*each.handlers]) for each in loggers], [
            *warnings.filters
        ]

    trained()  # Libraries add their own filters when they are first imported.
    before = get_state()
    run_command("train", *get_tiny_overrides(eyes), f"output_dir={tmp_path}")
    assert get_state() == before
    assert "NO_ALBUMENTATIONS_UPDATE" not in os.environ


def test_help_does_not_import_torch():
    code = (
        "import sys; from drusen.train import main; sys.argv[1:] = ['--help']\n"
        "try: main()\n"
        "finally: assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "optimizer: adamw, sgd" in result.stdout, result.stderr
