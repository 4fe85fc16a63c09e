import cv2
import numpy as np
import pytest

from drusen.data.simulation import paint_dust, paint_patch, paint_plaque, simulate
from tests.support import make_fov_mask, make_fundus_image

HEALTHY = make_fundus_image(0, (300, 320), lesions=0)[0]


@pytest.mark.parametrize("seed", range(12))
def test_the_mask_marks_the_brightened_pixels(seed):
    painted, mask = simulate(HEALTHY, np.random.default_rng(seed), degrees=30)
    added = painted[..., 1].astype(int) - HEALTHY[..., 1]
    is_far = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3) > 8
    is_background = cv2.dilate(make_fov_mask(mask.shape).view(np.uint8), np.ones((3, 3))) == 0
    assert mask.any()
    assert not mask[is_background].any()
    assert np.median(added[mask]) >= 2
    assert (added[is_far] > 6).mean() < 0.001


def test_the_same_seed_gives_the_same_image():
    first, again, other = (simulate(HEALTHY, np.random.default_rng(n))[0] for n in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize("um_per_px", [8, 20])
def test_a_plaque_has_its_width_and_lies_under_the_vessels(um_per_px):
    uniform = np.full((300, 300, 3), (170, 90, 40), np.uint8)
    vessel = np.s_[:, 148:152]
    uniform[vessel] = 120, 40, 30
    for seed in range(5):
        painted, mask = paint_plaque(uniform, 1500, um_per_px, np.random.default_rng(seed))
        width = 2 * np.sqrt(mask.sum() / np.pi) * um_per_px
        assert 1100 < width < 1650
        assert not mask[vessel].any() and (painted[vessel] == uniform[vessel]).all()


def test_a_patch_gets_drusen_only_inside_its_field_of_view():
    patch = HEALTHY[100:196, 100:196]
    fov_mask = np.indices((96, 96))[1] < 64
    lesion_px = 0
    for seed in range(5):
        painted, soft_mask = paint_patch(patch, fov_mask, 20, 110, np.random.default_rng(seed))
        assert not soft_mask[~fov_mask].any() and (painted == patch)[~fov_mask].all()
        assert (painted[..., 1] > patch[..., 1])[soft_mask > 127].mean() > 0.9
        lesion_px += (soft_mask > 127).sum()
    assert lesion_px > 500


def test_dust_brightens_all_channels_locally():
    added = paint_dust(HEALTHY, 30, np.random.default_rng(0)).astype(int) - HEALTHY
    assert added.min() == 0 and 0 < added.all(axis=2).mean() < 0.2
