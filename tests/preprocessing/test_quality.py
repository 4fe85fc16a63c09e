import cv2
import numpy as np
import pytest
import skimage.data

import drusen
from drusen.errors import UngradableError
from drusen.preprocessing.inspection import inspect_image
from drusen.study.single import load_bundled_model
from tests.preprocessing.layouts import load_fundus

FUNDUS = load_fundus(has_drusen=True)[0]
NON_FUNDUS_IMAGES = (
    *("astronaut", "camera", "chelsea", "coffee", "colorwheel", "hubble_deep_field"),
    *("immunohistochemistry", "logo", "moon", "rocket"),
)


def make_pseudocolour_scan():
    """Return a frame-filling image with no blue, a red centre and a green periphery."""
    green = FUNDUS[110:400, 80:430, 1]
    falloff = np.cos(np.linspace(-1.3, 1.3, green.shape[1]))
    return np.dstack([1.3 * green * falloff, green * 0.8, green * 0]).astype(np.uint8)


def make_widefield():
    """Return a field three times as wide, with an enlarged part of the retina as its periphery."""
    rgb = FUNDUS.copy()
    rgb[rgb.max(axis=2) < 60] = np.median(FUNDUS[200:300, 200:300], axis=(0, 1))
    periphery = cv2.resize(FUNDUS[150:400, 300:440], (1800, 1800))
    periphery[644:1156, 694:1206] = rgb
    y, x = np.indices(periphery.shape[:2])
    return periphery * (np.hypot(x - 900, y - 900) < 890)[..., None]


@pytest.mark.parametrize("name", NON_FUNDUS_IMAGES)
def test_an_image_of_something_else_is_ungradable(name):
    with pytest.raises(UngradableError):
        drusen.measure(getattr(skimage.data, name)())


@pytest.mark.parametrize(
    ("make_image", "cause"),
    [
        (lambda: np.full_like(FUNDUS, (170, 90, 40)), "blank"),
        (lambda: cv2.GaussianBlur(FUNDUS, (0, 0), 4), "blurred"),
        (lambda: FUNDUS // 8, "dark"),
        (lambda: cv2.multiply(FUNDUS, (4, 4, 4, 0)), "overexposed"),
        (lambda: FUNDUS[..., ::-1], "red and blue"),
        (lambda: np.hstack([FUNDUS, FUNDUS[:, ::-1]]), "two eyes"),
        (lambda: np.vstack([FUNDUS, FUNDUS]), "two eyes"),
        (lambda: np.hstack([FUNDUS[:, :450], FUNDUS[:, 450::-1]]), "two eyes"),
        (lambda: np.hstack([FUNDUS[100:400, 110:400], FUNDUS[103:403, 120:410]]), "stereo pair"),
        (make_pseudocolour_scan, "ultra-widefield"),
        (make_widefield, "ultra-widefield"),
    ],
)
def test_the_message_names_the_cause(make_image, cause):
    with pytest.raises(UngradableError, match=cause):
        drusen.measure(make_image())


def test_a_retina_without_blue_on_a_green_background_is_not_a_widefield_scan():
    rgb = FUNDUS * np.uint8([1, 1, 0])
    rgb[rgb[..., 0] < 30] = 18, 34, 21
    assert inspect_image(rgb).ungradable_reason is None


def test_a_users_mask_of_two_eyes_is_measured_but_not_staged():
    rgb, mask = (np.hstack([array, array]) for array in load_fundus(has_drusen=True))
    row = drusen.measure(rgb, mask=mask, um_per_px=26).row
    assert (row["status"], row["drusen_stage_min"]) == ("partial", None)
    assert row["area_px"] and "two eyes" in row["message"]


@pytest.mark.parametrize(
    "degrade",
    [
        lambda rgb, level: cv2.GaussianBlur(rgb, (0, 0), 0.1 + level),
        lambda rgb, level: np.uint8(rgb * 0.6**level),
    ],
)
def test_an_image_becomes_ungradable_before_it_loses_half_its_drusen(degrade):
    areas = []
    for level in range(5):
        prediction = load_bundled_model().predict(degrade(FUNDUS, level))
        if prediction.ungradable:
            break
        areas.append(prediction.mask.sum())
    assert prediction.ungradable and prediction.drusen_score is None
    assert min(areas) > areas[0] / 2


def test_real_images_that_must_not_be_staged(real_data):
    for path in (real_data / "deepdrid/ultra-widefield").rglob("*.jpg"):
        with pytest.raises(UngradableError, match="ultra-widefield"):
            drusen.measure(path)
    for name in "635_right", "2212_left", "4190_right":
        try:
            row = drusen.measure(real_data / f"odir/images/{name}.jpg").row
        except UngradableError:
            continue
        assert (row["status"], row["drusen_stage_min"]) == ("partial", None)
        assert "macula is hidden by shadow" in row["message"]
