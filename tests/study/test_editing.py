"""A reviewer's edits and decisions, beside a second client and a concurrent batch."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from drusen.errors import DrusenError
from drusen.study.editing import redo_edit, save_edit, save_review, undo_edit
from drusen.study.export import export_study, list_entries
from drusen.study.identity import read_source_image
from drusen.study.migration import open_study
from drusen.study.store import RevisionConflictError
from tests.study.helpers import (
    SIZE,
    StandInAnalyzer,
    edit_results,
    get_column,
    make_mask,
    make_study,
    read_csv,
    read_mask_area,
    run_predict,
    write_csv,
    write_image,
    write_mask,
)
from tests.support import ROOT, save_image


@pytest.fixture
def study():
    with open_study(make_study(".", 3)) as study:
        yield study


def apply_edit(study, image_id, **changes):
    revision = study.get_record(image_id).revision
    return save_edit(study, image_id, revision, "AB", "brush", **changes)


def apply_review(study, image_id, **changes):
    return save_review(study, image_id, study.get_record(image_id).revision, "AB", **changes)


def test_an_edit_is_remeasured_without_the_image_and_reaches_the_exports(study):
    Path("photos/1.png").unlink()
    view = Path("out", study.get_record(1).view)
    old_view = view.read_bytes()
    record = apply_edit(study, 1, mask=make_mask(30), editor_state=b"state", disc=(160, 96))
    row = record.to_row()
    assert (row["area_px"], row["mask_source"], row["um_per_px"]) == (120, "reviewer", 68)
    assert [lesion["area_um2"] for lesion in study.read_lesions(record)] == [120 * 68**2]
    assert study.read_editor_state(record) == b"state"
    np.testing.assert_array_equal(study.read_model_mask(record), make_mask(1))
    assert study.read_probability(record).max() == 204
    assert list_entries(study)[0] == (row, record.view, 1)
    with pytest.raises(DrusenError, match=r"1\.png has been moved"):
        read_source_image(record)
    # No export has run, as after a kill.
    assert run_predict("photos")["photos/1.png"]["area_px"] == "120"
    assert read_mask_area("out/masks/1.png") == 120
    assert view.read_bytes() != old_view


def test_an_edit_of_an_outdated_view_is_refused(study):
    revision = study.get_record(1).revision
    with open_study(study.directory) as second_client:
        apply_edit(second_client, 1, mask=make_mask(30))
    with pytest.raises(RevisionConflictError):
        save_edit(study, 1, revision, "CD", "brush", mask=make_mask(40))
    assert study.list_records()[0].result["area_px"] == 120


def test_a_refused_edit_stores_nothing(study):
    before = study.get_record(1)
    with pytest.raises(DrusenError, match="outside the retina"):
        apply_edit(study, 1, mask=make_mask(30), fovea=(2, 2))
    with pytest.raises(DrusenError, match="shape"):
        apply_edit(study, 1, mask=make_mask(30)[1:])
    assert study.get_record(1) == before
    run_predict("photos/1.png", "missing.png", status=1)
    with pytest.raises(DrusenError, match="no result to edit"):
        apply_edit(study, 4, fovea=(92, 96))


def test_undo_and_redo_restore_the_mask_its_source_and_the_landmarks(study):
    rows = [study.get_record(1).to_row()]
    rows.append(apply_edit(study, 1, mask=make_mask(30)).to_row())
    rows.append(apply_edit(study, 1, mask=make_mask(40), fovea=(92, 96)).to_row())
    with open_study(study.directory) as reopened:
        for step, index in (undo_edit, 1), (undo_edit, 0), (redo_edit, 1), (redo_edit, 2):
            record = step(reopened, 1, reopened.get_record(1).revision, "AB")
            assert record.to_row() == rows[index]
            assert (record.can_undo, record.can_redo) == (index > 0, index < 2)
    assert apply_edit(study, 1, mask=make_mask(1)).to_row()["mask_source"] == "model"


def test_an_edit_after_sign_off_reopens_the_eye_and_the_history_has_both(study):
    row = apply_review(study, 1, status="accepted", pigment=True, late_amd=False).to_row()
    assert [row[name] for name in ("reviewer", "pigment", "late_amd")] == ["AB", "1", "0"]
    assert apply_review(study, 1, note="faint").review.status == "accepted"
    row = apply_edit(study, 1, mask=make_mask(30)).to_row()
    assert (row["review_status"], row["reviewer"], row["review_note"]) == (
        "unreviewed",
        None,
        "faint",
    )
    accepted, _, edited = study.read_history(1)[-3:]
    assert (accepted["author"], accepted["action"]) == ("AB", "accepted")
    assert edited["changes"]["area_px"] == [4, 120]
    assert edited["changes"]["review_status"] == ["accepted", "unreviewed"]
    apply_review(study, 1, status="accepted")
    assert apply_review(study, 1, pigment=False).review.status == "unreviewed"


def test_a_rejected_eye_has_no_measures_until_it_is_reopened(study):
    before = read_csv()
    apply_review(study, 2, status="rejected")
    row = run_predict("photos", "--um-per-px", "50")["photos/2.png"]
    assert (row["status"], row["review_status"]) == ("ungradable", "rejected")
    assert not any(row[name] for name in ("mask", "area_px", "grid_area_mm2", "drusen_stage_min"))
    assert [lesion["image"] for lesion in read_csv("out/lesions.csv")] == [
        "photos/1.png",
        "photos/3.png",
    ]
    run_predict("photos", "--discard", "review", "--discard", "scale")
    assert read_csv() == before


def test_a_better_model_renews_only_the_unreviewed_eyes(study):
    apply_review(study, 1, status="accepted")
    apply_edit(study, 2, mask=make_mask(30))
    apply_edit(study, 3, fovea=(92, 96))
    rows = run_predict("photos", "--checkpoint", "better")
    assert get_column(rows, "model_id") == ["default", "default", "better"]
    assert get_column(rows, "area_px") == ["4", "120", "30"]
    assert rows["photos/3.png"]["fovea_x_px"] == "92"


def test_an_edit_during_a_batch_survives_it(study):
    analyze = StandInAnalyzer.analyze

    def analyze_beside_reviewer(analyzer, image):
        apply_edit(study, 1, mask=make_mask(30))
        export_study(study)
        return analyze(analyzer, image)

    with mock.patch.object(StandInAnalyzer, "analyze", analyze_beside_reviewer):
        rows = run_predict("photos/1.png", "--checkpoint", "better")
    assert (rows["photos/1.png"]["area_px"], read_mask_area("out/masks/1.png")) == ("120", 120)
    assert not Path("out/edited").exists()


def test_repeating_a_command_does_not_undo_a_reviewer(study):
    write_mask("fixed/1.png", 20)
    write_csv("m.csv", [{"image": "1.png", "fovea_x_px": 91, "fovea_y_px": 96}])
    command = "photos", "--masks", "fixed", "--manifest", "m.csv"
    run_predict(*command)
    outdated = edit_results({}, target="outdated.csv")
    apply_edit(study, 1, mask=make_mask(30), fovea=(93, 96))
    apply_review(study, 1, status="accepted")
    for arguments in command, ("--manifest", outdated):
        row = run_predict(*arguments)["photos/1.png"]
        assert (row["area_px"], row["fovea_x_px"], row["review_status"]) == (
            "120",
            "93",
            "accepted",
        )
    write_mask("fixed/1.png", 25)
    row = run_predict(*command)["photos/1.png"]
    assert (row["area_px"], row["mask_source"], row["review_status"]) == (
        "100",
        "user",
        "unreviewed",
    )


def test_the_training_manifest_lists_accepted_eyes_with_their_own_images(study):
    apply_edit(study, 1, mask=make_mask(0))
    for image_id in 1, 2:
        apply_review(study, image_id, status="accepted")
    export_study(study)
    rows = read_csv("out/training_manifest.csv")
    assert [(row["image"], row["mask"], row["drusen"]) for row in rows] == [
        ("../photos/1.png", "masks/1.png", "0"),
        ("../photos/2.png", "masks/2.png", "1"),
    ]
    write_image("photos/2.png", 9)
    export_study(study)
    assert read_csv("out/training_manifest.csv") == rows[:1]


def test_a_reviewer_can_draw_on_an_ungradable_image(study):
    run_predict(save_image(Path("dark.png"), np.full((SIZE, SIZE, 3), 20, np.uint8)))
    with mock.patch("drusen.study.editing._load_mask_analyzer", StandInAnalyzer):
        record = apply_edit(study, 4, mask=make_mask(30))
    assert (record.result["area_px"], record.result["mask_source"]) == (120, "reviewer")
    assert undo_edit(study, 4, record.revision, "AB").get_status() == "ungradable"


def test_a_kill_inside_a_transaction_leaves_the_last_committed_edit(study):
    script = """
import os, sys
from pathlib import Path
from drusen.study.editing import save_edit
from drusen.study.export import export_study
from drusen.study.migration import open_study

study = open_study(Path(sys.argv[1]))
record = save_edit(study, 1, study.get_record(1).revision, "AB", "drag", fovea=(91, 96))
export_study(study)
study.database.execute("PRAGMA cache_size = 1")  # The open transaction spills into the file.
with study.begin_transaction():
    save_edit(study, 1, record.revision, "AB", "drag", fovea=(95, 96))
    os._exit(3 if "torch" in sys.modules else 9)
"""
    command = [sys.executable, "-c", script, Path("out").resolve()]
    assert subprocess.run(command, cwd=ROOT, check=False).returncode == 9
    assert run_predict("photos")["photos/1.png"]["fovea_x_px"] == "91"
