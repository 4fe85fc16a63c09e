"""Robust fitting of a camera's aperture, a circle or an axis-aligned ellipse, to a contour."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from drusen.preprocessing.field_of_view import get_pixel_size

_RANSAC_TRIALS = 64
# An inlier's greatest distance from the curve, as a fraction of the contour's extent.
_INLIER_TOLERANCE = 0.006
_MIN_POINT_COUNT = 30
# An ellipse has one more parameter than a circle, so it needs more inliers.
_MIN_CIRCLE_SUPPORT = 0.45
_MIN_ELLIPSE_SUPPORT = 0.7
_MAX_AXIS_RATIO = 2.2


class Ellipse(NamedTuple):
    """An axis-aligned ellipse.

    Attributes:
        centre: x and y.
        radius: The geometric mean of the semi-axes.
        aspect: The horizontal axis divided by the vertical one. This is the height / width of
            the pixels in which the ellipse is a circle.
        support: The fraction of the contour that lies on it.
    """

    centre: np.ndarray
    radius: float
    aspect: float
    support: float

    def clip_points(self, points: np.ndarray) -> np.ndarray:
        """Move the `points` that lie outside, such as a notch's or a label's, onto the ellipse."""
        offsets = points - self.centre
        distances = np.linalg.norm(offsets * get_pixel_size(self.aspect), axis=1, keepdims=True)
        projected = self.centre + offsets * self.radius / np.maximum(distances, 1)
        return np.where(distances > 1.01 * self.radius, projected, points).astype(np.float32)


def fit_aperture(
    contour: np.ndarray, shape: tuple[int, ...], min_axis_ratio: float = 1.03
) -> Ellipse | None:
    """Return the curve that most of `contour` lies on, if there is one.

    Args:
        contour: Points (x, y).
        shape: The image's. Points on its frame say nothing about the aperture.
        min_axis_ratio: A circle is preferred to a rounder ellipse than this.
    """
    extent = 2 * cv2.minEnclosingCircle(contour)[1]
    points = contour[((contour > 0) & (contour < np.array(shape[1::-1]) - 1)).all(axis=1)]
    points = points.astype(float)
    if len(points) < _MIN_POINT_COUNT:
        return None
    circle, on_circle = _fit_conic(points, extent, is_circle=True)
    is_curved = _find_curved_points(points)
    if is_curved.sum() < _MIN_POINT_COUNT:
        return None
    circle_support = float(on_circle[is_curved].mean())
    if circle_support < 0.9:
        ellipse, on_ellipse = _fit_conic(points[is_curved], extent, is_circle=False)
        if (
            ellipse
            and ellipse.support >= max(_MIN_ELLIPSE_SUPPORT, circle_support + 0.1)
            and min_axis_ratio < max(ellipse.aspect, 1 / ellipse.aspect) < _MAX_AXIS_RATIO
            and _covers_all_quadrants(points[is_curved][on_ellipse], ellipse)
        ):
            return ellipse
    if circle is None or circle.support < _MIN_CIRCLE_SUPPORT:
        return None
    return circle._replace(support=circle_support)


def _fit_conic(
    points: np.ndarray, extent: float, *, is_circle: bool
) -> tuple[Ellipse | None, np.ndarray]:
    """Fit x² + q·y² = 2a·x + 2b·y + c by RANSAC, with q = 1 for a circle; also return inliers."""
    x, y = points.T
    if is_circle:
        terms, targets = np.c_[2 * points, np.ones(len(points))], x**2 + y**2
    else:
        terms, targets = np.c_[2 * points, np.ones(len(points)), -(y**2)], x**2
    samples = np.random.default_rng(0).integers(len(points), size=(_RANSAC_TRIALS, terms.shape[1]))
    solutions = (np.linalg.pinv(terms[samples]) @ targets[samples, None])[..., 0]
    centres, radii, aspects = _convert_solutions(solutions)
    dx, dy = x - centres[:, :1], y - centres[:, 1:]
    distances = np.sqrt(dx**2 / aspects[:, None] + dy**2 * aspects[:, None])
    inliers = np.abs(distances - radii[:, None]) < _INLIER_TOLERANCE * extent
    max_radius = 0.6 * extent
    best = inliers[(inliers.sum(axis=1) * (radii < max_radius)).argmax()]
    if best.sum() < terms.shape[1]:
        return None, best
    solution = np.linalg.lstsq(terms[best], targets[best])[0]
    (centre,), (radius,), (aspect,) = _convert_solutions(solution[None])
    ellipse = Ellipse(centre, float(radius), float(aspect), float(best.mean()))
    return ellipse if radius <= max_radius else None, best


def _convert_solutions(solutions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert rows of (a, b, c) or (a, b, c, q) to the centres, radii and aspects of ellipses."""
    a, b, c = solutions.T[:3]
    q = solutions[:, 3].clip(1e-2, 1e2) if solutions.shape[1] == 4 else np.ones(len(solutions))
    aspects = np.sqrt(q)
    return np.c_[a, b / q], np.sqrt(np.abs(c + a**2 + b**2 / q) / aspects), aspects


def _find_curved_points(points: np.ndarray) -> np.ndarray:
    """Return False for the `points` on a straight side, where the camera crops the field."""
    is_curved = np.ones(len(points), bool)
    for coordinates in *points.T, *-points.T:
        is_extreme = coordinates < coordinates.min() + 4
        # On a circle of radius r, a run of 2·sqrt(2·r·4) points is as near to the tangent.
        if is_extreme.sum() > 1.5 * 2 * math.sqrt(np.ptp(points, axis=0).max() * 4):
            is_curved &= ~is_extreme
    return is_curved


def _covers_all_quadrants(points: np.ndarray, ellipse: Ellipse) -> bool:
    """Return whether `points` constrain both axes: a shadow on one side can mimic an ellipse."""
    quadrants = (points > ellipse.centre) @ (1, 2)
    return bool(np.bincount(quadrants, minlength=4).min() > 0.12 * len(points))
