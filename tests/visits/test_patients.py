from itertools import product

import pytest

from drusen.study.visits.patients import build_patient_rows

STAGES = ("none", "ageing", "early", "intermediate")
# From the scale's definition: rows are the right eye's stages, and columns the left eye's.
DRUSEN_POINTS = (
    (0, 0, 0, 1),
    (0, 0, 0, 1),
    (0, 0, 1, 1),
    (1, 1, 1, 2),
)
PIGMENT_POINTS = {("0", "0"): 0, ("Y", "N"): 1, ("no", "yes"): 1, ("1", "1"): 2}


def make_row(eye, stage, visit="1", **cells):
    row = {"image": f"{eye}-{visit}", "patient": "007", "visit": visit, "eye": eye, "status": "ok"}
    return row | {"drusen_stage_min": stage, "mask_source": "model"} | cells


def summarise_rows(*rows, changes=()):
    (summary,) = build_patient_rows(rows, changes)
    return summary


@pytest.mark.parametrize(("od", "os"), list(product(range(4), repeat=2)))
def test_scale_matches_the_table_for_every_combination_of_two_eyes(od, os):
    for pigments in *PIGMENT_POINTS, ("1", ""), ("NA", "0"), (None, None):
        summary = summarise_rows(
            make_row("OS", STAGES[os], pigment=pigments[1]),
            make_row("OD", STAGES[od], pigment=pigments[0]),
        )
        assert (summary["od_stage"], summary["os_stage"]) == (STAGES[od], STAGES[os])
        assert summary["worse_stage"] == STAGES[max(od, os)]
        assert summary["areds_simplified_min"] == DRUSEN_POINTS[od][os]
        points = PIGMENT_POINTS.get(pigments)
        assert summary["areds_simplified"] == (
            None if points is None else DRUSEN_POINTS[od][os] + points
        )


def test_one_staged_eye_gives_a_worse_stage_but_no_score():
    summary = summarise_rows(
        make_row("OD", "early", pigment="1"), make_row("OS", None, pigment="1")
    )
    assert (summary["worse_stage"], summary["os_stage"]) == ("early", None)
    assert (summary["areds_simplified_min"], summary["areds_simplified"]) == (None, None)
    assert summary["message"] == "OS is not staged"


def test_accepted_image_gives_the_stage_of_an_eye_with_several():
    accepted = make_row("OD", "ageing", image="b", review_status="accepted")
    summary = summarise_rows(make_row("OD", "intermediate"), accepted, make_row("OD", "none"))
    assert (summary["od_stage"], summary["od_image"]) == ("ageing", "b")


def test_message_names_what_limits_the_score():
    summary = summarise_rows(
        make_row("OD", "none", pigment="maybe", late_amd="1"),
        make_row("OS", "none", pigment="0", other_lesion_score=0.9),
        changes=[{"image": "OS-1", "status": "unregistered"}],
    )
    assert summary["areds_simplified"] is None
    for text in "'maybe'", "OD has late AMD", "OS may show a scar", "OS is unregistered":
        assert text in summary["message"]


def test_visits_are_merged_and_sorted():
    labels = [("OD", "V10"), ("OD", "extra"), ("OD", "V2"), ("OS", "visit 2")]
    rows = [make_row(eye, "early", visit) for eye, visit in labels]
    summaries = build_patient_rows([*rows, make_row("OD", "early", patient="")], [])
    visits = [(row["visit"], row["areds_simplified_min"]) for row in summaries]
    assert visits == [("V2", 1), ("V10", None), ("extra", None)]
