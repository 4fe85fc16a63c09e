"""The first stage of every prediction: the field of view and the checks that need no model."""

from dataclasses import dataclass

import numpy as np

from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.modality import get_unsupported_reason
from drusen.preprocessing.occlusion import find_occlusion, get_main_cause
from drusen.preprocessing.pipeline import PreprocessedImage
from drusen.preprocessing.quality import (
    BLURRED_REASON,
    get_ungradable_reason,
    preprocess_for_quality_check,
)


@dataclass(frozen=True)
class InspectedImage:
    """An image with the outcome of its checks.

    Attributes:
        rgb: The upright image.
        view: Its field of view at reduced resolution and in its own colours, which the checks
            and the locator take.
        unsupported_reason: Why it is not one colour fundus photograph of the posterior pole.
        ungradable_reason: `unsupported_reason`, else why its quality is too low.
    """

    rgb: np.ndarray
    view: PreprocessedImage
    unsupported_reason: str | None
    ungradable_reason: str | None

    @property
    def fov(self) -> FieldOfView:
        """The field of view."""
        return self.view.fov


def inspect_image(rgb: np.ndarray, pixel_aspect: float | None = None) -> InspectedImage:
    """Find the field of view and check it. `pixel_aspect` is the file header's, if it has one.

    Raises:
        UngradableError: The image is blank, or has no field of view.
    """
    view = preprocess_for_quality_check(rgb, find_fov(rgb, pixel_aspect))
    unsupported_reason = get_unsupported_reason(view)
    ungradable_reason = unsupported_reason or get_ungradable_reason(view)
    if ungradable_reason == BLURRED_REASON:
        ungradable_reason = _explain_blur(view)
    return InspectedImage(rgb, view, unsupported_reason, ungradable_reason)


def _explain_blur(view: PreprocessedImage) -> str:
    """Name a central shadow or glare, whose soft border lowers the measured sharpness."""
    if occlusion := find_occlusion(view):
        rows, columns = (slice(length // 4, -length // 4) for length in occlusion.labels.shape)
        centre = occlusion.labels[rows, columns]
        if np.mean(centre > 0) > 0.15 and (cause := get_main_cause(centre)) in ("shadow", "glare"):
            return f"the centre of the retina is hidden by {cause}, or the image is too blurred"
    return BLURRED_REASON
