"""`drusen-predict` with the bundled weights. tests/study covers the store with a stand-in."""

import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import drusen
from drusen.study.analyzer import ImageAnalyzer
from tests.study.helpers import read_csv
from tests.support import load_retina, run_command, save_dicom, save_image, snapshot_directory

POSITIVE, TARGET = load_retina(drusen=True)
NEGATIVE = load_retina()[0]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_predict(*arguments, out="out"):
    run_command("predict", *arguments, "--out", out)
    return read_csv(Path(out, "results.csv"))


def test_the_bundled_model_needs_nothing_else():
    images = {"a": POSITIVE, "b": POSITIVE[:, ::-1], "c": NEGATIVE}
    for name, rgb in images.items():
        save_image(Path(f"photos/{name}.png"), rgb)
    rows = positive, mirrored, negative = run_predict("photos")
    assert [row["eye"] for row in rows] == ["OS", "OD", "OS"]
    assert {(row["status"], row["mask_source"]) for row in rows} == {("ok", "model")}
    assert float(positive["drusen_score"]) > 0.5 > float(negative["drusen_score"])
    assert (positive["drusen_stage_min"], negative["drusen_stage_min"]) == ("intermediate", "none")
    mask = np.asarray(Image.open(Path("out", positive["mask"]))) > 0
    assert 2 * (mask & TARGET).sum() / (mask.sum() + TARGET.sum()) > 0.6
    fovea_sum = float(positive["fovea_x_px"]) + float(mirrored["fovea_x_px"])
    assert fovea_sum == pytest.approx(699, abs=2)
    for column in "inner_nasal_area_mm2", "inner_temporal_area_mm2":
        assert float(positive[column]) == pytest.approx(float(mirrored[column]), rel=0.2, abs=0.01)
    lesions = [row for row in read_csv("out/lesions.csv") if row["image"] == positive["image"]]
    assert sum(row["subfield"] != "outside" for row in lesions) == int(positive["grid_count"])

    measurement = drusen.measure(POSITIVE)
    area = float(positive["grid_area_mm2"])
    assert measurement.row["grid_area_mm2"] == pytest.approx(area, rel=1e-5)
    assert len(measurement.lesions) == len(lesions)
    np.testing.assert_array_equal(measurement.mask, mask)


def test_without_a_disc_nothing_is_guessed():
    y, x = np.indices(NEGATIVE.shape[:2])
    macula = NEGATIVE * (np.hypot(x - 390, y - 350) < 190)[..., None]
    (row,) = run_predict(save_image(Path("macula.png"), macula))
    assert row["status"] == "partial" and "disc was not found" in row["message"]
    assert row["eye"] == row["um_per_px"] == row["grid_area_mm2"] == row["drusen_stage_min"] == ""
    assert math.dist((float(row["fovea_x_px"]), float(row["fovea_y_px"])), (350, 350)) < 30


def test_only_a_new_image_or_model_is_analysed(monkeypatch, trained):
    calls = []
    analyze = ImageAnalyzer.analyze
    monkeypatch.setattr(ImageAnalyzer, "analyze", lambda *args: calls.append(1) or analyze(*args))

    def count_analyses(*arguments):
        calls.clear()
        run_predict("photos", *arguments)
        return len(calls)

    save_image(Path("photos/a.png"), NEGATIVE)
    assert [count_analyses("--no-report"), count_analyses()] == [1, 0]
    assert len(list(Path("out/report").glob("*.jpg"))) == 1
    assert count_analyses("--um-per-px", "17") == 0
    save_image(Path("photos/b.png"), POSITIVE)
    assert count_analyses() == 1
    assert count_analyses("--checkpoint", trained() / "checkpoints/best.ckpt") == 2


def test_the_exported_mask_of_a_rotated_image_is_read_back_upright():
    exif = Image.Exif()
    exif[274] = 3
    save_image(Path("a.png"), POSITIVE[::-1, ::-1], exif=exif)
    (first,) = run_predict("a.png", "--no-report")
    (again,) = run_predict("a.png", "--masks", "out/masks", "--no-report", out="again")
    assert (first["eye"], again["mask_source"]) == ("OS", "user")
    assert again["inner_nasal_area_mm2"] == first["inner_nasal_area_mm2"]


def test_a_scanned_form_gets_no_picture_but_a_dark_fundus_does():
    form = np.full((300, 400, 3), 255, np.uint8)
    form[40:260, 50:350] = 90, 120, 200
    for name, rgb in {"form": form, "dark": POSITIVE // 8}.items():
        (row,) = run_predict(save_image(Path(f"{name}.png"), rgb), out=name)
        assert row["status"] == "ungradable"
        assert len(list(Path(name).glob("report/*.jpg"))) == (name == "dark")


def test_no_patient_detail_reaches_an_output(capfd):
    exif = Image.Exif()
    exif[270] = "Secret Name"
    save_image(Path("photos/a.jpg"), POSITIVE, exif=exif)
    dicom = save_dicom(Path("photos/b.dcm"), POSITIVE).read_bytes()
    Path("photos/c.dcm").write_bytes(dicom[:3000])
    with pytest.raises(SystemExit, match=r"^1$"):
        run_predict("photos", "--probabilities")
    assert [row["status"] for row in read_csv()] == ["ok", "ok", "error"]
    outputs = [*snapshot_directory(Path("out")).values(), "".join(capfd.readouterr()).encode()]
    assert not any(b"secret" in content.lower() for content in outputs)
