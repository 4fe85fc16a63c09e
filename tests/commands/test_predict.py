"""`drusen-predict` with a user's checkpoint."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import drusen
from tests.study.helpers import read_csv
from tests.support import (
    load_retina,
    make_fundus_image,
    run_command,
    run_expecting_error,
    save_image,
    snapshot_directory,
)


@pytest.fixture
def checkpoint(trained):
    return trained() / "checkpoints/best.ckpt"


def test_a_batch_with_colliding_names_and_bad_files(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    valid_names = ["=1+1.png", "a.jpg", "a.png", "x/b.png", "y/b.png"]
    for seed, name in enumerate(valid_names):
        save_image(Path(name), make_fundus_image(seed, (150 + seed, 170))[0])
    save_image(Path("blank.png"), np.zeros((99, 99, 3), np.uint8))
    Path("text.jpg").write_text("no image")
    for _ in range(2):  # The second run must not take the first one's masks for inputs.
        with pytest.raises(SystemExit, match=r"^1$"):
            run_command("predict", ".", "--out=out", "--checkpoint", checkpoint, "--probabilities")
    rows = {row["image"]: row for row in read_csv()}
    assert len(rows) == 7
    assert (rows["blank.png"]["status"], rows["blank.png"]["area_px"]) == ("ungradable", "")
    assert rows["text.jpg"]["status"] == "error"
    assert "not an image" in rows["text.jpg"]["message"]
    segmenter = drusen.load(checkpoint)
    for name in valid_names:
        row = rows["'" * name.startswith("=") + name]
        expected = segmenter.predict(name)
        mask, levels = (
            np.asarray(Image.open(f"out/{row[key]}")) for key in ("mask", "probability")
        )
        np.testing.assert_array_equal(mask, 255 * expected.mask)
        np.testing.assert_allclose(levels / 255, expected.probability, atol=0.002)
        assert int(row["area_px"]) == expected.mask.sum() > 0


def test_the_users_own_masks_are_never_overwritten(checkpoint, eyes):
    before = snapshot_directory(eyes)
    arguments = eyes / "images", "--out", eyes, "--checkpoint", checkpoint
    assert "did not write" in run_expecting_error("predict", *arguments)
    assert snapshot_directory(eyes) == before


def test_invalid_arguments_are_refused_before_anything_is_written(eyes, tmp_path):
    causes = {
        "no file or directory": ["absent"],
        "found no images": [tmp_path],
        "name images": [],
        "device": [eyes, "--device", "abacus"],
        "need --masks": [eyes, "--invert-masks"],
        "not a results directory": [eyes, "--remove"],
        "omit --um-per-px": [eyes, "--discard", "scale", "--um-per-px", "5"],
    }
    for cause, arguments in causes.items():
        assert cause in run_expecting_error("predict", *arguments, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_nothing_heavy_is_imported_before_it_is_needed(checkpoint, eyes, tmp_path):
    script = """
import sys, drusen, drusen.predict
assert "torch" not in sys.modules
drusen.predict.main(sys.argv[1:])
assert not {"pytorch_lightning", "hydra", "albumentations", "sklearn"} & set(sys.modules)
"""
    arguments = eyes / "images/eye[01].png", "--out", tmp_path, "--checkpoint", checkpoint
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert len(read_csv(tmp_path / "results.csv")) == 2


def test_only_a_drusen_model_stages(tmp_path, monkeypatch):
    model = drusen.load()
    model.metadata.target = "exudates"
    monkeypatch.setattr(type(model), "load", lambda *arguments: model)
    path = save_image(tmp_path / "a.png", load_retina(drusen=True)[0])
    run_command("predict", path, "--out", tmp_path / "out")
    (row,) = read_csv(tmp_path / "out/results.csv")
    assert (row["status"], row["target"]) == ("ok", "exudates")
    assert int(row["area_px"]) > 0
    assert row["drusen_stage_min"] == row["grid_area_mm2"] == row["drusen_score"] == ""
