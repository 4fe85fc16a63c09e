import numpy as np
import pytest
from PIL import Image

from drusen.config import get_model_arguments
from tests.support import (
    SMALL,
    make_fundus_image,
    read_metrics,
    read_rows,
    run_command,
    save_image,
    write_dataset,
)
from tests.training_support import shrink_drw_paper


def test_ren2018_with_a_second_test_set(eyes, tmp_path):
    for number in 1, 2:
        rgb, mask = make_fundus_image(100 + number)
        save_image(tmp_path / f"drive/test/images/0{number}_test.tif", rgb)
        save_image(tmp_path / f"masks/0{number}_test.png", mask)
    second_test = (
        f"second_test.root={tmp_path / 'drive'}",
        f"second_test.masks={tmp_path / 'masks'}",
    )
    data = "dataset=folder", f"dataset.root={eyes}", SMALL
    out = tmp_path / "out"
    run_command(
        "train",
        "experiment=ren2018",
        *data,
        "dataset@second_test=drive",
        *second_test,
        f"output_dir={out}",
    )

    methods = ["sfl_paper", "halt", "liu", "empty mask"]
    for prefix, image_count in ("", 8), ("second_test_", 2):
        image_rows = read_rows(out / f"{prefix}per_photograph.csv")
        assert [row["method"] for row in image_rows] == np.repeat(methods, image_count).tolist()
        for figure in "roc", "panels":
            assert np.asarray(Image.open(out / f"{prefix}{figure}.png")).std() > 10
    estimates = {(r["method"], r["over"], r["score"]): r for r in read_rows(out / "scores.csv")}
    pooled, mean = (estimates["sfl_paper", over, "dice"] for over in ("pixels", "photographs"))
    assert float(pooled["value"]) == pytest.approx(read_metrics(out / "0")["test/dice"], abs=1e-5)
    assert float(mean["value"]) == pytest.approx(
        read_metrics(out / "0")["test/mean_dice"], abs=1e-5
    )
    assert float(mean["low"]) < float(mean["value"]) < float(mean["high"])
    assert float(estimates["empty mask", "pixels", "accuracy"]["value"]) > 0.9
    assert "not its figures" in (out / "report.md").read_text()


@shrink_drw_paper()
def test_yan2018(tmp_path, monkeypatch):
    def limit_samples(model_config):  # An override would also reach the models without this key.
        arguments = get_model_arguments(model_config)
        return arguments | {"samples": 300} if "samples" in arguments else arguments

    monkeypatch.setattr("drusen.tasks.base.get_model_arguments", limit_samples)
    root = write_dataset(tmp_path, range(22), size=(80, 90))
    data = "dataset=folder", f"dataset.root={root}", "model.preprocessing.field_px=60"
    limits = "model.pretrained=false", "trainer.max_steps=1", "model.patches.batch_size=2"
    run_command("train", "experiment=yan2018", *data, *limits, f"output_dir={tmp_path / 'out'}")
    methods = {row["method"] for row in read_rows(tmp_path / "out/scores.csv")}
    assert methods == {"drw_paper", "halt", "liu", "sfl_paper", "zheng", "empty mask"}
    assert read_metrics(tmp_path / "out/0")["test/photographs"] == 2


def test_ren2018_fig3(eyes, tmp_path):
    data = "dataset=folder", f"dataset.root={eyes}", SMALL, "model.samples=300"
    sweep = "rank_sweep.patches=[9,15]", "rank_sweep.ranks=[1,11]", "rank_sweep.pixels=6000"
    command = "train", "experiment=ren2018_fig3", *data, *sweep, f"output_dir={tmp_path}"
    run_command(*command)
    aupr = {
        (r["patch"], r["m"], r["n"]): float(r["aupr"]) for r in read_rows(tmp_path / "fig3.csv")
    }
    assert len(aupr) == 3 + 5
    assert aupr["15", "9", "5"] > max(0.8, aupr["15", "1", "5"])
    assert (tmp_path / "fig3.png").exists() and (tmp_path / "report.md").exists()
    modification_time = (tmp_path / "fig3.csv").stat().st_mtime_ns
    run_command(*command)
    assert (tmp_path / "fig3.csv").stat().st_mtime_ns == modification_time
