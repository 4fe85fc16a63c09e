"""Simulated drusen that stay, enlarge or multiply, painted on two real images of one eye."""

import cv2
import numpy as np

from drusen.preprocessing.illumination import BRIGHTNESS
from drusen.preprocessing.registration import warp_array

CANVAS_PX = 640
CANVAS_UM_PER_PX = 10
GROWTH_KINDS = ("unchanged", "enlarged", "added")


def render_drusen(drusen):
    """Return the added light, as a fraction of the fundus's, and the area in mm².

    Each row of `drusen` has x, y and radius in µm from the fovea, the contrast, the elongation,
    and the edge's width as a fraction of the radius.
    """
    thickness = np.zeros((CANVAS_PX, CANVAS_PX), np.float32)
    mask = np.zeros(thickness.shape, bool)
    axis = (np.arange(CANVAS_PX) - (CANVAS_PX - 1) / 2) * CANVAS_UM_PER_PX
    for x, y, radius, contrast, elongation, edge in drusen:
        columns, rows = (
            slice(*np.searchsorted(axis, (c - 3 * radius, c + 3 * radius))) for c in (x, y)
        )
        distance = np.hypot((axis[columns] - x) * elongation, (axis[rows, None] - y) / elongation)
        profile = contrast * (1 - np.tanh((distance / radius - 1) / edge)) / 2
        thickness[rows, columns] = np.maximum(thickness[rows, columns], profile)
        mask[rows, columns] |= distance < radius
    return thickness, mask.sum() * (CANVAS_UM_PER_PX / 1000) ** 2


def simulate_growth(rng, area_mm2=1.0, growth=0.25):
    """Return the added light for each of `GROWTH_KINDS`; `unchanged` is also the baseline's."""
    count = 400
    positions = rng.normal(0, 1000, (count, 2))
    positions /= np.maximum(np.hypot(*positions.T) / 2500, 1)[:, None]
    drusen = np.c_[
        positions,
        rng.lognormal(np.log(rng.uniform(60, 130)), 0.3, count).clip(35, 250),
        rng.lognormal(np.log(rng.uniform(0.15, 0.35)), 0.2, count),
        rng.lognormal(0, 0.12, count),
        rng.uniform(0.15, 0.4, count),
    ]

    def find_drusen(make_drusen, low, high, target_area):
        for _ in range(9):  # Bisection.
            middle = (low + high) / 2
            is_smaller = render_drusen(make_drusen(middle))[1] < target_area
            low, high = (middle, high) if is_smaller else (low, middle)
        return make_drusen(high)

    baseline = find_drusen(lambda n: drusen[: round(n)], 0, count, area_mm2)
    target_area = render_drusen(baseline)[1] * (1 + growth)
    enlarged = find_drusen(lambda factor: baseline * (1, 1, factor, 1, 1, 1), 1, 2, target_area)
    added = find_drusen(lambda n: drusen[: round(n)], 0, count, target_area)
    return {
        kind: render_drusen(kind_drusen)[0]
        for kind, kind_drusen in zip(GROWTH_KINDS, (baseline, enlarged, added), strict=True)
    }


def paint_drusen(rgb, thickness, fovea, um_per_px, map_to_baseline, gain=1.0, blur_um=0.0):
    """Paint `thickness` about the baseline's `fovea`, on an image that maps to the baseline."""
    size = CANVAS_PX * CANVAS_UM_PER_PX / um_per_px
    canvas_box = (fovea[0] + 0.5 - size / 2, fovea[1] + 0.5 - size / 2, size, size)
    if blur_um:
        thickness = cv2.GaussianBlur(thickness, (0, 0), blur_um / CANVAS_UM_PER_PX)
    warped = warp_array(thickness, canvas_box, (0, 0, *rgb.shape[1::-1]), None, map_to_baseline)
    light = rgb @ np.array(BRIGHTNESS, np.float32)
    yellow = np.array([1, 1, 0.3], np.float32)
    return (rgb + (gain * warped * light)[..., None] * yellow).round().clip(0, 255).astype(np.uint8)
