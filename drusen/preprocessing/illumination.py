"""Normalisation of a camera's exposure, colour cast, contrast and shading."""

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

from drusen.preprocessing.resample import resize, scale_shape

# Each image's median is moved towards this colour, which also fills the background.
FUNDUS_COLOUR = (140, 80, 45)
# The weights of red, green and blue in luminance.
BRIGHTNESS = (0.3, 0.6, 0.1)

_TARGET_LUMINANCE = np.dot(FUNDUS_COLOUR, BRIGHTNESS)
_LEVELS = np.arange(256)[:, None, None]
_STRETCH_RANGE = 0.4, 2.2
# The field of view's diameter when the vessels' contrast is measured, and when shading is.
_VESSEL_FIELD_PX = 320
_SHADING_FIELD_PX = 40
# The shading that is kept tells a model where the disc, the macula and the border are.
_RETAINED_SHADING = 0.5


def balance_colour(image: np.ndarray, median: np.ndarray, fraction: float) -> np.ndarray:
    """Remove `fraction` of the exposure and colour cast of an image with this `median` colour."""
    gain = _compute_gain(median) ** fraction
    table = (_LEVELS - median) * gain + median + fraction * (FUNDUS_COLOUR - median)
    return cv2.LUT(image, table.round().clip(0, 255).astype(np.uint8))


def stretch_contrast(
    image: np.ndarray, fov_mask: np.ndarray, median: np.ndarray, field_px: int, contrast: float
) -> np.ndarray:
    """Balance the colour, and scale the details so that the vessels have `contrast`."""
    gain = _compute_gain(median)
    shading = _estimate_shading(image, fov_mask, field_px)
    measured = gain * _measure_vessel_contrast(image, fov_mask, field_px) / _TARGET_LUMINANCE
    stretch = np.clip(contrast / measured, *_STRETCH_RANGE)
    offset = FUNDUS_COLOUR + gain * (_RETAINED_SHADING * (shading - median) - stretch * shading)
    offset = resize(offset.astype(np.float32), fov_mask.shape)
    return cv2.addWeighted(image, gain * stretch, offset, 1, 0, dtype=cv2.CV_8U)


def _compute_gain(median: np.ndarray) -> float:
    # One gain for all channels: a gain for each would tint small details by the camera's colour.
    return float(_TARGET_LUMINANCE / max(np.dot(median, BRIGHTNESS), 16))


def _measure_vessel_contrast(image: np.ndarray, fov_mask: np.ndarray, field_px: int) -> float:
    """Return the 80th percentile of the local median minus the pixel, in grey levels.

    The whole field is used, because drusen cluster in its centre and would raise the value there.
    """
    shape = scale_shape(fov_mask.shape, _VESSEL_FIELD_PX / field_px)
    grey = cv2.cvtColor(resize(image, shape), cv2.COLOR_RGB2GRAY)
    small_mask = resize(fov_mask.view(np.uint8), shape)
    eroded_fov_mask = cv2.erode(small_mask, np.ones((15, 15)), borderValue=(0,)) > 0
    depth = cv2.medianBlur(grey, 15) - cv2.GaussianBlur(grey.astype(np.float32), (0, 0), 0.7)
    percentile = float(np.percentile(depth[eroded_fov_mask], 80)) if eroded_fov_mask.any() else 0
    return max(percentile, 1e-3)


def _estimate_shading(image: np.ndarray, fov_mask: np.ndarray, field_px: int) -> np.ndarray:
    """Return the low-frequency illumination. A wide median filter ignores plaques and the disc."""
    shape = scale_shape(fov_mask.shape, _SHADING_FIELD_PX / field_px)
    background = resize(fov_mask.view(np.uint8) * np.uint8(255), shape) <= 250
    nearest = distance_transform_edt(background, return_distances=False, return_indices=True)
    filtered = cv2.medianBlur(resize(image, shape)[*nearest], 15)
    return np.asarray(cv2.GaussianBlur(filtered.astype(np.float32), (0, 0), 2))
