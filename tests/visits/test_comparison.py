import functools
from dataclasses import replace

import numpy as np
import pytest

import drusen
from drusen.preprocessing.occlusion import Occlusion
from drusen.preprocessing.registration import extract_features, register_images
from drusen.study.metadata import ImageMetadata
from drusen.study.visits.comparison import carry_grid, compare_pair, judge_repeatability
from drusen.study.visits.repeatability import compute_repeatability_limit
from tests.visits.helpers import (
    BASELINE_CAMERA,
    LATER_CAMERA,
    NARROW_CAMERA,
    SCENE_FOVEA,
    Camera,
    compute_disc_area,
    make_input,
)

STABLE = [(-1200, -900, 250), (300, 1400, 180), (1900, 200, 90), (-400, 500, 70), (0, -2000, 120)]
NEW = [(900, -800, 220), (-1700, 1000, 130)]
REGRESSED = [(1300, 1300, 200), (-300, -1300, 110)]
OUTSIDE_GRID = [(3600, 0, 250)]


@functools.cache
def register_to_baseline(camera):
    inputs = make_input(BASELINE_CAMERA), make_input(camera)
    return register_images(*(extract_features(i.thumbnail, i.analysis.fov, True) for i in inputs))


def compute_row(baseline, later, camera=LATER_CAMERA):
    return judge_repeatability(compare_pair(baseline, later, register_to_baseline(camera)).row)


@pytest.mark.parametrize("mask_source", ["user", "model"])
@pytest.mark.parametrize("camera", [LATER_CAMERA, NARROW_CAMERA])
def test_areas_of_drawn_shapes_are_within_5_percent_under_a_known_warp(camera, mask_source):
    baseline = make_input(BASELINE_CAMERA, STABLE + REGRESSED, mask_source=mask_source)
    later = make_input(camera, STABLE + NEW + OUTSIDE_GRID, mask_source=mask_source)
    row = compute_row(baseline, later, camera)
    for column, discs in {
        "new_area_mm2": NEW,
        "regressed_area_mm2": REGRESSED,
        "baseline_area_mm2": STABLE + REGRESSED,
        "area_mm2": STABLE + NEW,
    }.items():
        assert row[column] == pytest.approx(compute_disc_area(discs), rel=0.05), column
    assert row["area_change_mm2"] == pytest.approx(row["area_mm2"] - row["baseline_area_mm2"])
    assert row["area_change_mm2"] == pytest.approx(row["new_area_mm2"] - row["regressed_area_mm2"])


@pytest.mark.parametrize(("mask_source", "tolerance"), [("user", 0.05), ("model", 0.15)])
def test_growth_of_about_one_pixel_is_new_area(mask_source, tolerance):
    grown = [(x, y, radius + 25) for x, y, radius in STABLE]
    baseline = make_input(BASELINE_CAMERA, STABLE, mask_source=mask_source)
    row = compute_row(baseline, make_input(LATER_CAMERA, grown, mask_source=mask_source))
    expected = compute_disc_area(grown) - compute_disc_area(STABLE)
    assert row["new_area_mm2"] == pytest.approx(expected, rel=tolerance)
    assert row["regressed_area_mm2"] < 0.002


@pytest.mark.parametrize("is_marked_later", [False, True])
def test_faint_druse_that_the_model_marks_once_is_not_a_change(is_marked_later):
    masks = (STABLE, STABLE + NEW) if is_marked_later else (STABLE + NEW, STABLE)
    baseline, later = (
        make_input(camera, STABLE + NEW, mask_discs, "model", contrast=0.12)
        for camera, mask_discs in zip((BASELINE_CAMERA, LATER_CAMERA), masks, strict=True)
    )
    row = compute_row(baseline, later)
    assert row["new_area_mm2"] + row["regressed_area_mm2"] < 0.1 * compute_disc_area(NEW)
    assert row["unconfirmed_area_mm2"] == pytest.approx(compute_disc_area(NEW), rel=0.15)
    assert row["repeatability_limit_mm2"] > compute_repeatability_limit(row["area_mm2"] + 0.01)
    assert row["exceeds_repeatability"] == 0


def test_reviewer_edits_count_as_drawn_and_other_pixels_need_confirmation():
    baseline = make_input(BASELINE_CAMERA, STABLE, mask_source="model")
    later = make_input(LATER_CAMERA, STABLE, STABLE[1:] + NEW, "reviewer")
    later = later._replace(model_mask=LATER_CAMERA.capture_image(STABLE[1:])[1])
    row = compute_row(baseline, later)
    assert row["new_area_mm2"] == pytest.approx(compute_disc_area(NEW), rel=0.05)
    assert row["regressed_area_mm2"] < 0.1 * compute_disc_area(STABLE[:1])


@pytest.mark.parametrize("sign", [1, -1])
def test_large_change_of_either_sign_exceeds_repeatability(sign):
    first, second = (STABLE, [*STABLE, (900, -800, 600)])[::sign]
    row = compute_row(make_input(BASELINE_CAMERA, first), make_input(LATER_CAMERA, second))
    assert row["exceeds_repeatability"] == 1
    assert sign * row["area_change_mm2"] > row["repeatability_limit_mm2"]


def test_drusen_outside_the_later_field_have_not_regressed():
    camera = Camera(500, 900, (330, 700))  # Its field ends 0.8 mm to the right of the fovea.
    hidden, visible = [(1800, 0, 300)], [(-1200, -900, 250)]
    row = compute_row(
        make_input(BASELINE_CAMERA, hidden + visible), make_input(camera, visible), camera
    )
    assert row["regressed_area_mm2"] < 0.005
    assert row["baseline_area_mm2"] == pytest.approx(compute_disc_area(visible), rel=0.05)
    assert 0.5 < row["common_grid_fraction"] < 0.62
    assert "of the grid is in both images" in row["message"]


def test_drusen_in_a_shadow_have_not_regressed():
    labels = np.zeros((10, 10), np.uint8)
    labels[:, 5:] = 1
    later = make_input(LATER_CAMERA, occlusion=Occlusion(labels, (0, 0, 560, 560)))
    row = compute_row(make_input(BASELINE_CAMERA, [(1800, 0, 300)]), later)
    assert row["regressed_area_mm2"] == 0
    assert row["common_grid_fraction"] < 0.6


def test_later_landmarks_stand_in_for_missing_baseline_landmarks():
    baseline = make_input(BASELINE_CAMERA, fovea=None, disc=None)
    row = compute_row(baseline, make_input(LATER_CAMERA, NEW))
    assert row["new_area_mm2"] == pytest.approx(compute_disc_area(NEW), rel=0.05)
    assert "the baseline has no fovea" in row["message"]

    row = compute_row(baseline, make_input(LATER_CAMERA, NEW, disc=None))
    assert (row["status"], row["new_area_mm2"], row["exceeds_repeatability"]) == ("ok", None, None)
    assert "neither image has a scale" in row["message"]


def test_grid_is_carried_to_a_narrow_field_without_a_disc():
    later = make_input(NARROW_CAMERA, fovea=(320, 250), disc=None)
    registration = register_to_baseline(NARROW_CAMERA)
    fields = carry_grid(make_input(BASELINE_CAMERA), later, registration)
    assert fields["fovea"] == pytest.approx(NARROW_CAMERA.map_from_scene(SCENE_FOVEA), abs=1.5)
    assert fields["um_per_px"] == pytest.approx(10 * 640 / 0.94 / 600, rel=0.015)
    assert (fields["scale_source"], fields["eye"]) == ("baseline", "OS")
    assert "disc" not in fields

    supplied = ImageMetadata(fovea=(310, 290), um_per_px=11, eye="OS")
    later = later._replace(metadata=supplied)
    assert (
        replace(supplied, **carry_grid(make_input(BASELINE_CAMERA), later, registration))
        == supplied
    )


def test_compare_returns_the_row_and_masks_in_the_baseline_frame():
    baseline, baseline_mask = BASELINE_CAMERA.capture_image(STABLE + REGRESSED)
    later, later_mask = LATER_CAMERA.capture_image(STABLE + NEW)
    options = {"baseline_mask": baseline_mask, "later_mask": later_mask}
    result = drusen.compare(baseline, later, um_per_px=10 * 1340 / 0.94 / 640, **options)
    assert (result.row["status"], result.row["eye"]) == ("ok", "OS")
    assert result.row["new_area_mm2"] == pytest.approx(compute_disc_area(NEW), rel=0.05)
    for mask, discs in (result.new_mask, NEW), (result.regressed_mask, REGRESSED):
        expected = BASELINE_CAMERA.capture_image(discs)[1]
        assert (mask & expected).sum() / (mask | expected).sum() > 0.85

    result = drusen.compare(baseline, later[::-1], **options)
    assert (result.row["status"], result.row["area_mm2"]) == ("unregistered", None)
    assert result.new_mask is None


def test_compare_reports_an_ungradable_image():
    result = drusen.compare(np.zeros((300, 300, 3), np.uint8), LATER_CAMERA.capture_image()[0])
    assert result.row["status"] == "unregistered"
    assert result.row["message"].startswith("the baseline image could not be graded")
