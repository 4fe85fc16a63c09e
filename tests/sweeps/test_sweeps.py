import numpy as np
import pytest
import yaml
from sklearn.metrics import average_precision_score

import drusen
from drusen.preprocessing.fov_detection import find_fov
from tests.support import (
    SMALL,
    get_fast_overrides,
    make_fundus_image,
    read_metrics,
    read_rows,
    run_command,
    run_expecting_error,
    save_image,
    start_command,
    wait_for_exit,
    write_dataset,
)
from tests.training_support import get_tiny_overrides


def test_summary_and_ranking(eyes, tmp_path, capsys):
    data = "dataset=folder", f"dataset.root={eyes}", SMALL, "model.samples=300"
    run_command("train", "-m", *data, "model=sfl_paper,zheng", "seed=0,1", f"output_dir={tmp_path}")
    summary, ranking = read_rows(tmp_path / "summary.csv"), read_rows(tmp_path / "ranking.csv")
    assert len({(row["model"], row["seed"]) for row in summary}) == 4
    for row in summary:
        expected = read_metrics(tmp_path / row["job"])["test/aupr"]
        assert float(row["test/aupr"]) == pytest.approx(expected, abs=1e-5)
    assert float(ranking[0]["val/aupr"]) >= float(ranking[1]["val/aupr"])
    for row in ranking:
        values = [
            float(r["test/dice"]) for r in summary if f"model={r['model']}" == row["settings"]
        ]
        assert float(row["test/dice"]) == pytest.approx(np.mean(values), abs=1e-5)
        assert float(row["test/dice sd"]) == pytest.approx(np.std(values, ddof=1), abs=1e-5)
    output = capsys.readouterr().out
    assert "±" in output and output.splitlines()[-1].endswith("summary.csv")


def test_a_failed_job_loses_no_other(eyes, tmp_path):
    sweep = (
        "train",
        "-m",
        *get_fast_overrides(eyes, "sfl_paper"),
        "model.patch=4,9,11",
        f"output_dir={tmp_path}",
    )
    assert "1 of 3 jobs failed" in run_expecting_error(*sweep)
    summary = read_rows(tmp_path / "summary.csv")
    assert [(row["status"], bool(row["test/aupr"])) for row in summary] == [
        ("failed", False),
        *[("ok", True)] * 2,
    ]
    assert "model.patch" in summary[0]["message"]
    modification_time = (tmp_path / "1/checkpoints/best.ckpt").stat().st_mtime_ns
    run_expecting_error(*sweep)  # A repetition runs only the failed job.
    assert (tmp_path / "1/checkpoints/best.ckpt").stat().st_mtime_ns == modification_time
    assert read_rows(tmp_path / "summary.csv") == summary


def test_cross_validation(tmp_path):
    images = {f"{n // 2}_{'OD' if n % 2 else 'OS'}.png": make_fundus_image(n) for n in range(12)}
    for name, (rgb, mask) in images.items():
        save_image(tmp_path / "images" / name, rgb)
        save_image(tmp_path / "masks" / name, mask)
    data = "dataset=folder", f"dataset.root={tmp_path}", SMALL
    out = tmp_path / "out"
    folds = "dataset.folds=2", "dataset.fold=0,1"
    run_command("train", "-m", *data, "model=halt,liu", *folds, f"output_dir={out}")

    pixels = []
    for job in out / "0", out / "1":
        segmenter = drusen.load(job / "checkpoints/best.ckpt")
        for row in read_rows(job / "per_image.csv"):
            rgb, target = images.pop(row["image"].removeprefix("images/"))
            fov_mask = find_fov(rgb).get_full_mask()
            pixels.append([target[fov_mask], segmenter.predict(rgb).probability[fov_mask]])
    assert not images
    expected = average_precision_score(*map(np.concatenate, zip(*pixels, strict=True)))
    halt, liu, difference = (
        {key: float(row[key]) for key in ("value", "low", "high")}
        for file in ("cross_validation.csv", "paired_differences.csv")
        for row in read_rows(out / file)
        if row["score"] == "test/aupr"
    )
    assert halt["value"] == pytest.approx(expected, abs=2e-3)
    assert difference["value"] == pytest.approx(halt["value"] - liu["value"], abs=1e-5)
    assert difference["low"] < difference["value"] < difference["high"]


def test_parallel_launcher(eyes, tmp_path):
    """In a subprocess, where the launcher must pickle a job that is defined in `__main__`."""
    environment = {"DRUSEN_CACHE": str(tmp_path / "cache")}  # Both jobs fill it.
    jobs = get_tiny_overrides(eyes, "dataset.workers=1", "seed=0,1", f"output_dir={tmp_path}/out")
    wait_for_exit(start_command("train", "-m", "hydra/launcher=parallel", *jobs, env=environment))
    summary = read_rows(tmp_path / "out/summary.csv")
    assert [(row["seed"], row["status"]) for row in summary] == [("0", "ok"), ("1", "ok")]


def test_slurm_launcher(eyes, tmp_path):
    job = get_tiny_overrides(eyes, "dataset.workers=1", "seed=0", f"output_dir={tmp_path}")
    run_command("train", "-m", "hydra/launcher=slurm_local", *job)
    assert [row["status"] for row in read_rows(tmp_path / "summary.csv")] == ["ok"]


def test_optuna_gets_the_validation_score_and_survives_a_failure(eyes, tmp_path):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "model.patch=choice(4,9)"
    message = run_expecting_error(
        "train", "-m", *get_fast_overrides(eyes, "sfl_paper"), *search, f"output_dir={tmp_path}"
    )
    assert "of 4 jobs failed" in message
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    auprs = [
        float(row["val/aupr"]) for row in read_rows(tmp_path / "summary.csv") if row["val/aupr"]
    ]
    assert best["best_value"] == pytest.approx(max(auprs), abs=1e-5)
    assert best["best_params"] == {"model.patch": 9}


def test_a_repeat_on_changed_data_is_refused_and_keeps_the_summary(tmp_path):
    root = write_dataset(tmp_path / "data", range(6))
    out = tmp_path / "out"
    sweep = "train", "-m", *get_fast_overrides(root, "liu"), "seed=0,1", f"output_dir={out}"
    run_command(*sweep)
    summary = read_rows(out / "summary.csv")
    write_dataset(root, [7])
    assert "2 of 2 jobs failed" in run_expecting_error(*sweep)
    assert read_rows(out / "summary.csv") == summary
