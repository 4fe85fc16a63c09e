import shutil
import socket
from unittest import mock

import numpy as np
import pytest

import drusen
from drusen.models.base import Network
from drusen.runs.builders import select_task_target
from tests.support import (
    get_fast_overrides,
    load_raw_checkpoint,
    load_retina,
    make_fundus_image,
    read_metrics,
    read_rows,
    run_command,
    run_expecting_error,
    save_image,
    write_dataset,
)


def get_init_overrides(trained, root):
    return *get_fast_overrides(root), f"init={trained() / 'checkpoints/best.ckpt'}"


def test_init_starts_from_the_weights_and_excludes_their_images(trained, eyes, tmp_path):
    root = write_dataset(tmp_path / "data/train", range(20, 24)).parent
    shutil.copytree(eyes, root / "test")
    directory = tmp_path / "out"
    overrides = get_init_overrides(trained, root)
    run_command("train", *overrides, "trainer.max_steps=1", f"output_dir={directory}")
    assert read_metrics(directory)["test/photographs"] == 3
    assert read_metrics(directory)["test/aupr"] > 0.6
    (group,) = load_raw_checkpoint(directory)["optimizer_states"][0]["param_groups"]
    assert group["initial_lr"] == pytest.approx(0.15 * 2e-3)


def test_best_is_never_worse_than_the_initial_model(trained, eyes, tmp_path, capsys):
    ruinous = "model.training.lr=0.3", "trainer.max_steps=4", "model.training.epoch_steps=2"
    run_command("train", *get_init_overrides(trained, eyes), *ruinous, f"output_dir={tmp_path}")
    assert read_metrics(tmp_path) == read_metrics(trained())
    assert (
        load_raw_checkpoint(tmp_path)["drusen"]["validation"]["aupr"]
        < read_metrics(trained())["val/aupr"]
    )
    assert "best.ckpt is that model" in capsys.readouterr().out


def test_init_rejects_another_architecture(trained, eyes):
    overrides = get_init_overrides(trained, eyes)
    assert "model.alpha is 0.5" in run_expecting_error("train", *overrides, "model.alpha=0")
    assert "add model=drw" in run_expecting_error("train", *overrides, "model=unet")


def test_finetune_experiment_keeps_the_score_and_stays_offline(tmp_path, monkeypatch, capsys):
    connections = []
    monkeypatch.setattr(socket.socket, "connect", lambda *a: connections.append(a))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **_: connections.append(a) or [])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    lines = ["image,mask,drusen,patient"]
    for seed in range(10):
        rgb, mask = make_fundus_image(seed, lesions=12 * (seed < 4))
        save_image(tmp_path / f"{seed}.png", rgb)
        save_image(tmp_path / f"masks/{seed}.png", mask)
        lines.append(f"{seed}.png,masks/{seed}.png,{int(mask.any())},P{seed}")
    (manifest := tmp_path / "training_manifest.csv").write_text("\n".join(lines))
    directory = tmp_path / "run"
    overrides = f"dataset.manifest={manifest}", "trainer.max_steps=2", f"output_dir={directory}"
    run_command("train", "experiment=finetune", *overrides)

    output = capsys.readouterr().out
    assert "Validation before fine-tuning: dice" in output
    assert "Validation after fine-tuning:  dice" in output
    splits = [row["split"] for row in read_rows(directory / "splits.csv")]
    assert (splits.count("train"), splits.count("val")) == (7, 3)
    rgb, _ = load_retina(drusen=True)
    initial = drusen.load().predict(rgb)
    tuned = drusen.load(directory / "checkpoints/last.ckpt").predict(rgb)
    assert tuned.drusen_score == pytest.approx(initial.drusen_score, abs=0.02)
    assert not np.array_equal(tuned.probability, initial.probability)
    assert not connections


@pytest.mark.parametrize(
    ("calibration", "has_masks", "label_count", "expected"),
    [
        ([1.0, 0.0], True, 49, "DeepRandomWalkTask"),
        ([1.0, 0.0], True, 50, "WeakSupervisionTask"),
        ([1.0, 0.0], False, 10, "WeakSupervisionTask"),
        (None, True, 1, "WeakSupervisionTask"),
        (None, True, 0, "DeepRandomWalkTask"),
    ],
)
def test_a_few_labels_do_not_replace_a_score(calibration, has_masks, label_count, expected):
    metadata = mock.Mock(model="drw", arguments={"context": 8}, calibration=calibration)
    index = mock.Mock(samples=[mock.Mock(mask=has_masks)])
    index.count_label_only_samples.return_value = label_count
    assert select_task_target(Network(), metadata, index) == f"drusen.tasks.{expected}"
