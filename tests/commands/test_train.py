import json
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import drusen
from drusen.io.files import hash_file
from tests.support import (
    SMALL,
    get_fast_overrides,
    load_raw_checkpoint,
    make_fundus_image,
    read_metrics,
    read_rows,
    run_command,
    run_expecting_error,
    save_image,
    snapshot_directory,
)
from tests.training_support import get_scalars, get_tiny_overrides, read_events


def test_default_is_a_demonstration_that_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_command("train", "trainer.max_steps=1", SMALL)
    (directory,) = Path("outputs").iterdir()
    lines = capsys.readouterr().out.splitlines()
    assert "demonstration" in lines[-2] and lines[-1] == f"Results are in {directory.absolute()}"
    assert load_raw_checkpoint(directory)["drusen"]["demonstration"]


def test_finished_command_starts_again_in_a_new_directory(eyes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run_command("train", *get_tiny_overrides(eyes))
    first, second = Path("outputs").iterdir()
    assert read_metrics(first) == read_metrics(second)


def test_result_depends_on_the_seed_and_not_on_the_workers(eyes, tmp_path):
    runs = {"a": "seed=0", "b": "dataset.workers=1", "c": "seed=1"}
    for name, override in runs.items():
        run_command("train", *get_tiny_overrides(eyes, override), f"output_dir={tmp_path / name}")
    a, b, c = (read_metrics(tmp_path / name) for name in runs)
    assert a == b != c
    assert read_rows(tmp_path / "a/splits.csv") == read_rows(tmp_path / "c/splits.csv")


def test_run_records_its_config_and_its_data(trained, eyes):
    record = json.loads((trained() / "run.json").read_text())
    assert (record["format"], record["version"], record["steps"]) == (2, drusen.__version__, 40)
    assert record["config"]["trainer"]["max_steps"] == 40 and record["training_seconds"] > 0
    for row in read_rows(trained() / "splits.csv"):
        assert row["image_sha256"] == hash_file(eyes / row["image"])


def test_tensorboard_of_a_network(trained):
    events = read_events(trained())
    assert {
        *("train/loss", "train/learning_rate", "train/patches_per_second"),
        *("val/aupr", "val/dice", "val/threshold", "val/pr_curve", "test/aupr"),
        "val/image, target, seed, affinities, probability",
    } <= set(events.Tags()["tensors"])
    assert "hp_metric" not in events.Tags()["tensors"]
    assert get_scalars(events, "val/best_aupr") == pytest.approx(
        [read_metrics(trained())["val/aupr"]]
    )
    start = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert parse_session_start_info_plugin_data(start).hparams["model"].string_value == "drw"


def test_tensorboard_of_sfl(trained):
    events = read_events(trained("sfl"))
    objective = get_scalars(events, "sfl/objective")
    assert len(objective) == 6 and objective == sorted(objective)
    assert "sfl/filters" in events.Tags()["tensors"]


def test_time_limit_ends_the_run_with_a_validation(eyes, tmp_path):
    limits = "trainer.max_steps=null", "trainer.max_time=00:00:00:01", "trainer.log_every_n_steps=1"
    run_command("train", *get_tiny_overrides(eyes, *limits), f"output_dir={tmp_path}")
    rates = get_scalars(read_events(tmp_path), "train/learning_rate")
    assert load_raw_checkpoint(tmp_path)["global_step"] == len(rates)
    assert "val/aupr" in read_metrics(tmp_path)


def test_early_stopping(eyes, tmp_path):
    settings = "model.training.epoch_steps=2", "model.training.patience=2", "trainer.max_steps=500"
    overrides = get_tiny_overrides(eyes, *settings, "model.training.lr=1e-30")
    run_command("train", *overrides, f"output_dir={tmp_path}")
    best, last = (load_raw_checkpoint(tmp_path, name)["global_step"] for name in ("best", "last"))
    assert last == best + 4
    resume = f"resume={tmp_path / 'checkpoints/last.ckpt'}"
    run_command("train", resume, "model.training.patience=3")
    assert load_raw_checkpoint(tmp_path)["global_step"] == best + 6


def test_nan_loss_stops_the_run_and_does_not_block_its_directory(eyes, tmp_path):
    command = "train", *get_tiny_overrides(eyes), f"output_dir={tmp_path}"
    assert "NaN" in run_expecting_error(*command, "model.training.lr=1e30")
    assert not (tmp_path / "metrics.json").exists()
    run_command(*command)
    assert max(get_scalars(read_events(tmp_path), "train/loss")) < 10
    assert "cannot write" in run_expecting_error("train", f"output_dir={tmp_path}/metrics.json/a")


def test_paths_that_hydra_would_misparse(eyes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = shutil.copytree(eyes, Path("Étude (a, b) [1] x=~'s"))
    run_command("train", *get_tiny_overrides(root), "output_dir=2024_01")
    assert read_metrics(Path("2024_01"))["test/photographs"] == 3


def test_directory_of_another_run_is_untouched(trained, eyes, capsys):
    before = snapshot_directory(trained())
    overrides = *get_fast_overrides(eyes), f"output_dir={trained()}"
    assert "another run" in run_expecting_error("train", *overrides, "seed=5", "logger=mlflow")
    assert "another run" in run_expecting_error("train", "-m", *overrides)
    checkpoint = f"checkpoint={trained() / 'checkpoints/best.ckpt'}"
    assert "another run" in run_expecting_error("evaluate", checkpoint, overrides[-1])
    run_command("train", *overrides, "logger=csv", "trainer.log_every_n_steps=1")
    assert "already finished" in capsys.readouterr().out
    assert snapshot_directory(trained()) == before


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("dataset.root=photos", "takes no dataset.root"),
        ("dataset=folder", "dataset.root=DIR"),
        ("dataset@second_test=folder", "second_test.root=DIR"),
        ("dataset=idrid dataset.root=.", "A. Segmentation"),
        ("dataset.window=60", "multiple of"),
        ("dataset.fold=5", "dataset.fold"),
        ("dataset.workers=-1", "dataset.workers"),
        ("trainer.max_time=20", "DD:HH:MM:SS"),
        ("trainer.max_steps=many", "trainer.max_steps"),
        ("model.training.lr=fast", "model.training.lr"),
        ("model=sfl_paper model.ranks=[16,5]", "model.ranks"),
        ("init=absent.ckpt", "no checkpoint file"),
        ("loss._target_=torch.nn.Absent", "loss._target_: cannot import"),
        ("optimizer=sgd optimizer.momentum=-1", "optimizer: Invalid momentum"),
        ("+model.depth=3", "model.depth is not a setting"),
        ("+model.training.warmup=3", "model.training.warmup is not a setting"),
        ("+learning_rate=3", "learning_rate is not a setting"),
        ("+task.lr=1", "not an argument of the task: lr"),
        ("+loss=focal loss.gamma=-1", "loss.gamma must be at least 0"),
        ("callbacks.early_stopping.monitor=val/dice", "early_stopping.enabled is false"),
        ("+optimizer.momentum=0.9", "optimizer.momentum is not an argument"),
        ("+trainer.logger=csv", "use logger=NAME"),
        ("+trainer.callbacks=[]", "use +callbacks.NAME._target_"),
        ("+trainer.gpus=1", "trainer.gpus is not an argument"),
        ("+callbacks.stats.monitor=loss", "callbacks.stats must have a _target_"),
        ("+callbacks.stats._target_=torch.nn.Identity", "must be a Lightning Callback"),
        ("experiment=bundled dataset=synthetic loss=focal", "nothing reads loss"),
        ("experiment=bundled dataset=synthetic model.patches.margin=0", "+datamodule.KEY"),
        ("model.training.keep_score=false", "there is no init checkpoint"),
        ("+report.title=a", "only a sweep"),
        ("model=halt loss=focal", "nothing reads loss"),
        ("model=halt +model.training.lr=1", "nothing reads model.training"),
        ("scheduler=cosine model.training.anneal=false", "nothing reads model.training.anneal"),
        ("optimizer.lr=0.1 model.training.lr=0.2", "nothing reads model.training.lr"),
        ("~callbacks model.training.patience=3", "nothing reads model.training.patience"),
    ],
)
def test_invalid_setting_gets_one_message(arguments, expected, tmp_path):
    directory = tmp_path / "out"
    overrides = SMALL, "trainer.fast_dev_run=true", *arguments.split(), f"output_dir={directory}"
    message = run_expecting_error("train", *overrides)
    assert expected in message
    assert not directory.exists()


def test_evaluate_rejects_the_keys_of_training():
    assert "nothing reads trainer.max_steps" in run_expecting_error(
        "evaluate", "trainer.max_steps=1"
    )
    assert "seed is not a setting" in run_expecting_error("evaluate", "+seed=1")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_missing_gpu_gets_a_message():
    assert "needs a GPU" in run_expecting_error("train", "trainer=gpu")


def test_failed_download_names_the_alternative(eyes):
    overrides = get_tiny_overrides(eyes, "model.pretrained=true")
    assert "model.pretrained=false" in run_expecting_error("train", *overrides)


def test_evaluate_excludes_seen_images_and_agrees_with_train(trained, eyes, tmp_path, capsys):
    checkpoint = f"checkpoint={trained() / 'checkpoints/best.ckpt'}"
    data = "dataset=folder", f"dataset.root={eyes}"
    run_command("evaluate", checkpoint, *data, f"output_dir={tmp_path}")
    assert "Left out 10 of 13" in capsys.readouterr().out
    metrics = read_metrics(tmp_path)
    expected = {key: value for key, value in read_metrics(trained()).items() if "val/" not in key}
    assert expected.items() <= metrics.items()
    assert metrics["test/sensitivity_large"] > 0.8 and "test/area_icc" in metrics
    assert (tmp_path / "bland_altman.png").exists()
    tables = (read_rows(directory / "per_image.csv") for directory in (trained(), tmp_path))
    assert all(first.items() < second.items() for first, second in zip(*tables, strict=True))


def test_evaluate_on_labels_and_empty_masks(trained, tmp_path):
    lines = ["image,mask,drusen"]
    for seed in range(30, 36):
        rgb, mask = make_fundus_image(seed, lesions=12 * (seed % 2))
        save_image(tmp_path / f"{seed}.png", rgb)
        mask_name = save_image(tmp_path / f"m{seed}.png", mask).name if seed < 32 else ""
        lines.append(f"{seed}.png,{mask_name},{seed % 2}")
    (tmp_path / "m.csv").write_text("\n".join(lines))
    checkpoint = f"checkpoint={trained() / 'checkpoints/best.ckpt'}"
    data = "dataset=manifest", f"dataset.manifest={tmp_path / 'm.csv'}"
    directory = tmp_path / "out"
    run_command("evaluate", checkpoint, *data, f"output_dir={directory}")
    dice_cells = [row["test/dice"] for row in read_rows(directory / "per_image.csv")]
    assert [bool(cell) for cell in dice_cells] == [False, True, False, False, False, False]
    metrics = read_metrics(directory)
    assert metrics["test/mean_dice"] == pytest.approx(float(dice_cells[1]), abs=1e-5)
    assert metrics["test/image_auroc"] == 1
