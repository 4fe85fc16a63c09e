"""From an image's pixels to its mask and its `ImageAnalysis`."""

from dataclasses import replace

import numpy as np
import torch

from drusen.errors import UngradableError, require
from drusen.inference.landmarks import LandmarkFinder
from drusen.inference.segmenter import Prediction, Segmenter
from drusen.io.images import DecodedImage, load_image
from drusen.preprocessing.clarity import compute_low_clarity_score
from drusen.preprocessing.field_of_view import FieldOfView, is_inverted, make_full_frame_fov
from drusen.preprocessing.inspection import InspectedImage, inspect_image
from drusen.preprocessing.occlusion import find_occlusion
from drusen.study.analysis import ImageAnalysis

DEMONSTRATION_NOTE = "This model is a demonstration: it has seen only simulated drusen on one eye."


class ImageAnalyzer:
    """Checks an image, and finds its drusen and landmarks. Threads may share one.

    Args:
        segmenter: The model for `analyze`; `analyze_mask` needs none.
        device: The locator's device.
    """

    def __init__(self, segmenter: Segmenter | None, device: torch.device) -> None:
        self.segmenter = segmenter
        self.landmark_finder = LandmarkFinder.load(device)

    def analyze(self, image: DecodedImage | np.ndarray) -> tuple[ImageAnalysis, Prediction]:
        """Segment `image` with the model.

        Raises:
            UngradableError: The image fails a check; the message gives the cause.
        """
        assert self.segmenter
        metadata = self.segmenter.metadata
        image = load_image(image) if isinstance(image, np.ndarray) else image
        inspected = inspect_image(image.rgb, image.pixel_aspect)
        if inspected.ungradable_reason:  # Skip the model, which takes most of the time.
            raise UngradableError(inspected.ungradable_reason)
        if metadata.target == "drusen" and not metadata.demonstration:
            analysis = self._analyze_retina(image, inspected)
        else:
            note = DEMONSTRATION_NOTE if metadata.demonstration else ""
            analysis = ImageAnalysis(inspected.fov, is_graded=False, note=note)
        if analysis.unsupported_reason:
            raise UngradableError(analysis.unsupported_reason)
        prediction = self.segmenter.predict_inspected(inspected)
        if prediction.ungradable:
            raise UngradableError(prediction.ungradable)
        if analysis.is_graded:
            analysis = replace(
                analysis,
                drusen_score=prediction.drusen_score,
                other_lesion_score=prediction.other_lesion_score,
                low_clarity_score=_score_low_clarity(inspected, analysis),
                detail_px=max(inspected.fov.diameter / metadata.preprocessing.field_px, 1),
            )
        return analysis, prediction

    def analyze_mask(
        self, image: DecodedImage | np.ndarray, mask: np.ndarray
    ) -> tuple[ImageAnalysis, Prediction]:
        """Take a user's `mask` of `image`. Its drusen stand even if the image fails a check.

        Raises:
            UngradableError: The image fails a check, and `mask` is empty.
            DrusenError: `mask` covers most of the field of view.
        """
        image = load_image(image) if isinstance(image, np.ndarray) else image
        try:
            inspected = inspect_image(image.rgb, image.pixel_aspect)
        except UngradableError as error:
            fov = make_full_frame_fov(image.rgb.shape, image.pixel_aspect or 1.0)
            analysis = _start_analysis(image, replace(fov, is_isolated=False), str(error))
        else:
            analysis = self._analyze_retina(image, inspected)
        if not mask.any() and (reason := analysis.unsupported_reason or analysis.note):
            raise UngradableError(reason)
        mask = mask & analysis.fov.get_full_mask()
        require(
            not is_inverted(int(np.count_nonzero(mask)), analysis.fov),
            "the mask covers most of the eye: is it inverted? For black lesions on white, "
            "pass --invert-masks (invert_masks=True in Python)",
        )
        return replace(analysis, mask_source="user"), Prediction(mask, mask)

    def _analyze_retina(self, image: DecodedImage, inspected: InspectedImage) -> ImageAnalysis:
        """Return the part of the analysis that does not depend on the mask."""
        analysis = _start_analysis(image, inspected.fov)
        if inspected.unsupported_reason:
            return replace(analysis, unsupported_reason=inspected.unsupported_reason)
        if inspected.ungradable_reason:
            return replace(analysis, note=inspected.ungradable_reason)
        try:
            landmarks = self.landmark_finder.find_landmarks_checked(inspected)
        except UngradableError as error:
            return replace(analysis, unsupported_reason=str(error))
        occlusion = find_occlusion(inspected.view)
        return replace(analysis, fovea=landmarks.fovea, disc=landmarks.disc, occlusion=occlusion)


def _score_low_clarity(inspected: InspectedImage, analysis: ImageAnalysis) -> float | None:
    if not (analysis.fovea and analysis.disc):
        return None
    return compute_low_clarity_score(inspected.view, analysis.fovea, analysis.disc)


def _start_analysis(image: DecodedImage, fov: FieldOfView, note: str = "") -> ImageAnalysis:
    return ImageAnalysis(
        fov,
        is_graded=True,
        note=note,
        header_um_per_px=image.um_per_px,
        header_eye=image.laterality,
    )
