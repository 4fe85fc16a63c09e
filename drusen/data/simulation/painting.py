"""The simulator's entry points. Sizes are in micrometres."""

import math

import numpy as np

from drusen.data.simulation.lesions import (
    MAX_PLAQUE_WIDTH,
    sample_contrast,
    sample_drusen,
    sample_plaque,
)
from drusen.data.simulation.rendering import render_drusen
from drusen.grading.scale import UM_PER_DEGREE
from drusen.preprocessing.fov_detection import find_fov

_CLUSTER_SPREAD = 1500


def simulate(
    rgb: np.ndarray, rng: np.random.Generator, degrees: float | None = None, packed: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Add drusen around the centre of a drusen-free image; return it and their boolean mask.

    Args:
        rgb: 8-bit RGB.
        rng: Draws the kinds, sizes and positions.
        degrees: The camera's field of view, which gives the scale. By default 30 to 60, drawn.
        packed: Allow the rare, wide fields of large drusen that touch.
    """
    fov = find_fov(rgb)
    um_per_px = UM_PER_DEGREE * (degrees or rng.uniform(30, 60)) / fov.diameter
    groups = [
        group
        for _ in range(rng.integers(1, 4))
        for group in sample_drusen(rng, _CLUSTER_SPREAD, allow_packed=packed)
    ]
    painted, soft_mask = render_drusen(rgb, fov.get_full_mask(), groups, um_per_px, rng)
    return painted, soft_mask > 127


def paint_patch(
    rgb: np.ndarray,
    fov_mask: np.ndarray,
    um_per_px: float,
    median_brightness: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Add drusen to a square patch; return it and their soft mask, from 0 to 255.

    `median_brightness` is the whole image's, against which the optic disc is recognised.
    """
    patch_width = len(rgb) * um_per_px
    # A plaque that filled the patch could not be told from a pale fundus.
    max_plaque_width = min(0.65 * patch_width, MAX_PLAQUE_WIDTH)
    groups = list(sample_drusen(rng, patch_width / 5, max_plaque_width))
    return render_drusen(rgb, fov_mask, groups, um_per_px, rng, median_brightness)


def paint_plaque(
    rgb: np.ndarray, width_um: float, um_per_px: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Add one confluent plaque at the image's centre; return the image and its boolean mask."""
    plaque = sample_plaque(rng, np.zeros(2), width_um, sample_contrast(rng))
    painted, soft_mask = render_drusen(rgb, np.ones(rgb.shape[:2], bool), [plaque], um_per_px, rng)
    return painted, soft_mask > 127


def paint_dust(rgb: np.ndarray, um_per_px: float, rng: np.random.Generator) -> np.ndarray:
    """Add lens dust and reflections: round, grey or bluish, and in front of the vessels."""
    y, x = np.indices(rgb.shape[:2], np.float32)
    haze = np.zeros(rgb.shape[:2], np.float32)
    for _ in range(rng.integers(1, 4)):
        radius = math.exp(rng.uniform(math.log(90), math.log(750))) / um_per_px
        row, column = (rng.random(2) * haze.shape).tolist()
        distance = np.hypot(x - column, (y - row) * rng.uniform(0.85, 1.15)) / radius
        spot = np.clip((1 - distance) * rng.uniform(1, 8), 0, 1)
        haze += rng.uniform(5, 26) * spot * (distance**2 if rng.random() < 0.15 else 1)
    color = np.array([rng.uniform(0.7, 1.3), 1, rng.uniform(0.85, 2)], np.float32)
    return np.asarray((rgb + haze[..., None] * color).clip(0, 255).astype(np.uint8))
