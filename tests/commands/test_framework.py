"""The examples of docs/training.md as they are written there, and the config groups."""

import re
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import drusen
from drusen.config import compose_config
from drusen.preprocessing.pipeline import Preprocessing
from drusen.train import train
from tests.support import (
    ROOT,
    SMALL,
    load_raw_checkpoint,
    read_metrics,
    read_rows,
    run_command,
    start_command,
    wait_for_exit,
)
from tests.training_support import get_tiny_overrides, make_plain_module, read_events

TRAINING_PAGE = (ROOT / "docs/training.md").read_text("utf-8")


def get_code_block(heading):
    return re.search(rf"## {heading}\n.*?```\w+\n(.*?)```", TRAINING_PAGE, re.DOTALL)[1]


@pytest.mark.parametrize("task", ["drw", "sfl", "module"])
def test_python_example(task, eyes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(eyes, "DIR")
    shutil.copy(eyes / "images/eye0.png", "eye.jpg")
    code = get_code_block("From Python")
    # Only the sizes and the epoch's length change, to make it fast.
    replacements = {
        "drw": {"pretrained=False": "pretrained=False, preprocessing=small, widths=[8]"},
        "sfl": {
            "DeepRandomWalkTask(pretrained=False)": "SFLTask(preprocessing=small, samples=400)",
            "DeepRandomWalkTask.load": "SFLTask.load",
        },
        "module": {
            "DeepRandomWalkTask(pretrained=False)": "SegmentationTask(module, preprocessing=small)",
            'DeepRandomWalkTask.load_from_checkpoint("a.ckpt"': (
                'SegmentationTask.load_from_checkpoint("a.ckpt", model=module'
            ),
            'drusen.load("a.ckpt")': "task.segmenter",
        },
    }[task] | {"stride=64": "stride=64, margin=0, patches_per_image=5"}
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, new)
    variables = {"small": Preprocessing(128), "module": make_plain_module()}
    exec(code, variables)

    (metrics,) = variables["metrics"]
    assert metrics["test/photographs"] == 3 and 0 < metrics["test/dice"] <= 1
    rows = read_rows(Path("logs/lightning_logs/version_0/metrics.csv"))
    assert sum(bool(row["val/aupr"]) for row in rows) == (1 if task == "sfl" else 2)
    assert variables["prediction"].mask.shape == (150, 170)
    assert len(variables["task"].metadata.seen) == 10
    predictions = variables["trainer"].predict(variables["task"], variables["datamodule"])
    assert [prediction["mask"].shape for prediction in predictions] == [(150, 170)] * 3


def check_csv_logger(directory, checkpoint):
    rows = read_rows(directory / "csv/version_0/metrics.csv")
    assert any(row["val/aupr"] for row in rows) and not (directory / "tensorboard").exists()


def check_added_callback(directory, checkpoint):
    assert any("DeviceStatsMonitor" in tag for tag in read_events(directory).Tags()["tensors"])


def check_optimization(directory, checkpoint):
    assert "train/focal_loss" in read_events(directory).Tags()["tensors"]
    assert "momentum_buffer" in checkpoint["optimizer_states"][0]["state"][0]


def check_encoder(directory, checkpoint):
    assert any("layer1.2." in key for key in checkpoint["state_dict"])  # ResNet-18 has two blocks.


def check_smp_model(directory, checkpoint):
    model = drusen.load(directory / "checkpoints/best.ckpt").model
    assert "FPN" in {type(module).__name__ for module in model.modules()}


@pytest.mark.parametrize(
    ("line_index", "check_run"),
    list(
        enumerate(
            [
                check_csv_logger,
                check_added_callback,
                check_optimization,
                check_encoder,
                check_smp_model,
            ]
        )
    ),
)
def test_command_example(line_index, check_run, eyes, tmp_path):
    lines = get_code_block("Config groups").splitlines()
    assert len(lines) == 5
    program, *arguments = shlex.split(lines[line_index], comments=True)
    assert program == "drusen-train"
    data = "dataset=folder", f"dataset.root={eyes}", SMALL, "model.pretrained=false"
    short = "trainer.max_steps=1", "trainer.log_every_n_steps=1", "model.patches.margin=0"
    # A whole ResNet-34's average and optimiser state would quadruple each checkpoint.
    stateless = "model.training.average=0", "optimizer=sgd", "optimizer.momentum=0"
    small = stateless if "model=smp" in arguments else ["model.widths=[8]"]
    arguments += [*data, *short, *small, "model.patches.batch_size=2"]
    run_command("train", *arguments, f"output_dir={tmp_path}")
    check_run(tmp_path, load_raw_checkpoint(tmp_path))


def test_any_target_replaces_a_group(eyes, tmp_path):
    targets = (
        "loss._target_=torch.nn.BCEWithLogitsLoss",
        "optimizer._target_=torch.optim.RMSprop",
        "scheduler._target_=torch.optim.lr_scheduler.StepLR",
        "+scheduler.step_size=2",
    )
    run_command("train", *get_tiny_overrides(eyes, *targets), f"output_dir={tmp_path}")
    (state,) = load_raw_checkpoint(tmp_path)["optimizer_states"]
    assert "square_avg" in state["state"][0]
    assert state["param_groups"][0]["lr"] == pytest.approx(2e-3 * 0.1**2)
    assert "train/dice_loss" not in read_events(tmp_path).Tags()["tensors"]


def test_list_of_loggers_with_wandb_offline_and_mlflow_on_a_local_store(eyes, tmp_path):
    directory = tmp_path / "run"
    overrides = get_tiny_overrides(eyes, "logger=[wandb,mlflow]", f"output_dir={directory}")
    env = {f"WANDB_{name}_DIR": str(tmp_path / "wandb") for name in ("CONFIG", "CACHE", "DATA")}
    wait_for_exit(start_command("train", *overrides, env=env))
    (wandb_file,) = directory.glob("wandb/offline-run-*/*.wandb")
    assert b"test/aupr" in wandb_file.read_bytes()
    with closing(sqlite3.connect(directory / "mlflow.db")) as database:
        metrics = dict(database.execute("SELECT key, value FROM latest_metrics"))
        parameters = dict(database.execute("SELECT key, value FROM params"))
    assert metrics["test/aupr"] == pytest.approx(read_metrics(directory)["test/aupr"])
    assert parameters["model"] == "drw"


def test_run_without_loggers(eyes, tmp_path):
    run_command("train", *get_tiny_overrides(eyes, "~logger"), f"output_dir={tmp_path}")
    assert read_metrics(tmp_path) and not (tmp_path / "tensorboard").exists()


def test_train_can_be_called_with_a_composed_config(eyes, tmp_path):
    config = OmegaConf.create(compose_config(get_tiny_overrides(eyes, f"output_dir='{tmp_path}'")))
    assert train(config) == read_metrics(tmp_path)["val/aupr"]


def list_keys(node, prefix=""):
    for key, value in node.items():
        if isinstance(value, dict):
            yield from list_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


@pytest.mark.parametrize("path", sorted((ROOT / "conf").rglob("*.yaml")), ids=lambda p: p.stem)
def test_every_config_key_is_documented(path):
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    keys = {key for key in list_keys(yaml.safe_load(path.read_text())) if "hydra." not in key}
    assert {key.rpartition(".")[2] for key in keys} - {"defaults"} <= documented
