"""A results directory that 0.1.0 wrote opens whole.

stored/format_1.zip has generated images, a manifest, one user mask and `out/`. The user added the
column `signed_by` to its results.csv, and deleted `archived.jpg` after it was measured.
"""

import json
import shutil
import zipfile
from operator import itemgetter
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from drusen.io.files import hash_file
from drusen.study.editing import save_edit
from drusen.study.export import export_study
from drusen.study.migration import open_study
from tests.study.helpers import edit_results, read_csv, run_predict, write_image, write_mask
from tests.support import run_command, snapshot_directory

ARCHIVE = Path(__file__).with_name("stored") / "format_1.zip"


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path)


def find_record(image):
    paths = Path("out/.records").glob("*.json")
    return next(path for path in paths if json.loads(path.read_text())["row"]["image"] == image)


def find_picture(image):
    return Path("out", json.loads(find_record(image).read_text())["files"]["picture"])


def remove_records():
    shutil.rmtree("out/.records")  # As `cp -r out/*` does.


def truncate_record():
    path = find_record("photos/corrected.jpg")
    path.write_bytes(path.read_bytes()[:500])


def run_without_model(*arguments):
    Path("no_masks").mkdir()
    run_command("predict", *arguments, "--masks", "no_masks", "--out", "out")
    return {row["image"]: row for row in read_csv()}


def migrate_directory():
    with open_study(Path("out")) as study:
        export_study(study)
    return {row["image"]: row for row in read_csv()}


@pytest.mark.parametrize("damage", [None, remove_records, truncate_record])
def test_every_row_lesion_and_mask_is_kept(damage):
    old_rows = read_csv()
    old_lesions = read_csv("out/lesions.csv")
    old_files = {name: snapshot_directory(Path("out", name)) for name in ("masks", "probabilities")}
    if damage:
        damage()
    rows = run_predict(write_image("added.png", 1))
    assert list(rows) == [*(row["image"] for row in old_rows), "added.png"]
    for old in old_rows:
        if old["image"] != "photos/followup.jpg":  # Its scale is now carried from its baseline.
            new = rows[old["image"]]
            assert {name: new[name] for name in old} == old
    assert rows["photos/corrected.jpg"]["mask_source"] == "user"
    assert rows["photos/baseline.jpg"]["mask_source"] == "model"
    lesions = read_csv("out/lesions.csv")[:-1]
    get_position = itemgetter("image", "x_px", "y_px")
    assert sorted(map(get_position, lesions)) == sorted(map(get_position, old_lesions))
    for name, files in old_files.items():
        assert files.items() <= snapshot_directory(Path("out", name)).items()
    assert read_csv("out/backup-format-1/results.csv") == old_rows
    assert not Path("out/.records").exists()


def test_the_backup_has_the_records():
    records = {path.name: path.read_bytes() for path in Path("out/.records").iterdir()}
    migrate_directory()
    backup = Path("out/backup-format-1/.records")
    assert {path.name: path.read_bytes() for path in backup.iterdir()} == records


def test_the_store_holds_the_masks_and_can_remeasure_them():
    old = {row["image"]: row for row in read_csv()}["photos/corrected.jpg"]
    expected_mask = np.asarray(Image.open("out/masks/corrected.png")) > 0
    with open_study(Path("out")) as study:
        record = study.list_records()[-1]
        np.testing.assert_array_equal(study.read_mask(record), expected_mask)
        record = save_edit(study, record.id, record.revision, "AB", "drag", fovea=(201, 199))
    assert record.result["grid_area_mm2"] == pytest.approx(float(old["grid_area_mm2"]), rel=1e-5)


@pytest.mark.parametrize("damage", [None, remove_records])
def test_a_rerun_keeps_the_users_mask_and_values(damage):
    old = {row["image"]: row for row in read_csv()}
    if damage:
        damage()
    run_command("predict", "photos/corrected.jpg", "photos/dark.jpg", "--out", "out")
    rows = {row["image"]: row for row in read_csv()}
    assert list(rows) == list(old)
    row = rows["photos/corrected.jpg"]
    assert (row["mask_source"], row["signed_by"], row["patient"]) == ("user", "grader 1", "012")
    for name in "area_px", "fovea_x_px", "um_per_px", "grid_area_mm2":
        assert row[name] == old["photos/corrected.jpg"][name]


@pytest.mark.parametrize("name", ["baseline", "corrected"])
def test_an_image_replaced_before_the_migration_inherits_nothing(name):
    image = f"photos/{name}.jpg"
    other = "corrected" if name == "baseline" else "baseline"
    Image.open(f"photos/{other}.jpg").save(image, quality=80)
    run_command("predict", image, "--out", "out")
    old, new = (row for row in read_csv() if row["image"].startswith(image))
    assert old["patient"] and old["mask"] == f"masks/{name}.png"
    assert (new["image"], new["patient"], new["mask_source"]) == (image, "", "model")


def test_images_moved_before_the_migration_are_recognised():
    Path("photos").rename("moved")
    migrate_directory()
    rows = run_without_model("moved/baseline.jpg", "moved/corrected.jpg")
    assert not {"photos/baseline.jpg", "photos/corrected.jpg"} & rows.keys()
    assert rows["moved/baseline.jpg"]["patient"] == "007"
    assert rows["moved/corrected.jpg"]["signed_by"] == "grader 1"


def test_the_old_tables_corrections_apply_and_its_other_cells_do_not():
    shutil.copy("out/results.csv", "old.csv")
    edit_results(
        {"photos/archived.jpg": {"um_per_px": 30, "patient": "1.23457E+11", "reviewer": "AB"}}
    )
    row = migrate_directory()["photos/archived.jpg"]
    assert (row["um_per_px"], row["patient"], row["manifest_reviewer"]) == (
        "30",
        "123456789012",
        "AB",
    )
    rows = run_without_model("photos/dark.jpg", "--manifest", "old.csv")
    assert rows["photos/archived.jpg"] == row


def test_a_mask_edited_in_place_is_kept():
    edited = write_mask("out/masks/baseline.png", 30).read_bytes()
    run_command("predict", "photos/baseline.jpg", "--out", "out")
    assert [path.read_bytes() for path in Path("out/edited").glob("*.png")] == [edited]


def test_the_old_command_does_not_undo_a_review_of_the_migrated_study():
    with open_study(Path("out")) as study:
        record = study.list_records()[-1]
        mask = study.read_mask(record)
        mask[:200] = False
        save_edit(study, record.id, record.revision, "AB", "lasso", mask=mask, fovea=(203, 199))
    arguments = "photos/corrected.jpg", "--manifest", "manifest.csv", "--masks", "fixed"
    run_command("predict", *arguments, "--out", "out")
    row = read_csv()[-1]
    assert (row["mask_source"], row["fovea_x_px"]) == ("reviewer", "203")
    assert int(row["area_px"]) == mask.sum()


@pytest.mark.parametrize("position", [(2, 14), (120, 90)], ids=["corner", "retina"])
def test_a_picture_that_shows_a_name_leaves_the_report(position):
    Path("photos").rename("moved")
    clean, named = map(find_picture, ["photos/baseline.jpg", "photos/corrected.jpg"])
    pixels = cv2.imread(str(named))
    cv2.putText(pixels, "DOE, J 0071", position, cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255,) * 3, 1)
    cv2.imwrite(str(named), pixels)
    migrate_directory()
    assert clean.exists() and clean.stem in Path("out/index.html").read_text()
    assert not named.exists() and named.stem not in Path("out/index.html").read_text()
    assert Path("out/backup-format-1/report", named.name).exists()
    assert run_without_model("moved/corrected.jpg")["moved/corrected.jpg"]["patient"] == "012"
    assert len(list(Path("out/report").glob("[0-9].jpg"))) == 1


def test_pictures_without_a_record_leave_the_report():
    remove_records()
    migrate_directory()
    assert not list(Path("out/report").glob("*.jpg"))


def test_a_deleted_report_is_written_again():
    migrate_directory()
    shutil.rmtree("out/report")
    run_predict(write_image("added.png", 1))
    assert Path("out/index.html").exists()


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_outdated_table_of_a_killed_run_is_not_an_edit(is_edited):
    outdated = {"fovea_x_px": 210, "um_per_px": 31, "patient": "X", "scale_source": "landmarks"}
    edit_results({"photos/corrected.jpg": outdated})
    Path("out/.records/results.csv.sha256").write_text(hash_file(Path("out/results.csv")))
    Path("out/lesions.csv").unlink()
    if is_edited:
        edit_results({"photos/archived.jpg": {"um_per_px": 30}})
    rows = migrate_directory()
    found = [rows["photos/corrected.jpg"][name] for name in (*outdated, "signed_by")]
    assert found == ["201", "29.5", "012", "manifest", "grader 1"]
    assert (rows["photos/archived.jpg"]["um_per_px"] == "30") == is_edited


def test_a_placeholder_that_the_release_accepted_does_not_stop_the_migration():
    path = find_record("photos/corrected.jpg")
    saved = json.loads(path.read_text())
    saved["known"]["fovea"] = [0, 0]
    saved["row"] |= {"fovea_x_px": 0, "fovea_y_px": 0}
    path.write_text(json.dumps(saved))
    edit_results({"photos/corrected.jpg": {"fovea_x_px": 0, "fovea_y_px": 0}})
    assert migrate_directory()["photos/corrected.jpg"]["signed_by"] == "grader 1"
