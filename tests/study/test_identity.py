"""Which row an image file has, as files are added, moved, copied, replaced and removed."""

import os
import shutil
import sys
from pathlib import Path, PureWindowsPath
from unittest import mock

import pytest

from drusen.study.inputs import choose_output_names
from tests.study.helpers import (
    StandInAnalyzer,
    edit_results,
    get_column,
    read_csv,
    read_mask_area,
    run_predict,
    run_refused,
    write_csv,
    write_image,
    write_images,
    write_mask,
)


def forbid_analysis():
    return mock.patch.object(StandInAnalyzer, "analyze", side_effect=AssertionError("analysed"))


def test_new_content_at_an_old_path_is_a_new_image():
    write_image("card/IMG0001.png", 1)
    write_csv("day1.csv", [{"image": "card/IMG0001.png", "patient": "A", "um_per_px": 50}])
    run_predict("card", "--manifest", "day1.csv")
    edit_results({"card/IMG0001.png": {"remark": "cataract"}})
    write_image("card/IMG0001.png", 2)
    rows = run_predict("card")
    assert list(rows) == ["card/IMG0001.png (replaced 1)", "card/IMG0001.png"]
    assert get_column(rows, "area_px") == ["4", "8"]
    assert get_column(rows, "patient") == ["A", ""]
    assert get_column(rows, "remark") == ["cataract", ""]
    assert get_column(rows, "scale_source") == ["manifest", "landmarks"]
    assert [read_mask_area(Path("out", mask)) for mask in get_column(rows, "mask")] == [4, 8]
    assert [lesion["image"] for lesion in read_csv("out/lesions.csv")] == list(rows)


def test_an_earlier_export_corrects_the_image_that_it_listed():
    write_image("a.png", 1)
    run_predict("a.png")
    edit_results({"a.png": {"patient": "first"}}, target="corrected.csv")
    write_image("a.png", 2)
    assert get_column(run_predict("a.png", "--manifest", "corrected.csv"), "patient") == [
        "first",
        "",
    ]
    rows = run_predict("a.png", "--manifest", "corrected.csv", out="other", status=1)
    assert get_column(rows, "patient") == [""]


def test_files_written_for_the_earlier_image_do_not_reach_the_new_one(capsys):
    write_image("card/a.png", 1)
    write_mask("fixed/a.png", 30)
    manifest = [{"image": "a.png", "patient": "A"}]
    command = "card", "--manifest", write_csv("m.csv", manifest), "--masks", "fixed"
    run_predict(*command)
    write_image("card/a.png", 2)
    for _ in range(2):
        rows = run_predict(*command, status=1)
        assert get_column(rows, "patient") == ["A", ""]
        assert get_column(rows, "area_px") == ["120", ""]
        assert capsys.readouterr().err.count("save it again") == 2
    write_csv("m.csv", manifest)
    write_mask("fixed/a.png", 30)
    rows = run_predict(*command)
    assert get_column(rows, "patient") == ["A", "A"]
    assert get_column(rows, "area_px") == ["120", "120"]


def test_a_renamed_directory_keeps_its_rows():
    write_images("photos", 2)
    shutil.copy("photos/1.png", "photos/copy.png")
    write_csv(
        "m.csv", [{"image": f"photos/{name}.png", "patient": name} for name in ("1", "2", "copy")]
    )
    before = run_predict("photos", "--manifest", "m.csv")
    Path("photos").rename("renamed")
    with forbid_analysis():
        rows = run_predict("renamed/copy.png", "renamed", "--manifest", "m.csv")
    assert list(rows) == ["renamed/1.png", "renamed/2.png", "renamed/copy.png"]
    for column in "patient", "mask", "area_px":
        assert get_column(rows, column) == get_column(before, column)
    assert [lesion["image"] for lesion in read_csv("out/lesions.csv")] == list(rows)


def test_swapped_names_take_their_values_along():
    first, second = write_images("photos", 2)
    write_csv("m.csv", [{"image": f"{n}.png", "patient": f"p{n}"} for n in (1, 2)])
    run_predict("photos", "--manifest", "m.csv")
    content = first.read_bytes()
    second.replace(first)
    second.write_bytes(content)
    rows = run_predict("photos", "--manifest", "m.csv")
    assert {row["area_px"]: row["patient"] for row in rows.values()} == {"4": "p1", "8": "p2"}
    assert rows["photos/1.png"]["area_px"] == "8"


def test_a_replaced_image_is_found_again_in_its_archive():
    write_image("card/a.png", 1)
    run_predict("card")
    shutil.copytree("card", "archive")
    write_image("card/a.png", 2)
    run_predict("card")
    assert list(run_predict("archive")) == ["archive/a.png", "card/a.png"]


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_study_follows_its_images_to_another_directory(relocate, monkeypatch):
    write_images("old/photos", 2)
    monkeypatch.chdir("old")
    before = run_predict("photos")
    monkeypatch.chdir("..")
    relocate("old", "new")
    monkeypatch.chdir("new")
    shutil.rmtree("out/report")
    with forbid_analysis():
        assert run_predict("photos") == before
    assert len(list(Path("out/report").glob("*.jpg"))) == 2
    assert not Path("out/edited").exists()


def test_a_link_to_a_directory_names_the_same_images():
    write_images("photos", 1)
    Path("link").symlink_to("photos")
    run_predict("photos")
    assert list(run_predict("link")) == ["link/1.png"]


def test_one_relative_path_from_two_directories_is_two_images(monkeypatch, tmp_path):
    for number, site in enumerate("ab", 1):
        monkeypatch.chdir(write_image(tmp_path / site / "eye.png", number).parent)
        rows = run_predict(".", out="../out")
    assert get_column(rows, "area_px") == ["4", "8"]


def test_a_changed_file_is_noticed_by_its_signature(monkeypatch):
    monkeypatch.setattr("drusen.study.identity._TIMESTAMP_RESOLUTION_NS", 0)
    write_image("a.bmp", 1)
    run_predict("a.bmp")
    with mock.patch("drusen.study.identity.hash_file", side_effect=AssertionError("hashed")):
        run_predict("a.bmp")
    shutil.copystat("a.bmp", write_image("b.bmp", 2))
    shutil.copy2("b.bmp", "a.bmp")  # The same size, modification time and inode.
    assert get_column(run_predict("a.bmp"), "area_px") == ["4", "8"]


def test_a_result_outlasts_its_file_and_an_error_does_not(capsys):
    first, second = write_images(".", 2)
    before = run_predict(first, second, "mistyped.png", status=1)
    second.unlink()
    assert run_predict(first, second, status=1) == {
        name: before[name] for name in ("1.png", "2.png")
    }
    assert "its earlier result stands" in capsys.readouterr().err


def test_a_repaired_file_takes_the_place_of_its_error():
    write_image("photos/a.png", 1).write_bytes(b"truncated")
    command = "photos", "--manifest", write_csv("m.csv", [{"image": "a.png", "patient": "A"}])
    run_predict(*command, status=1)
    write_image("photos/a.png", 1)
    (row,) = run_predict(*command).values()
    assert (row["status"], row["patient"]) == ("ok", "A")


def test_one_command_for_each_patient_gives_short_stable_names():
    for number in 1, 2, 3:
        run_predict(write_image(f"patient{number}/OD.png", number).parent)
    expected = ["masks/OD.png", "masks/patient2/OD.png", "masks/patient3/OD.png"]
    assert get_column(run_predict("."), "mask") == expected


def test_names_stay_short_and_distinct_however_many_collide():
    names = []
    for number in range(300):
        path = Path(f"/study/{number}/Visit/OD.png")
        names += choose_output_names([path], [str(path)], names)
    assert len({name.casefold() for name in names}) == 300
    assert max(map(len, names)) <= len("OD-123456")


def test_inputs_on_two_drives(monkeypatch):
    monkeypatch.setattr("drusen.study.inputs.Path", PureWindowsPath)
    locations = ["C:/photos/2024/a.jpg", "C:/photos/2025/a.jpg", "D:/card/a.jpg"]
    names = choose_output_names(list(map(PureWindowsPath, locations)), locations, [])
    assert names == ["2024/a", "2025/a", "a"]


def test_other_files_are_counted(capsys):
    write_images("photos", 1)
    for name in "notes.txt", "consent.pdf", "Thumbs.db":
        Path("photos", name).write_text("text")
    assert len(run_predict("photos")) == 1
    assert "Skipped 2 files" in capsys.readouterr().err


def test_a_removed_image_leaves_nothing_behind():
    write_image("photos/kept.png", 1)
    write_image("photos/withdrawn/a.png", 2)
    write_csv("m.csv", [{"image": "a.png", "patient": "withdrawn-patient"}])
    run_predict("photos", "--manifest", "m.csv", "--probabilities")
    shutil.rmtree("photos/withdrawn")
    assert "name the images" in run_refused("", "--remove")
    assert "nothing was changed" in run_refused("photos/withdrawn", "other.png", "--remove")
    assert list(run_predict("photos/withdrawn", "--remove")) == ["photos/kept.png"]
    for path in Path("out").rglob("*"):
        assert "withdrawn" not in str(path)
        assert path.is_dir() or b"withdrawn" not in path.read_bytes(), path
    assert len(list(Path("out/report").glob("*.jpg"))) == 1
    assert run_predict("photos/*.png", "--remove") == {}


def test_a_replaced_image_is_removed_by_its_cell():
    for number in 1, 2:
        run_predict(write_image("a.png", number))
    assert get_column(run_predict("a.png (replaced 1)", "--remove"), "area_px") == ["8"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf_8():
    write_image(os.fsdecode(b"photos/K\xf6ln.png"), 1)
    (image,) = run_predict("photos")
    edit_results({image: {"remark": "seen"}})
    assert get_column(run_predict("photos"), "remark") == ["seen"]


def test_a_pattern_removes_only_the_images_that_it_would_measure():
    run_predict(write_image("photos/a.png", 1), write_image("photos/kept/b.png", 2))
    assert list(run_predict("photos/*.png", "--remove")) == ["photos/kept/b.png"]
    assert run_predict("photos/**/*.png", "--remove") == {}


def test_an_error_in_one_analysis_does_not_stop_the_batch():
    with mock.patch.object(StandInAnalyzer, "analyze", side_effect=ValueError("empty array")):
        rows = run_predict(*write_images("photos", 2), status=1)
    assert get_column(rows, "message") == ["empty array"] * 2
