import cv2
import numpy as np
import pytest

from drusen.errors import DrusenError
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.pipeline import Preprocessing, preprocess_image
from tests.support import make_fundus_image

RGB, MASK = make_fundus_image(0, (600, 700))
CENTRE = np.s_[50:150, 50:150]


@pytest.mark.parametrize("channels", [(1, 1, 1), (0, 1, 0)])
def test_a_model_that_needs_colour_says_so(channels):
    with pytest.raises(DrusenError, match="needs colour"):
        preprocess_image(RGB[..., 1:2] * np.array(channels, np.uint8), Preprocessing(100))


def test_a_green_red_free_image_is_treated_as_the_grey_one():
    config = Preprocessing(100, needs_colour=False)
    green, grey = (RGB[..., 1:2] * np.uint8(channels) for channels in ((0, 1, 0), (1, 1, 1)))
    fov = find_fov(grey)
    np.testing.assert_array_equal(
        preprocess_image(green, config, fov).image, preprocess_image(grey, config, fov).image
    )


@pytest.mark.parametrize(("fx", "fy", "gain"), [(2, 2, 0.6), (1.5, 1, 1), (0.3, 0.45, 1)])
def test_the_working_image_is_invariant_to_size_aspect_and_exposure(fx, fy, gain):
    resized = cv2.resize(RGB, None, fx=fx, fy=fy, interpolation=cv2.INTER_AREA)
    expected, actual = (
        preprocess_image(rgb, Preprocessing(200)) for rgb in (RGB, np.uint8(resized * gain))
    )
    assert actual.image.shape[:2] == pytest.approx((200, 200), abs=2)
    assert np.abs(expected.image[CENTRE].astype(int) - actual.image[CENTRE]).mean() < 3


def test_a_mask_survives_the_round_trip_through_the_working_scale():
    rgb, mask = (cv2.resize(array, None, fx=1.3, fy=1) for array in (RGB, MASK.view(np.uint8)))
    preprocessed = preprocess_image(rgb, Preprocessing(200))
    working = preprocessed.downsample_mask(mask > 0).astype(np.float32) / 255
    assert ((preprocessed.upsample_probability(working) > 0.5) != mask).sum() < 0.04 * mask.sum()


def test_a_header_gives_the_aspect_of_an_image_without_an_aperture():
    crop = RGB[200:400, 200:500]
    image = preprocess_image(crop, Preprocessing(200), find_fov(crop, pixel_aspect=1.5)).image
    assert image.shape[0] == image.shape[1]
