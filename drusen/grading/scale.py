"""The scale and the laterality, from the optic disc and the fovea."""

import math

import numpy as np

from drusen.errors import require
from drusen.preprocessing.field_of_view import get_pixel_size
from drusen.preprocessing.landmarks import Landmarks

DISC_TO_FOVEA_UM = 4760  # Jonas et al. 2015; the standard deviation between eyes is 7%.
# The length of retina that one degree of a camera's field covers.
UM_PER_DEGREE = 295


def get_laterality(landmarks: Landmarks) -> str | None:
    """Return `OD` if the disc lies right of the fovea, else `OS`; None without both points."""
    if not (landmarks.fovea and landmarks.disc):
        return None
    return "OD" if landmarks.disc[0] > landmarks.fovea[0] else "OS"


def check_laterality(eye: str | None) -> None:
    """Raise unless `eye` is `OD`, `OS` or None."""
    require(eye in ("OD", "OS", None), f"eye must be OD or OS, got {eye!r}")


def get_disc_fovea_distance(landmarks: Landmarks, pixel_aspect: float = 1.0) -> float | None:
    """Return the distance in square pixels of the image's pixel area; None without both points."""
    if not (landmarks.fovea and landmarks.disc):
        return None
    return math.hypot(*np.subtract(landmarks.disc, landmarks.fovea) * get_pixel_size(pixel_aspect))
