import json

import cv2
import numpy as np
import pytest
import skimage.data
from hypothesis import given, settings
from hypothesis import strategies as st

from drusen.errors import UngradableError
from drusen.io.images import read_image
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.fov_detection import find_fov, find_isolated_fov
from tests.preprocessing import layouts
from tests.preprocessing.layouts import LAYOUTS, compose_layout, compress_jpeg, load_fundus
from tests.support import make_fov_mask, make_fundus_image

SHAPE = 600, 700
DIAMETER = 0.94 * 600
GENERATED = make_fundus_image(0, SHAPE)[0]
FUNDUS = load_fundus()[0]


@pytest.mark.parametrize("background", [(0, 0, 0), (12, 30, 14), (255, 255, 255)])
@pytest.mark.parametrize("rows", [slice(None), slice(70, -70)])
def test_a_notch_and_a_label_are_excluded(background, rows):
    rgb = GENERATED.copy()
    rgb[~make_fov_mask(SHAPE)] = background
    cv2.circle(rgb, (595, 150), 18, (170, 90, 40), -1)
    rgb = np.ascontiguousarray(rgb[rows])
    rgb[:30, :110] = 200
    fov, expected = find_fov(rgb), make_fov_mask(SHAPE)[rows]
    assert fov.diameter == pytest.approx(DIAMETER, rel=0.01)
    assert (fov.get_full_mask() ^ expected).sum() < 0.015 * expected.sum()
    assert not fov.get_full_mask()[:30, :110].any()
    assert (fov.pixel_aspect, fov.is_isolated, fov.has_second_field) == (1, True, False)


def test_a_background_of_two_tones():
    rgb = GENERATED.copy()
    rgb[~make_fov_mask(SHAPE)] = 18, 34, 21
    rgb[:40] = rgb[-40:] = 4, 1, 12
    assert find_fov(rgb).diameter == pytest.approx(DIAMETER, rel=0.01)


def test_an_image_without_background_is_all_retina():
    fov = find_fov(GENERATED[200:400, 200:500])
    assert fov.get_full_mask().all() and fov.is_isolated


@pytest.mark.parametrize("level", [0, 128, 255])
def test_a_blank_image_is_ungradable(level):
    with pytest.raises(UngradableError, match="blank"):
        find_fov(np.full((90, 90, 3), level, np.uint8))


@pytest.mark.parametrize("encode", [np.asarray, compress_jpeg])
@pytest.mark.parametrize("place", LAYOUTS)
def test_only_the_retina_of_a_layout_is_in_the_field(place, encode):
    rgb, is_text, (left, top) = place(FUNDUS)
    fov, reference = find_fov(encode(rgb)), find_fov(FUNDUS)
    expected = np.zeros(is_text.shape, bool)
    expected[top : top + layouts.SIZE, left : left + layouts.SIZE] = reference.get_full_mask()
    mask = fov.get_full_mask()
    assert fov.is_isolated and not fov.has_second_field and not (mask & is_text).any()
    assert (mask ^ expected).sum() < 0.03 * expected.sum()
    assert fov.diameter == pytest.approx(reference.diameter, rel=0.015)


@pytest.mark.parametrize("colour", [layouts.BLUE, layouts.ORANGE, layouts.WHITE])
def test_a_band_that_covers_part_of_the_aperture_is_cut_off(colour):
    mask = find_fov(layouts.place_under_band(FUNDUS[90:], colour).rgb).get_full_mask()
    assert not mask[:50].any() and mask[56, 150:350].all()


def test_a_rectangular_crop_is_separated_from_its_page():
    crop = FUNDUS[130:380, 130:400]
    canvas = layouts.make_canvas(400, 400, layouts.WHITE)
    fov = find_fov(compose_layout(crop, canvas, (60, 70), [(60, 62, layouts.BLACK)]).rgb)
    assert fov.box == (slice(70, 320), slice(60, 330)) and fov.is_isolated


@pytest.mark.parametrize("position", [(20, 90), (200, 400)])
@pytest.mark.parametrize(
    "colour", [layouts.WHITE, layouts.YELLOW, layouts.GREEN, layouts.BLACK, (0, 0, 255)]
)
def test_text_on_the_retina_is_excluded(colour, position):
    rgb, is_text, _ = compose_layout(FUNDUS, FUNDUS.copy(), (0, 0), [(*position, colour)])
    fov = find_fov(rgb)
    is_legible = is_text & (np.abs(rgb.astype(int) - FUNDUS).max(axis=2) > 20)
    assert not (fov.get_full_mask() & is_legible).any()
    assert fov.get_full_mask().sum() > 0.93 * find_fov(FUNDUS).get_full_mask().sum()
    assert FieldOfView.from_dict(json.loads(json.dumps(fov.to_dict()))) == fov


def test_a_label_that_overlaps_the_retina_is_excluded():
    rgb = FUNDUS.copy()
    rgb[:80, :260] = 255, 255, 200
    fov = find_fov(compose_layout(rgb, rgb, (0, 0), [(10, 40, layouts.BLACK)]).rgb)
    assert not fov.get_full_mask()[:80, :260].any() and fov.get_full_mask()[95, 150:350].all()


def test_drusen_are_not_taken_for_text():
    assert find_fov(load_fundus(has_drusen=True)[0]).text_boxes == ()


def test_a_region_that_may_hold_a_name_is_not_isolated():
    crop = FUNDUS[130:380, 130:400]
    labelled_crop = compose_layout(crop, crop.copy(), (0, 0), [(20, 30, layouts.WHITE)]).rgb
    form = skimage.data.page()[..., None].repeat(3, axis=2)
    for rgb in labelled_crop, form:
        assert not find_fov(rgb).is_isolated and find_isolated_fov(rgb) is None
    assert find_isolated_fov(FUNDUS // 6) is not None


@settings(max_examples=12)
@given(st.floats(0.62, 0.95) | st.floats(1.05, 1.6), st.sampled_from([0, 60]))
def test_a_stretched_field_gives_its_pixel_aspect(stretch, cropped_rows):
    fov = find_fov(cv2.resize(GENERATED[cropped_rows : 600 - cropped_rows], None, fx=stretch, fy=1))
    assert fov.pixel_aspect == pytest.approx(stretch, rel=0.015)
    assert fov.diameter == pytest.approx(DIAMETER * stretch**0.5, rel=0.01)


@settings(max_examples=60)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 12), st.integers(0, 999))
def test_any_image_gives_a_field_inside_it_or_a_message(height, width, cell_count, seed):
    cells = np.random.default_rng(seed).integers(0, 4, (cell_count, cell_count, 3), np.uint8) * 85
    try:
        fov = find_fov(cv2.resize(cells, (width, height), interpolation=cv2.INTER_NEAREST))
    except UngradableError:
        return
    assert fov.diameter > 0 and fov.get_full_mask().shape == (height, width)


def test_fields_of_real_images(real_data):
    fovs = [find_fov(read_image(path)) for path in (real_data / "stare/images").iterdir()]
    assert all(540 < fov.diameter < 760 and fov.pixel_aspect == 1 for fov in fovs)
    assert not any(fov.text_boxes or fov.has_second_field or not fov.is_isolated for fov in fovs)
