"""A learned estimate, from the grid and the whole field, of whether haze hides small drusen."""

import functools
import json
from pathlib import Path

import cv2
import numpy as np
from scipy.special import expit

from drusen.preprocessing.landmarks import Point
from drusen.preprocessing.pipeline import PreprocessedImage

CLARITY_MODEL_PATH = Path(__file__).with_name("clarity.json")  # Written by recipes.clarity.
_SIGMAS = 0.7, 1.4, 2.8, 5.6
_GRID_RADIUS = 3 / 4.76  # As a fraction of the disc-to-fovea distance.
_MIN_GRID_PX = 500
_PIXEL_STRIDE = 3


def compute_clarity_features(
    view: PreprocessedImage, fovea: Point, disc: Point
) -> np.ndarray | None:
    """Return log band-pass contrasts and log colours of the grid, then of the field of view.

    Args:
        view: A result of `preprocess_for_quality_check`.
        fovea: In the original image's pixels, like `disc`.

    Returns:
        The features, or None if the grid is almost outside the field of view.
    """
    rows, columns = view.fov.box
    scale = np.array(view.image.shape[1::-1]) / view.fov.box_size
    centre_x, centre_y = np.subtract(fovea, (columns.start, rows.start)) * scale
    radius = _GRID_RADIUS * np.linalg.norm(np.subtract(disc, fovea) * scale)
    fov_mask = cv2.erode(view.fov_mask.view(np.uint8), np.ones((25, 25)), borderValue=(0,)) > 0
    y, x = np.ogrid[: fov_mask.shape[0], : fov_mask.shape[1]]
    grid_mask = fov_mask & ((x - centre_x) ** 2 + (y - centre_y) ** 2 < radius**2)
    if np.count_nonzero(grid_mask) < _MIN_GRID_PX:
        return None
    green = view.image[..., 1].astype(np.float32)
    blurred = np.stack([cv2.GaussianBlur(green, (0, 0), sigma).ravel() for sigma in _SIGMAS])
    features = []
    for mask in grid_mask, fov_mask:
        indices = np.flatnonzero(mask)[::_PIXEL_STRIDE]
        levels = blurred[:, indices]
        contrasts = np.abs(np.diff(levels, axis=0)) / (levels[-1] + 10)
        features.append(np.percentile(contrasts, [50, 90, 99], axis=1).ravel() + 1e-5)
        features.append(np.median(view.image.reshape(-1, 3)[indices], axis=0) + 10)
    return np.asarray(np.log(np.concatenate(features)))


def compute_low_clarity_score(view: PreprocessedImage, fovea: Point, disc: Point) -> float | None:
    """Return the probability of a low clarity grade, at even prior odds."""
    features = compute_clarity_features(view, fovea, disc)
    weights, bias = _load_clarity_model()
    return None if features is None else round(float(expit(features @ weights + bias)), 4)


@functools.cache
def _load_clarity_model() -> tuple[np.ndarray, float]:
    model = json.loads(CLARITY_MODEL_PATH.read_bytes())
    return np.array(model["weights"]), model["bias"]
