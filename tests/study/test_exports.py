"""The files beside study.sqlite are exports: they can be rebuilt, and never cost a user's work."""

import errno
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.study.helpers import (
    StandInAnalyzer,
    edit_results,
    get_column,
    make_study,
    read_csv,
    read_mask_area,
    run_predict,
    run_refused,
    write_image,
    write_images,
    write_mask,
)
from tests.support import snapshot_directory


def snapshot_exports():
    files = snapshot_directory(Path("out"))
    return {path: files[path] for path in files if path.suffix not in (".sqlite", ".lock")}


def test_every_export_is_rebuilt_from_the_store_alone():
    make_study(".", 2, "--probabilities")
    before = snapshot_exports()
    shutil.move("out", "lost")
    Path("out").mkdir()
    shutil.copy("lost/study.sqlite", "out")
    with mock.patch.object(StandInAnalyzer, "analyze", side_effect=AssertionError("analysed")):
        run_predict("photos/1.png")
    assert snapshot_exports() == before


def test_a_copy_without_hidden_files_loses_nothing(capsys):
    make_study(".", 2)
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns(".*"))
    shutil.rmtree("out")
    write_image("photos/3.png", 3)
    assert len(run_predict(".", out="copy")) == 3
    assert len(read_csv("copy/lesions.csv")) == 3
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("kept_bytes", [0, 10, 20_000, -100])
def test_a_truncated_store_stops_the_run(kept_bytes):
    store = make_study(".", 2) / "study.sqlite"
    store.write_bytes(store.read_bytes()[:kept_bytes])
    before = snapshot_exports()
    assert "study.sqlite is corrupt" in run_refused(write_image("photos/3.png", 3))
    assert snapshot_exports() == before


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE lesions SET lines = substr(lines, 1, 9)", "is corrupt"),
        ("UPDATE images SET result = substr(result, 1, 9)", "is corrupt"),
        ("PRAGMA user_version = 3", "upgrade drusen"),
    ],
)
def test_a_store_that_cannot_be_read_stops_the_run(statement, cause):
    with closing(
        sqlite3.connect(make_study(".", 2) / "study.sqlite", autocommit=True)
    ) as connection:
        connection.execute(statement)
    assert cause in run_refused(write_image("photos/3.png", 3))
    assert len(read_csv("out/lesions.csv")) == 2


def test_a_missing_store_is_not_replaced_by_an_empty_one():
    (make_study(".", 2) / "study.sqlite").unlink()
    assert "study.sqlite is missing" in run_refused("photos")


def test_edited_exports_are_kept_and_then_rewritten():
    make_study(".", 2)
    before = snapshot_exports()
    write_mask("out/masks/1.png", 30)
    Path("out/lesions.csv").write_text("my notes")
    Path("out/results.csv").write_text("not a table")
    run_predict("photos/2.png")
    assert before.items() <= snapshot_exports().items()
    (mask,) = Path("out/edited").glob("*.png")
    assert read_mask_area(mask) == 120
    assert {path.read_text() for path in Path("out/edited").glob("*.csv")} == {
        "my notes",
        "not a table",
    }


def test_an_invalid_edit_is_refused_and_stays_in_the_table():
    make_study(".", 2)
    edit_results({"photos/1.png": {"remark": "seen"}, "photos/2.png": {"eye": "both"}})
    assert "results.csv, line 3: eye must be" in run_refused("photos")
    edit_results({"photos/2.png": {"eye": "OD"}})
    assert get_column(run_predict("photos"), "remark") == ["seen", ""]


def test_a_table_that_is_open_in_excel_is_not_deleted(monkeypatch):
    make_study(".", 1)
    write_images("photos", 3)
    before = Path("out/results.csv").read_bytes()
    replace_file = Path.replace

    def replace_unless_open(source, target):
        if Path(target).name == "results.csv":
            raise PermissionError(errno.EACCES, "Permission denied")
        return replace_file(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_open)
        message = run_refused("photos")
    assert "results.csv" in message and "close" in message.lower()
    assert Path("out/results.csv").read_bytes() == before
    assert len(read_csv("out/lesions.csv")) == 3
    with mock.patch.object(StandInAnalyzer, "analyze", side_effect=AssertionError("analysed")):
        assert len(run_predict("photos")) == 3
    assert not Path("out/edited").exists()


@pytest.mark.parametrize("name", ["results.csv", "lesions.csv", "index.html", "masks/a.png"])
def test_a_directory_with_the_users_own_files_is_refused(name):
    Path("out/masks").mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert "choose another --out" in run_refused(write_image("a.png", 1))
    assert snapshot_directory(Path("out")) == {Path("out", name): b"mine"}


def test_the_users_own_table_under_an_exports_name_is_left_alone(capsys):
    Path("out").mkdir()
    Path("out/training_manifest.csv").write_text("mine")
    run_predict(write_image("a.png", 1))
    assert Path("out/training_manifest.csv").read_text() == "mine"
    assert "rename it" in capsys.readouterr().err


def test_probability_maps_can_be_requested_later():
    make_study(".", 1)
    with mock.patch.object(StandInAnalyzer, "analyze", side_effect=AssertionError("analysed")):
        (row,) = run_predict("photos", "--probabilities").values()
    levels = np.asarray(Image.open(Path("out", row["probability"])))
    np.testing.assert_array_equal(levels, np.asarray(Image.open("out/masks/1.png")) // 255 * 204)


def test_no_outdated_page_is_left_without_its_report():
    make_study(".", 1)
    shutil.rmtree("out/report")
    run_predict("photos", "--no-report")
    assert not Path("out/index.html").exists()


def test_an_edited_table_that_cannot_be_parsed_is_not_overwritten():
    make_study(".", 1)
    table = Path(edit_results({"photos/1.png": {"Reviewer": "AB", "um_per_px": 50}}))
    edited = table.read_bytes()
    assert "both mean reviewer" in run_refused("photos")
    assert table.read_bytes() == edited
