"""From an image's analysis, mask and metadata to its row of results. Needs no image or torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drusen.grading.grade import MEASURES, MIN_SEEN_FRACTION, grade
from drusen.grading.scale import DISC_TO_FOVEA_UM, get_laterality
from drusen.grading.stage import StageRule
from drusen.io.tables import round_as_written
from drusen.preprocessing.landmarks import Landmarks
from drusen.preprocessing.occlusion import get_main_cause
from drusen.study.analysis import ImageAnalysis
from drusen.study.landmark_validation import validate_landmarks as validate_landmarks
from drusen.study.metadata import (
    LANDMARK_COLUMNS,
    MAX_UM_PER_PX,
    MIN_UM_PER_PX,
    ImageMetadata,
    get_landmark_cells,
)

MEASUREMENT_COLUMNS = (
    *("status", "message", "mask_source", "drusen_score", "other_lesion_score", "area_px"),
    *("eye", *LANDMARK_COLUMNS, "um_per_px", "scale_source", "pixel_aspect", "resolution_um"),
    *MEASURES,
    *("landmarks_eye", "landmarks_um_per_px"),
)
_WHOLE_GRID_MEASURES = (
    *("grid_area_mm2", "grid_count", "small_count", "medium_count", "large_count"),
    *("largest_um", "drusen_stage_min"),
)
OTHER_LESION_THRESHOLD = 0.5
LOW_CLARITY_THRESHOLD = 0.75
_OTHER_LESION_NOTE = "the macula may show a scar, bleeding or atrophy, so late AMD is not excluded"
# A scale conflicts with the landmarks if either is more than this factor times the other.
_MAX_SCALE_RATIO = 1.5


@dataclass(frozen=True)
class Measurement:
    """An image's row of results.csv, its rows of lesions.csv, and the mask that they describe."""

    row: dict[str, Any]
    lesions: list[dict[str, Any]]
    mask: np.ndarray


def measure(analysis: ImageAnalysis, mask: np.ndarray, metadata: ImageMetadata) -> Measurement:
    """Measure `mask`, and return a row with `MEASUREMENT_COLUMNS`.

    Args:
        analysis: What `ImageAnalyzer` detected in the image.
        mask: The lesions, at the image's size.
        metadata: The user's values, which override those in `analysis`.

    Raises:
        DrusenError: A landmark in `metadata` cannot belong to this image.
    """
    row: dict[str, Any] = dict.fromkeys(MEASUREMENT_COLUMNS)
    row |= {"mask_source": analysis.mask_source, "area_px": int(np.count_nonzero(mask))}
    if not analysis.is_graded:
        supplied = {name: value for name, value in metadata.to_row().items() if name in row}
        return Measurement(row | supplied | {"status": "ok", "message": analysis.note}, [], mask)

    validate_landmarks(analysis, metadata)
    landmarks = analysis.get_landmarks(metadata)
    landmarks_scale = _compute_landmarks_scale(analysis, metadata)
    scale, scale_source = _select_scale(analysis, metadata, landmarks_scale)
    stated_eye = metadata.eye or analysis.header_eye
    eye = get_laterality(landmarks) or stated_eye
    resolution = scale * analysis.detail_px if scale else None
    is_model_mask = analysis.mask_source == "model"
    grading = grade(
        mask,
        scale,
        landmarks.fovea,
        eye,
        analysis.fov.outline,
        resolution,
        pixel_aspect=analysis.fov.pixel_aspect,
        occlusion=analysis.occlusion,
        stage_rule=StageRule.for_model_mask(analysis.drusen_score) if is_model_mask else None,
    )
    row |= grading.measures | get_landmark_cells(landmarks.fovea, landmarks.disc)
    row |= {
        "drusen_score": _round_score(analysis.drusen_score),
        "other_lesion_score": _round_score(analysis.other_lesion_score),
        "eye": stated_eye or eye,
        "um_per_px": scale,
        "scale_source": scale_source,
        "pixel_aspect": analysis.fov.pixel_aspect,
        "resolution_um": resolution,
        "landmarks_eye": get_laterality(landmarks),
        "landmarks_um_per_px": landmarks_scale,
    }
    if grading.is_macula_occluded:
        row["drusen_score"] = None
        # A model marks the borders of glare and shadow as drusen; a person's mask is trusted.
        if analysis.mask_source == "model":
            row |= dict.fromkeys(_WHOLE_GRID_MEASURES)
    if analysis.unsupported_reason:
        row["drusen_stage_min"] = None

    problems = _list_landmark_problems(analysis, landmarks, scale, stated_eye)
    if is_model_mask and (analysis.low_clarity_score or 0) >= LOW_CLARITY_THRESHOLD:
        problems.append("haze or blur may hide drusen, or be marked as drusen")
    notes = [analysis.unsupported_reason, analysis.note, *problems, *grading.notes]
    scale_conflict = _describe_scale_conflict(scale, scale_source, landmarks_scale)
    notes.append(scale_conflict)
    if (row["other_lesion_score"] or 0) >= OTHER_LESION_THRESHOLD:
        notes.append(_OTHER_LESION_NOTE)
    is_complete = (
        (row["grid_seen_fraction"] or 0) >= MIN_SEEN_FRACTION
        and row["drusen_stage_min"] is not None
        and not (problems or grading.is_macula_occluded)
        # Nobody has vouched for a header's scale, which is often the sensor's pixel pitch.
        and not (scale_conflict and scale_source == "dicom")
    )
    row["status"] = "ok" if is_complete else "partial"
    row["message"] = "; ".join(filter(None, notes))
    return Measurement(row, grading.lesions, mask)


def get_scale(analysis: ImageAnalysis, metadata: ImageMetadata) -> float | None:
    """Return the `um_per_px` that `measure` uses."""
    return _select_scale(analysis, metadata, _compute_landmarks_scale(analysis, metadata))[0]


def _compute_landmarks_scale(analysis: ImageAnalysis, metadata: ImageMetadata) -> float | None:
    distance = analysis.get_disc_fovea_distance(metadata)
    return round_as_written(DISC_TO_FOVEA_UM / distance) if distance else None


def _round_score(score: float | None) -> float | None:
    return None if score is None else round(score, 4)


def _select_scale(
    analysis: ImageAnalysis, metadata: ImageMetadata, landmarks_scale: float | None
) -> tuple[float | None, str | None]:
    """Return `um_per_px` and `scale_source`: the user's, else the header's, else the landmarks'."""
    if metadata.um_per_px:
        return metadata.um_per_px, metadata.scale_source
    if analysis.header_um_per_px and MIN_UM_PER_PX <= analysis.header_um_per_px <= MAX_UM_PER_PX:
        return round_as_written(analysis.header_um_per_px), "dicom"
    return landmarks_scale, "landmarks" if landmarks_scale else None


def _describe_scale_conflict(
    scale: float | None, scale_source: str | None, landmarks_scale: float | None
) -> str | None:
    if not (scale and landmarks_scale):
        return None
    if 1 / _MAX_SCALE_RATIO < landmarks_scale / scale < _MAX_SCALE_RATIO:
        return None
    origin = "DICOM's PixelSpacing" if scale_source == "dicom" else "the supplied scale"
    return (
        f"the landmarks suggest {landmarks_scale:.3g} micrometres a pixel, "
        f"but {origin} is {scale:.3g}"
    )


def _list_landmark_problems(
    analysis: ImageAnalysis, landmarks: Landmarks, scale: float | None, stated_eye: str | None
) -> list[str]:
    """Return the problems that make a row `partial`, however much of the grid is seen."""
    problems = [] if landmarks.fovea else ["the fovea was not found"]
    located_eye = get_laterality(landmarks)
    missing = [name for name, value in (("scale", scale), ("side", stated_eye)) if not value]
    if missing and not landmarks.disc:
        problems.append(f"the disc was not found, so there is no {' or '.join(missing)}")
    if analysis.occlusion and not (landmarks.fovea and scale):
        cause = get_main_cause(analysis.occlusion.labels)
        problems.append(f"part of the retina is hidden by {cause}")
    if stated_eye and located_eye and stated_eye != located_eye:
        problems.append(
            f"the eye is given as {stated_eye}, but the disc lies as in an {located_eye} eye: "
            "is the image mirrored?"
        )
    return problems
