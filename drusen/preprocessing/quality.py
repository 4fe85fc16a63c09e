"""Whether an image's quality is high enough that an empty mask would mean no drusen."""

from typing import NamedTuple

import cv2
import numpy as np

from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.pipeline import PreprocessedImage, Preprocessing, preprocess_image

BLURRED_REASON = "the image is too blurred or hazy"
_MAX_FIELD_PX = 512


class QualityMetrics(NamedTuple):
    """Statistics of the field of view, less its border.

    Attributes:
        brightness: The median of the brighter of red and green.
        median_green: The median of green, which carries the drusen's contrast.
        saturated_fraction: The fraction in which green is saturated.
        cold_fraction: The fraction that is blue or green, as no retina is.
        typical_contrast: The 60th percentile of band-pass contrast, which is low between vessels.
        detail: The 99th percentile of fine band-pass contrast.
        sharpness: `detail` divided by the same percentile at twice the scale.
    """

    brightness: float
    median_green: float
    saturated_fraction: float
    cold_fraction: float
    typical_contrast: float
    detail: float
    sharpness: float


def preprocess_for_quality_check(rgb: np.ndarray, fov: FieldOfView) -> PreprocessedImage:
    """Return the image in its own colours, at the scale that the checks and the locator take."""
    field_px = int(np.clip(fov.diameter, 32, _MAX_FIELD_PX))
    return preprocess_image(rgb, Preprocessing(field_px, balance=0, needs_colour=False), fov)


def measure_quality(view: PreprocessedImage) -> QualityMetrics:
    """Measure a result of `preprocess_for_quality_check`."""
    fov_mask = view.fov_mask
    kernel = np.ones((max(view.image.shape) // 25 * 2 + 3,) * 2)
    eroded_fov_mask = cv2.erode(fov_mask.view(np.uint8), kernel, borderValue=(0,)) > 0
    # Every third pixel is enough for these statistics.
    indices = np.flatnonzero(eroded_fov_mask if eroded_fov_mask.any() else fov_mask)[::3]
    red, green, blue = view.image.reshape(-1, 3)[indices].T.astype(np.float32)
    channel = view.image[..., 1].astype(np.float32)
    fine, medium, coarse = (
        cv2.GaussianBlur(channel, (0, 0), sigma).ravel()[indices] for sigma in (1, 2, 4)
    )
    fine_contrast = np.abs(fine - medium) / (coarse + 10)
    coarse_contrast = np.abs(medium - coarse) / (coarse + 10)
    detail = np.percentile(fine_contrast, 99)
    return QualityMetrics(
        brightness=float(np.median(np.maximum(red, green))),
        median_green=float(np.median(green)),
        saturated_fraction=float(np.mean(green > 245)),
        cold_fraction=float(np.mean(np.maximum(green, blue) > 1.15 * red + 5)),
        typical_contrast=float(np.percentile(coarse_contrast, 60)),
        detail=float(detail),
        sharpness=float(detail / (np.percentile(coarse_contrast, 99) + 1e-6)),
    )


def resembles_fundus(metrics: QualityMetrics, fov: FieldOfView) -> bool:
    """Return whether the colour and the texture are a retina's."""
    # Without a round field, only its smoothness tells a retina from other reddish objects.
    max_contrast = 0.07 if fov.is_round else 0.026
    return metrics.cold_fraction <= 0.4 and metrics.typical_contrast <= max_contrast


def get_ungradable_reason(view: PreprocessedImage) -> str | None:
    """Return why a result of `preprocess_for_quality_check` is ungradable, if it is.

    Each limit passes about 99% or more of the training images with drusen.
    """
    metrics = measure_quality(view)
    failures = {
        "the image is too dark": metrics.brightness < 55 or metrics.median_green < 15,
        "the image is overexposed": metrics.saturated_fraction > 0.3,
        "the image is not of a fundus": not resembles_fundus(metrics, view.fov),
        BLURRED_REASON: metrics.detail < 0.016 or metrics.sharpness < 0.53,
    }
    return next((reason for reason, has_failed in failures.items() if has_failed), None)
