import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drusen.data.simulation import paint_plaque
from drusen.preprocessing.illumination import FUNDUS_COLOUR
from drusen.preprocessing.pipeline import Preprocessing, preprocess_image
from tests.support import load_retina, make_fundus_image

STRETCHED, BALANCED = Preprocessing(400, contrast=0.018), Preprocessing(400)


def measure_added_green(with_lesions, without, mask, preprocessing):
    """Return the mean green that the lesions add to the preprocessed image."""
    first, second = (preprocess_image(rgb, preprocessing) for rgb in (with_lesions, without))
    return (first.image[..., 1].astype(int) - second.image[..., 1])[
        first.downsample_mask(mask) > 250
    ].mean()


@pytest.mark.parametrize("gamma", [0.75, 1.3])
def test_stretching_undoes_most_of_what_a_gamma_does_to_drusen(gamma):
    (positive, mask), negative = load_retina(drusen=True), load_retina()[0]
    adjusted = [
        (255 * (rgb / 255) ** gamma).round().astype(np.uint8) for rgb in (positive, negative)
    ]
    stretched, balanced = (
        measure_added_green(*adjusted, mask, config)
        / measure_added_green(positive, negative, mask, config)
        for config in (STRETCHED, BALANCED)
    )
    assert abs(stretched - 1) < abs(balanced - 1) / 2


def test_shading_removal_keeps_a_plaque_of_3_mm():
    negative, ratios = load_retina()[0], []
    for width in 700, 3000:
        positive, mask = paint_plaque(negative, width, 19, np.random.default_rng(0))
        ratios.append(
            measure_added_green(positive, negative, mask, STRETCHED)
            / measure_added_green(positive, negative, mask, BALANCED)
        )
    assert ratios[1] > 0.8 * ratios[0]


@given(st.integers(24, 300), st.integers(24, 300), st.integers(32, 200))
def test_any_shape_comes_out_in_the_standard_colour(height, width, field_px):
    crop = cv2.resize(
        make_fundus_image(0, (600, 700), lesions=0)[0][200:400, 200:500], (width, height)
    )
    preprocessed = preprocess_image(crop, Preprocessing(field_px, contrast=0.018))
    assert np.median(preprocessed.image, axis=(0, 1)) == pytest.approx(FUNDUS_COLOUR, abs=8)
