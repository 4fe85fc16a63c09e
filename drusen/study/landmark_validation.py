"""Refusal of supplied landmarks that cannot belong to their image."""

import math

import cv2
import numpy as np

from drusen.errors import require
from drusen.grading.scale import DISC_TO_FOVEA_UM
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.landmarks import Point
from drusen.study.analysis import ImageAnalysis
from drusen.study.metadata import MAX_UM_PER_PX, ImageMetadata

# How far outside the field of view a point may lie, as a fraction of its diameter. The border may
# cut the disc, whose centre is then outside.
_MARGINS = {"fovea": 0.02, "disc": 0.12}
# The disc-to-fovea distance as a fraction of the diameter of a field of 135°.
_MIN_RELATIVE_DISTANCE = 0.12
# Supplied points are taken for the locator's in another export if they are a multiple of them,
# by at least the first value, to within the second value times the diameter. The keys count the
# supplied points: one alone is weaker evidence.
_RESCALING_LIMITS = {1: (1.2, 0.02), 2: (1.08, 0.03)}


def validate_landmarks(analysis: ImageAnalysis, metadata: ImageMetadata) -> None:
    """Raise a `DrusenError` that names the cause if `metadata` has an impossible landmark."""
    fov = analysis.fov
    supplied = {"fovea": metadata.fovea, "disc": metadata.disc}
    located = {"fovea": analysis.fovea, "disc": analysis.disc}
    # A results.csv that is used as a manifest repeats the locator's points.
    changed = {name: point for name, point in supplied.items() if point and point != located[name]}
    for name, point in changed.items():
        refuse_placeholder(name, point)
    if changed and not metadata.landmarks_verified:
        factor = _find_rescaling(analysis, metadata)
        require(
            factor is None,
            f"the {' and '.join(changed)} coordinates seem to be from an export of another size: "
            f"{factor or 1:.2g} times this {fov.shape[1]}×{fov.shape[0]} image",
        )
    for name, point in changed.items():
        require(
            _measure_distance_outside(point, fov) <= _MARGINS[name] * fov.diameter,
            f"the {name} at {_format_point(point)} is outside the retina "
            f"of this {fov.shape[1]}×{fov.shape[0]} image",
        )
    distance = analysis.get_disc_fovea_distance(metadata)
    if distance is None:
        return
    is_apart = distance * MAX_UM_PER_PX > DISC_TO_FOVEA_UM
    require(is_apart, "the fovea and the disc are at the same position")
    if changed and not metadata.landmarks_verified:
        require(
            distance >= _MIN_RELATIVE_DISTANCE * fov.diameter or not fov.is_round,
            f"the fovea and the disc are only {distance:.0f} pixels apart in a field of "
            f"{fov.diameter:.0f}: are they from an export of another size?",
        )


def refuse_placeholder(name: str, point: Point) -> None:
    """Raise a `DrusenError` for `0,0`, `-1,-1` or NaN, which stand for an unknown landmark."""
    require(
        all(map(math.isfinite, point)) and max(point) > 0,
        f"the {name} at {_format_point(point)} is a placeholder, not a position: "
        "leave it empty to have it found",
    )


def _find_rescaling(analysis: ImageAnalysis, metadata: ImageMetadata) -> float | None:
    """Return the factor by which the supplied points are a multiple of the locator's, if any."""
    if not (analysis.fovea and analysis.disc):
        return None
    pairs = (metadata.fovea, analysis.fovea), (metadata.disc, analysis.disc)
    supplied, located = np.array([pair for pair in pairs if pair[0]]).swapaxes(0, 1)
    factor = float((supplied * located).sum() / (located**2).sum())
    min_factor, tolerance = _RESCALING_LIMITS[len(supplied)]
    if factor <= 0 or 1 / min_factor < factor < min_factor:
        return None
    residual = np.linalg.norm(supplied / factor - located, axis=1).max()
    return factor if residual < tolerance * analysis.fov.diameter else None


def _measure_distance_outside(point: Point, fov: FieldOfView) -> float:
    """Return the distance from `point` to the field of view; it is negative inside."""
    outline = (fov.outline * fov.pixel_size).astype(np.float32)
    return -cv2.pointPolygonTest(outline, np.multiply(point, fov.pixel_size).tolist(), True)


def _format_point(point: Point) -> str:
    return f"({point[0]:g}, {point[1]:g})"
