"""Manifests, masks and edited tables: what the user supplied stays until they change it."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import openpyxl
import pytest

from drusen.study.spreadsheet import is_reformatted
from tests.study.helpers import (
    StandInAnalyzer,
    edit_results,
    get_column,
    make_mask,
    read_csv,
    read_mask_area,
    run_predict,
    run_refused,
    write_csv,
    write_image,
    write_images,
    write_mask,
)
from tests.support import save_image

POINTS = "fovea_x_px,fovea_y_px,disc_x_px,disc_y_px"


def write_manifest(text):
    Path("m.csv").write_text(text, "utf-8")
    return "--manifest", "m.csv"


def test_a_corrected_mask_stands_through_a_manifest_and_a_new_model():
    write_images("photos", 2)
    run_predict("photos")
    write_mask("fixed/1.png", 30)
    run_predict("photos", "--masks", "fixed")
    shutil.rmtree("fixed")
    rows = run_predict(
        "photos", *write_manifest("image,signed_by\n1.png,AB"), "--checkpoint", "new"
    )
    assert get_column(rows, "mask_source") == ["user", "model"]
    assert get_column(rows, "area_px") == ["120", "24"]
    assert get_column(rows, "signed_by") == ["AB", ""]
    assert (read_mask_area("out/masks/1.png"), read_mask_area("out/model_masks/1.png")) == (120, 4)


def test_masks_for_two_images_change_two_rows():
    write_images("photos", 6)
    before = run_predict("photos")
    for number in 2, 5:
        write_mask(f"fixed/{number}.png", 30)
    after = run_predict("photos", "--masks", "fixed")
    assert [image for image in after if after[image] != before[image]] == [
        "photos/2.png",
        "photos/5.png",
    ]


def test_a_refused_mask_leaves_the_earlier_result(capsys):
    before = run_predict(write_image("a.png", 1))
    save_image(Path("fixed/a.png"), make_mask(30)[:100])
    write_mask("fixed/mistyped.png", 30)
    assert run_predict("a.png", "--masks", "fixed", status=1) == before
    assert "mistyped.png" in capsys.readouterr().err


def test_a_mask_belongs_to_one_image():
    for name in "2023/a", "2024/a", "2024/b", "2025/a", "2025/b", "c":
        write_image(f"photos/{name}.png", 1)
    for name in "2023/a", "2024/a", "2024/b", "a":
        write_mask(f"fixed/{name}.png", 25)
    rows = run_predict("photos", "--masks", "fixed", status=1)
    assert get_column(rows, "area_px") == ["100", "100", "100", "", "", ""]
    assert "fits several images" in rows["photos/2025/a.png"]["message"]


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (make_mask(30) * np.uint8(2) + make_mask(40)[::-1], ["--mask-value", "2"]),
        (~make_mask(30), ["--invert-masks"]),
    ],
)
def test_the_mask_options_of_training(pixels, options):
    save_image(Path("fixed/a.png"), pixels)
    rows = run_predict(write_image("a.png", 1), "--masks", "fixed", *options)
    assert get_column(rows, "area_px") == ["120"]


def test_a_manifests_values_stand_when_an_image_is_added_without_it():
    write_images("photos", 1)
    manifest = write_manifest("image,patient,visit,um_per_px\n1.png,007,2026-03,50")
    before = run_predict("photos", *manifest)
    write_images("photos", 2)
    rows = run_predict("photos")
    assert rows["photos/1.png"] == before["photos/1.png"]
    rows = run_predict("photos", *write_manifest("image,patient,visit,um_per_px\n1.png,,2026-04,"))
    assert [rows["photos/1.png"][name] for name in ("patient", "visit", "um_per_px")] == [
        "007",
        "2026-04",
        "50",
    ]
    lesion = read_csv("out/lesions.csv")[0]
    assert [lesion[name] for name in ("patient", "eye", "visit")] == ["007", "OD", "2026-04"]


def test_the_scale_is_the_manifests_else_the_flags_else_the_landmarks():
    write_images("photos", 2)
    rows = run_predict("photos", *write_manifest("image,um_per_px\n1.png,50"))
    assert get_column(rows, "um_per_px") == ["50", "59.5"]
    for arguments in ("--um-per-px", "55,0"), ():
        rows = run_predict("photos", *arguments)
        assert get_column(rows, "um_per_px") == ["50", "55"]
        assert get_column(rows, "scale_source") == ["manifest", "flag"]
    assert get_column(rows, "grid_area_mm2") == ["0.01", "0.0242"]
    save_image(Path("photos/3.png"), np.zeros((50, 60, 3), np.uint8))
    assert "several sizes" in run_refused("photos", "--um-per-px", "55")


@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_corrected_results_table_is_a_manifest(is_in_place):
    write_images("photos", 4)
    before = run_predict("photos")
    edits = {
        "photos/1.png": {"disc_x_px": 10},
        "photos/2.png": {"um_per_px": 50},
        "photos/3.png": {"eye": "OS", "grid_area_mm2": 99},
    }
    table = edit_results(edits, target="out/results.csv" if is_in_place else "corrected.csv")
    edited = Path(table).read_bytes()
    for out in "new", "out":
        moved, scaled, sided, same = run_predict("--manifest", table, out=out).values()
        assert (moved["eye"], moved["scale_source"]) == ("OS", "landmarks")
        assert (scaled["um_per_px"], scaled["scale_source"]) == ("50", "manifest")
        assert (sided["eye"], sided["status"]) == ("OS", "partial")
        assert sided["grid_area_mm2"] == before["photos/3.png"]["grid_area_mm2"]
        assert same == before["photos/4.png"]
    assert [path.read_bytes() for path in Path("out").glob("edited/*.csv")] == [
        edited
    ] * is_in_place


def test_an_outdated_export_changes_only_its_edited_cells():
    write_images(".", 1)
    run_predict("1.png", *write_manifest("image,patient,um_per_px\n1.png,A,50"))
    edit_results({"1.png": {"remark": "seen"}}, target="outdated.csv")
    run_predict("1.png", *write_manifest("image,patient,um_per_px\n1.png,B,55"))
    shutil.copy("outdated.csv", "out/results.csv")
    (row,) = run_predict("1.png").values()
    assert (row["patient"], row["um_per_px"], row["remark"]) == ("B", "55", "seen")


def test_an_unchanged_manifest_does_not_undo_a_correction():
    command = write_image("a.png", 1), *write_manifest("image,patient\na.png,typo")
    run_predict(*command)
    edit_results({"a.png": {"patient": "A"}})
    assert get_column(run_predict(*command), "patient") == ["A"]
    edit_results({"a.png": {"patient": ""}})
    assert get_column(run_predict(*command), "patient") == [""]
    write_manifest("image,patient\na.png,B")
    assert get_column(run_predict(*command), "patient") == ["B"]


def test_an_interrupt_leaves_the_corrections_in_the_table():
    run_predict(*write_images(".", 2))
    table = Path("out/results.csv")
    table.write_text(corrected := "image,um_per_px\n../1.png,50\n../2.png,51\n")
    with mock.patch("drusen.study.editing.measure", side_effect=KeyboardInterrupt):
        run_predict("--manifest", table, status=130)
    assert table.read_text() == corrected
    assert get_column(run_predict("1.png"), "um_per_px") == ["50", "51"]


def test_discarding_is_explicit():
    write_images("photos", 2)
    original = run_predict("photos")
    write_mask("fixed/1.png", 30)
    manifest = write_manifest(f"image,site,um_per_px,{POINTS}\n1.png,X,50,92,96,170,96\n2.png,Y")
    command = "photos", "--masks", "fixed", *manifest
    supplied = run_predict(*command)
    assert "expected one of" in run_refused("photos", "--discard", "masks")
    row = run_predict("photos/1.png", "--discard", "mask", "--discard", "scale")["photos/1.png"]
    assert (row["area_px"], row["mask_source"], row["scale_source"]) == ("4", "model", "landmarks")
    assert (row["fovea_x_px"], row["site"]) == ("92", "X")
    assert read_mask_area("out/masks/1.png") == 4
    assert not Path("out/model_masks/1.png").exists()
    assert run_predict("photos", "--discard", "all") == original
    assert run_predict(*command) == supplied


def test_an_image_whose_only_mask_was_discarded_is_measured_again():
    write_mask("fixed/a.png", 30)
    run_predict(write_image("a.png", 1), "--masks", "fixed")
    assert get_column(run_predict("a.png", "--discard", "mask"), "area_px") == [""]
    assert read_csv("out/lesions.csv") == []
    assert get_column(run_predict("a.png"), "area_px") == ["4"]


@pytest.mark.parametrize(
    "text",
    [
        f"image,patient,Site,{POINTS},um_per_px\nphotos/1.png,007,=Köln,90.5,96,170,96,52.5",
        f"\ufeffMy study;;\r\n\r\nImage;Patient;Site;{POINTS.upper().replace(',', ';')};um per px"
        "\r\nphotos\\1.png;007;=Köln;90,5;96;170;96;52,5\r\n;;;\r\n",
        f"image,patient,Site,{POINTS},um_per_px\n"
        'C:\\x\\photos\\1.png,007,=Köln,"90,5",96,170,96,"52,500"',
        "image,Patient ID,Site,fovea_x,fovea_y,Laterality,µm_per_px\n"
        "1.png,007,=Köln,90.5,96,R,52.5",
    ],
)
def test_manifests_as_spreadsheets_save_them(text):
    write_images("photos", 1)
    (row,) = run_predict("photos", *write_manifest(text)).values()
    found = [row[name] for name in ("patient", "Site", "fovea_x_px", "um_per_px", "eye")]
    assert found == ["007", "'=Köln", "90.5", "52.5", "OD"]
    assert Path("out/results.csv").read_bytes().startswith(b"\xef\xbb\xbf")  # For Excel.


def test_a_workbook_is_a_manifest():
    workbook = openpyxl.Workbook()
    for row in ["Image", "Subject", "um_per_px"], ["1.png", "007", 52.5]:
        workbook.active.append(row)
    workbook.save("m.xlsx")
    (row,) = run_predict(*write_images("photos", 1), "--manifest", "m.xlsx").values()
    assert (row["patient"], row["um_per_px"]) == ("007", "52.5")


def test_accents_as_macos_stores_them():
    write_image("photos/e\u0301 b.png", 1)
    for number, name in enumerate(["é b.png", "photos/é\u00a0b.png"]):
        rows = run_predict("photos", *write_manifest(f"image,patient\n{name},{number}"))
        assert get_column(rows, "patient") == [str(number)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('image,fovea_x_px,fovea_y_px\n1.png,"1,234",5', "thousands"),
        ("image,fovea_x_px\n1.png,5", "together"),
        ("image,fovea_x_px,fovea_y_px\n1.png,0,0", "line 2: the fovea at (0, 0) is a placeholder"),
        ("image,disc_x_px,disc_y_px\n1.png,-1,-1", "line 2: the disc at (-1, -1) is a placeholder"),
        ("image,um_per_px\n1.png,12,5", "more cells"),
        ("image,um_per_px\n1.png,0.012", "micrometres"),
        ("image,um_per_px\n1.png,big", "line 2: um_per_px must be a number"),
        ("image,eye\n1.png,both", "OD or OS"),
        ("image,patient\n1.png,1.23457E+11", "line 2: patient is 1.23457E+11"),
        ("image\n1.png\nphotos/1.png", "line 2 too"),
        ("image\nother.png", "none of the images"),
    ],
)
def test_a_manifests_mistakes_are_named(text, cause):
    write_images("photos", 1)
    assert cause in run_refused("photos", *write_manifest(text))


@pytest.mark.parametrize(
    ("points", "cause"), [("5,5,,", "outside the retina"), ("45,48,85,48", "another size")]
)
def test_impossible_landmarks_are_refused_with_their_row(points, cause, capsys):
    before = run_predict(write_image("old.png", 1))["old.png"]
    write_image("new.png", 2)
    manifest = write_manifest(f"image,site,{POINTS}\nold.png,X,{points}\nnew.png,Y,{points}")
    for _ in range(2):
        old, new = run_predict("old.png", "new.png", *manifest, status=1).values()
        assert old == before | {"site": "X", "row_id": old["row_id"]}
        assert (new["status"], new["site"], new["grid_area_mm2"]) == ("error", "Y", "")
        assert "m.csv, line 3" in new["message"] and cause in new["message"]
        assert "m.csv, line 2" in capsys.readouterr().err
    assert get_column(run_predict("old.png", "new.png"), "fovea_x_px") == ["90", "90"]


@pytest.mark.parametrize("table", ["out/results.csv", "m.csv"])
def test_ids_that_excel_rewrote_do_not_replace_the_stored_ones(table):
    write_images("photos", 5)
    patients = ["123456789012", "123456789013", "007", "7", "2026-03"]
    rewritten = ["1.23457E+11", "1.23457E+11", "7", "7", "Mar-26"]
    images = [f"photos/{number}.png" for number in range(1, 6)]
    write_csv("m.csv", [{"image": a, "patient": b} for a, b in zip(images, patients, strict=True)])
    run_predict("--manifest", "m.csv")
    edits = {a: {"patient": b, "remark": "ok"} for a, b in zip(images, rewritten, strict=True)}
    rows = run_predict("--manifest", edit_results(edits, table, table))
    assert get_column(rows, "patient") == patients
    assert get_column(rows, "remark") == ["ok"] * 5


def test_a_row_added_in_excel_joins_its_rewritten_patient():
    write_images("photos", 2)
    run_predict("photos/1.png", *write_manifest("image,patient\n1.png,007"))
    rows = run_predict("photos", *write_manifest("image,patient\n1.png,7\n2.png,7"))
    assert get_column(rows, "patient") == ["007", "007"]


@pytest.mark.parametrize(
    ("stored", "cell", "expected"),
    [
        ("007", "7", True),
        ("1.50", "1,5", True),
        ("12E3", "1.20E+04", True),
        ("123456789012", "1,23457E+11", True),
        ("12345678901234567", "12345678901234500", True),
        ("2026-03", "Mrz 26", True),
        ("2026-03", "01/03/2026", True),
        ("2026-03", "2026-03-01", True),
        ("2026-03-14", "3/14/2026", True),
        ("2026-03-14 10:30:15", "14.03.2026 10:30", True),
        ("1-2", "02-Jan", True),
        ("true", "TRUE", True),
        ("007", "7.0", True),
        ("2026-03-14", "46095", True),
        ("2026-03-14", "46096", False),
        ("Łódź 7", "?ód? 7", True),
        ("Łódź 7", "?ód? 8", False),
        ("7", "007", False),
        ("007", "8", False),
        ("123456789012", "123456789013", False),
        ("223456789012", "1.23457E+11", False),
        ("2026-03", "Apr-26", False),
        ("2026-03", "2026-03-14", False),
        ("2026-03-01", "2026-01-03", False),
        ("2026-03-14", "15/03/2026", False),
        ("visit 1", "visit 01", False),
    ],
)
def test_reformatting_is_told_from_an_edit(stored, cell, expected):
    assert is_reformatted(stored, cell) == expected


def test_a_table_saved_in_a_code_page_still_finds_its_images():
    write_image("王.png", 1)
    run_predict("王.png", *write_manifest("image,patient\n王.png,王7"))
    table = Path(edit_results({"王.png": {"review_note": "faint"}}))
    table.write_bytes(table.read_text("utf-8-sig").encode("cp1252", "replace"))
    (row,) = run_predict("王.png").values()
    assert (row["patient"], row["review_note"]) == ("王7", "faint")


def test_a_few_columns_of_the_results_are_enough_and_a_users_row_id_is_copied():
    write_image("a.png", 1)
    (row,) = run_predict("a.png", *write_manifest("image,row_id,status\na.png,17,new")).values()
    assert (row["manifest_row_id"], row["manifest_status"]) == ("17", "new")
    write_image("a.png", 2)
    rows = run_predict("a.png", *write_manifest(f"image,row_id,site\na.png,{row['row_id']},X"))
    assert get_column(rows, "site") == ["X", ""]


def test_a_copy_of_the_exported_masks_pairs_each_with_its_own_image():
    for number, patient in enumerate("ABBB", 1):
        run_predict(write_image(f"photos/{patient}/OD.png", number))
    shutil.copytree("out/masks", "fixed", ignore=shutil.ignore_patterns(".*"))
    rows = run_predict("photos", "--masks", "fixed")
    assert get_column(rows, "area_px") == ["4", "8", "12", "16"]
    assert get_column(rows, "mask_source") == ["user", "model", "model", "user"]


@pytest.mark.parametrize("is_applied_first", [False, True])
def test_one_patients_mask_does_not_reach_another_image_of_its_name(is_applied_first, capsys):
    run_predict(write_image("A/OD.png", 20))
    before = run_predict(write_image("B/OD.png", 2))["B/OD.png"]
    write_mask("fixed/OD.png", 0 if is_applied_first else 22)
    if is_applied_first:
        run_predict("A", "--masks", "fixed")
    assert run_predict("B", "--masks", "fixed", status=1)["B/OD.png"] == before
    assert "is the mask of A/OD.png" in capsys.readouterr().err
    write_mask("fixed/OD.png", 3)
    assert run_predict("B", "--masks", "fixed")["B/OD.png"]["area_px"] == "12"


def test_an_invalid_mask_value_is_refused():
    write_mask("fixed/a.png", 30)
    arguments = write_image("a.png", 1), "--masks", "fixed", "--mask-value", "red"
    assert "--mask-value must be" in run_refused(*arguments)


@pytest.mark.parametrize(
    ("cell", "expected"), [(30, ["partial", "dicom"]), (50, ["ok", "manifest"])]
)
def test_a_new_study_takes_a_dicom_scale_as_supplied_only_if_it_was_edited(cell, expected):
    analyze = StandInAnalyzer.analyze

    def analyze_dicom(self, image):
        analysis, prediction = analyze(self, image)
        return replace(analysis, header_um_per_px=30), prediction

    with mock.patch.object(StandInAnalyzer, "analyze", analyze_dicom):
        run_predict(write_image("a.png", 1))
        table = edit_results({"a.png": {"um_per_px": cell}}, target="corrected.csv")
        (row,) = run_predict("--manifest", table, out="new").values()
    assert [row["status"], row["scale_source"]] == expected
