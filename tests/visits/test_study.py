"""`drusen-predict` on a manifest with visits, with drawn masks and the real locator."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import drusen
from drusen.study.editing import save_edit, save_review
from drusen.study.export import export_study
from drusen.study.migration import open_study
from tests.study.helpers import read_csv, write_csv
from tests.support import ROOT, run_command, save_image
from tests.visits.helpers import BASELINE_CAMERA, LATER_CAMERA, compute_disc_area

MEDIUM = [(-1200, -900, 50), (300, 1400, 45)]
LARGE = [(900, -800, 400)]


def add_image(name, visit, camera, discs, is_right_eye=False, pigment=""):
    rgb, mask = camera.capture_image(discs)
    columns = slice(None, None, -1 if is_right_eye else 1)
    save_image(Path(f"photos/{name}.png"), rgb[:, columns])
    save_image(Path(f"drawn/{name}.png"), mask[:, columns])
    return {"image": f"photos/{name}.png", "patient": "007", "visit": visit, "pigment": pigment}


def run_batch(rows):
    manifest = write_csv("manifest.csv", rows)
    run_command("predict", "--manifest", manifest, "--masks", "drawn", "--out", "out")


@pytest.fixture(scope="module")
def study_template(tmp_path_factory):
    """Returns the directory, and results.csv as it was before the second visit was added."""
    directory = tmp_path_factory.mktemp("visits")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_batch(
            [
                add_image("os1", "15/03/2025", BASELINE_CAMERA, MEDIUM, pigment="N"),
                add_image("od1", "15/03/2025", BASELINE_CAMERA, MEDIUM, True, pigment="Y"),
            ]
        )
        first_rows = read_csv()
        run_batch([add_image("os2", "02/04/2026", LATER_CAMERA, MEDIUM + LARGE)])
    return directory, first_rows


@pytest.fixture
def first_rows(study_template, tmp_path, monkeypatch):
    """Works in a copy of the results directory."""
    directory, rows = study_template
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return rows


def get_cells(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def test_later_visit_takes_the_baseline_grid_and_changes_no_earlier_row(first_rows):
    *earlier, later = read_csv()
    assert earlier == first_rows
    assert later["scale_source"] == "baseline"
    foveas = [
        camera.map_to_scene(np.array([row["fovea_x_px"], row["fovea_y_px"]], float))
        for camera, row in ((BASELINE_CAMERA, earlier[0]), (LATER_CAMERA, later))
    ]
    assert foveas[1] == pytest.approx(foveas[0], abs=1.5)

    (change,) = read_csv("out/changes.csv")
    assert get_cells([change], "patient", "eye", "baseline_image", "days_from_baseline") == [
        ("007", "OS", "photos/os1.png", "383")
    ]
    area_factor = (float(earlier[0]["um_per_px"]) / (10 * 1340 / 0.94 / 640)) ** 2
    expected = compute_disc_area(LARGE) * area_factor
    assert float(change["new_area_mm2"]) == pytest.approx(expected, rel=0.05)
    assert float(change["area_mm2"]) == pytest.approx(float(later["grid_area_mm2"]), rel=0.01)


def test_compare_gives_the_numbers_of_changes_csv(first_rows):
    masks = {"baseline_mask": "drawn/os1.png", "later_mask": "drawn/os2.png"}
    row = drusen.compare("photos/os1.png", "photos/os2.png", **masks).row
    (change,) = read_csv("out/changes.csv")
    numbers = {name: value for name, value in row.items() if not isinstance(value, str)}
    assert len(numbers) == 10
    assert numbers == pytest.approx({name: float(change[name]) for name in numbers})


def test_cohort_tables_agree_with_results_csv(first_rows):
    columns = "od_stage", "os_stage", "areds_simplified_min", "areds_simplified"
    assert get_cells(read_csv("out/patients.csv"), *columns) == [
        ("early", "early", "1", "2"),
        ("", "intermediate", "", ""),
    ]
    results = {row["image"]: row for row in read_csv()}
    subfields = read_csv("out/subfields.csv")
    assert len(subfields) == 27
    for row in subfields:
        result = results[row["image"]]
        assert (row["eye"], row["visit"]) == (result["eye"], result["visit"])
        for measure in "area_mm2", "count", "seen_fraction":
            assert row[measure] == result[f"{row['subfield']}_{measure}"]
    methods = Path("out/methods.md").read_text(encoding="utf-8")
    for line in "images | 3", "patients | 1", "eyes | 2", "registered | 1", "registration | 1":
        assert f"{line} |" in methods
    assert f"drusen {drusen.__version__}" in methods


def test_data_package_describes_every_column_of_every_table(first_rows):
    resources = json.loads(Path("out/datapackage.json").read_text())["resources"]
    assert {one["path"] for one in resources} == {path.name for path in Path("out").glob("*.csv")}
    parsers = {"integer": int, "number": float}
    for resource in resources:
        path, fields = Path("out", resource["path"]), resource["schema"]["fields"]
        header = path.read_text(encoding="utf-8-sig").splitlines()[0]
        assert [field["name"] for field in fields] == header.split(",")
        for field in fields:
            assert "the user added" not in field["description"], field["name"]
            assert field["name"].endswith("_mm2") == (field.get("unit") == "mm2")
            for cell in filter(None, (row[field["name"]] for row in read_csv(path))):
                parsers.get(field["type"], str)(cell)


def test_reviewed_corrections_reach_every_table(first_rows):
    with open_study(Path("out")) as study:
        _, right_eye, later = study.list_records()
        mask = LATER_CAMERA.capture_image(MEDIUM)[1]
        save_edit(study, later.id, later.revision, "grader", "erase", mask=mask)
        save_review(study, right_eye.id, right_eye.revision, "grader", pigment=False)
        export_study(study)
        assert float(read_csv("out/changes.csv")[0]["new_area_mm2"]) < 0.005
        patients = read_csv("out/patients.csv")
        assert get_cells(patients, "os_stage", "areds_simplified") == [
            ("early", "1"),
            ("early", ""),
        ]
        assert max(float(row["area_mm2"]) for row in read_csv("out/subfields.csv")) < 0.02
        assert "| corrected by a reviewer | 1 |" in Path("out/methods.md").read_text("utf-8")

        later = study.get_record(later.id)
        save_review(study, later.id, later.revision, "grader", status="rejected")
        export_study(study)
    assert get_cells(read_csv("out/changes.csv"), "status", "area_mm2") == [("unregistered", "")]
    assert read_csv("out/patients.csv")[1]["worse_stage"] == ""
    assert "| rejected in review | 1 |" in Path("out/methods.md").read_text("utf-8")


def test_results_csv_as_a_manifest_leaves_the_grid_carried(first_rows):
    rows = read_csv()
    rows[0]["um_per_px"] = "20"
    write_csv("edited.csv", rows)
    run_command("predict", "--manifest", "edited.csv", "--masks", "drawn", "--out", "out")
    later = read_csv()[2]
    assert later["scale_source"] == "baseline"
    assert float(later["um_per_px"]) == pytest.approx(20 * (1150 / 560) / (1340 / 640), rel=0.01)


def test_citation_file_has_the_current_version():
    assert f"\nversion: {drusen.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
