import math
import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from drusen.grading import grade
from drusen.grading.grid import SUBFIELDS
from drusen.grading.lesions import separate_lesions
from drusen.preprocessing.occlusion import Occlusion
from tests.support import ROOT

SIZE, SCALE = 1400, 5.0
FOVEA = 699.5, 699.5
Y, X = (np.indices((SIZE, SIZE)) - 699.5) * SCALE


def draw_discs(*drusen):
    """Each druse is (x, y, width) in micrometres from the fovea."""
    return np.any([np.hypot(X - x, Y - y) <= width / 2 for x, y, width in drusen], axis=0)


def test_drawn_shapes_have_their_areas_counts_and_classes():
    drawn = {
        "central": (0, 100, 300),
        "inner_superior": (0, -1000, 200),
        "inner_nasal": (1000, 3, 130),
        "inner_temporal": (-1000, 11, 120),
        "outer_inferior": (7, 2000, 66),
        "outer_nasal": (2500, 0, 59),
        "outside": (3200, 0, 400),
    }
    result = grade(draw_discs(*drawn.values()), SCALE, FOVEA, "OD")
    measures, lesions = result.measures, {one["subfield"]: one for one in result.lesions}
    for name in SUBFIELDS:
        width = drawn.get(name, (0, 0, 0))[2]
        # The smallest are 12 pixels wide, and their drawing is itself that far from a circle.
        expected = pytest.approx(math.pi * (width / 2000) ** 2, rel=0.01 if width > 125 else 0.04)
        assert (measures[f"{name}_area_mm2"], measures[f"{name}_count"]) == (expected, width > 0)
    for name, (x, y, width) in drawn.items():
        assert lesions[name]["width_um"] == pytest.approx(width, abs=3)
        assert lesions[name]["fovea_distance_um"] == pytest.approx(math.hypot(x, y), abs=2)
    counts = [measures[f"{name}_count"] for name in ("small", "medium", "large", "grid")]
    assert counts == [1, 2, 3, 6]
    assert measures["largest_um"] == pytest.approx(300, abs=3)


def test_a_full_mask_gives_each_subfield_its_own_area():
    measures = grade(np.ones((280, 280), bool), 25, (139.5, 139.5), "OS").measures
    areas = [measures[f"{name}_area_mm2"] for name in SUBFIELDS]
    assert areas == pytest.approx(math.pi * np.array([0.25, *[0.5] * 4, *[6.75 / 4] * 4]), rel=0.01)


@pytest.mark.parametrize(
    ("width", "stage"), [(0, "none"), (50, "ageing"), (100, "early"), (140, "intermediate")]
)
def test_the_stage_is_of_the_grids_widest_druse(width, stage):
    mask = draw_discs((300, 0, width), (3300, 0, 300))
    assert grade(mask, SCALE, FOVEA, "OD").measures["drusen_stage_min"] == stage


def test_the_width_of_an_elongated_druse_is_its_minor_axis():
    (lesion,) = grade(np.hypot((X + Y) / 5, X - Y) < 50 * 2**0.5, SCALE, FOVEA, "OD").lesions
    assert lesion["width_um"] == pytest.approx(100, abs=SCALE)
    assert lesion["equivalent_diameter_um"] == pytest.approx(100 * 5**0.5, rel=0.01)


@given(st.floats(2, 30), st.floats(1, 4), st.floats(0, 3.2), st.floats(0, 1))
def test_an_ellipse_of_any_size_and_angle_is_one_druse(half_width, length, angle, shift):
    y, x = np.indices((250, 250)) - 125 + shift
    along = (x + 1j * y) * np.exp(1j * angle)
    (druse,) = separate_lesions(np.hypot(along.real / length, along.imag) < half_width)
    assert druse.width_px == pytest.approx(2 * half_width, abs=1.3)


def test_touching_small_drusen_are_not_one_large_one():
    cluster = [(56 * (n % 4 + n // 4 % 2 / 2), 56 * 0.87 * (n // 4), 57) for n in range(12)]
    measures = grade(draw_discs(*cluster), SCALE, FOVEA, "OD").measures
    assert (measures["small_count"], measures["drusen_stage_min"]) == (12, "ageing")
    pair = grade(draw_discs((0, 0, 200), (135, 0, 90)), SCALE, FOVEA, "OD").lesions
    assert [one["size_class"] for one in pair] == ["large", "medium"]


def test_what_was_not_seen_or_resolved_is_empty():
    mask = draw_discs((0, 0, 200), (-2000, 0, 200))
    cut = grade(mask[:, :1000], SCALE, FOVEA, "OD").measures  # 1.5 mm right of the fovea.
    assert cut["grid_seen_fraction"] == pytest.approx(1 - (1 / 3 - 3**0.5 / 4 / math.pi), abs=0.005)
    assert cut["outer_nasal_area_mm2"] is cut["outer_nasal_count"] is None
    assert cut["outer_temporal_count"] == 1 and cut["grid_count"] == 2
    without_laterality = grade(mask, SCALE, FOVEA, None).measures
    assert (
        without_laterality["outer_temporal_count"] is None and without_laterality["grid_count"] == 2
    )
    coarse = grade(mask, SCALE, FOVEA, "OD", resolution_um=40).measures
    assert coarse["small_count"] is None and coarse["medium_count"] == 0
    assert grade(mask & False, SCALE, FOVEA, "OD", None, 70).measures["drusen_stage_min"] is None
    assert set(grade(mask, None, FOVEA, "OD").measures.values()) == {None}


def draw_blobs(seed):
    return gaussian_filter(np.random.default_rng(seed).normal(size=(120, 150)), 3) > 0.08


@given(st.integers(0, 999), st.floats(15, 19), st.floats(-5, 5))
def test_subfields_add_up_and_are_invariant_to_mirroring(seed, scale, shift):
    mask = np.pad(draw_blobs(seed), 150)
    fovea = 224.5 + shift, 210.3
    right = grade(mask, scale, fovea, "OD").measures
    left = grade(mask[:, ::-1], scale, (449 - fovea[0], fovea[1]), "OS").measures
    for measure in "area_mm2", "count":
        parts = sum(right[f"{name}_{measure}"] for name in SUBFIELDS)
        assert parts == pytest.approx(right[f"grid_{measure}"])
    for name in SUBFIELDS:
        assert left[f"{name}_area_mm2"] == pytest.approx(right[f"{name}_area_mm2"], abs=1e-3)
    assert left["grid_count"] == right["grid_count"]


@given(st.integers(0, 999))
def test_every_pixel_is_in_one_druse(seed):
    mask = draw_blobs(seed)
    coverage = np.zeros(mask.shape, int)
    for druse in separate_lesions(mask):
        coverage[druse.y, druse.x] += 1
    np.testing.assert_array_equal(coverage, mask)


def test_a_large_region_is_split_into_its_drusen():
    mask = np.zeros((700, 700), np.uint8)
    for x in range(70, 640, 55):
        for y in range(70, 640, 55):
            cv2.circle(mask, (x, y), 29, 1, -1)
    widths = [druse.width_px for druse in separate_lesions(mask > 0)]
    assert widths == pytest.approx([58] * 121, abs=1.5)


@given(st.floats(0.6, 1.7))
def test_non_square_pixels_give_the_measures_of_square_ones(aspect):
    y, x = np.indices((600, 600)) - 299.5
    x_um, y_um = 15 * x / aspect**0.5, 15 * y * aspect**0.5
    drawn = [(1100, 800, 400), (-800, -1100, 300), (0, 2700, 200), (3200, 0, 200)]
    mask = np.any([np.hypot(x_um - x, y_um - y) < width / 2 for x, y, width in drawn], axis=0)
    grading = grade(mask, 15, (299.5, 299.5), "OD", pixel_aspect=aspect)
    lesions = {lesion["subfield"]: lesion for lesion in grading.lesions}
    names = "inner_nasal", "inner_superior", "outer_inferior", "outside"
    for name, (x, y, width) in zip(names, drawn, strict=True):
        assert lesions[name]["width_um"] == pytest.approx(width, abs=8)
        assert lesions[name]["fovea_distance_um"] == pytest.approx(math.hypot(x, y), abs=15)
    expected_area = math.pi * (0.2**2 + 0.15**2 + 0.1**2)
    assert grading.measures["grid_area_mm2"] == pytest.approx(expected_area, rel=0.02)
    assert grading.measures["grid_seen_fraction"] == 1


@pytest.mark.parametrize(
    ("inner_um", "outer_um", "stage"), [(0, 1200, None), (2000, 2400, "none"), (1600, 3000, None)]
)
def test_an_occluded_ring_is_not_counted_as_seen(inner_um, outer_um, stage):
    radius = np.hypot(X, Y)[2::5, 2::5]
    labels = ((radius >= inner_um) & (radius < outer_um)).astype(np.uint8)
    occlusion = Occlusion(labels, (0, 0, SIZE, SIZE))
    grading = grade(np.zeros((SIZE, SIZE)), SCALE, FOVEA, "OD", occlusion=occlusion)
    expected = 1 - (outer_um**2 - inner_um**2) / 3000**2
    assert grading.measures["grid_seen_fraction"] == pytest.approx(expected, abs=0.005)
    assert grading.measures["drusen_stage_min"] == stage
    assert grading.is_macula_occluded == (inner_um == 0)
    assert "hidden by shadow" in grading.notes[0]


@pytest.mark.parametrize(("width", "stage"), [(0, None), (50, None), (200, "intermediate")])
def test_a_macula_outside_the_image_cannot_exclude_amd(width, stage):
    mask = draw_discs((-2000, 0, width))[:, :680]
    assert grade(mask, SCALE, FOVEA, "OD").measures["drusen_stage_min"] == stage


def test_measuring_a_stored_mask_does_not_import_torch():
    script = "import sys, drusen.study.measurement; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
