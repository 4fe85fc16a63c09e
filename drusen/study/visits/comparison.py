"""One later image against its baseline: the shared grid, and the row of changes.csv."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from drusen.errors import DrusenError
from drusen.grading.grade import MIN_SEEN_FRACTION
from drusen.grading.grid import RADII_UM
from drusen.grading.scale import get_laterality
from drusen.io.tables import round_as_written
from drusen.preprocessing.landmarks import Point
from drusen.preprocessing.registration import Box, Registration, get_fov_box, warp_array
from drusen.study.analysis import ImageAnalysis
from drusen.study.measurement import get_scale, validate_landmarks
from drusen.study.metadata import MAX_UM_PER_PX, MIN_UM_PER_PX, ImageMetadata
from drusen.study.visits.change import UM_PER_PX, AlignedImage, Change, segment_change
from drusen.study.visits.repeatability import compute_repeatability_limit

COMPARISON_COLUMNS = (
    *("status", "message", "registration_error_um", "common_grid_fraction"),
    *("baseline_area_mm2", "area_mm2", "area_change_mm2", "new_area_mm2", "regressed_area_mm2"),
    *("exceeds_repeatability", "repeatability_limit_mm2", "unconfirmed_area_mm2"),
)
# The grid frame is a square about the fovea, with a margin for the filters of `segment_change`.
_FRAME_PX = round(2 * (RADII_UM[-1] + 200) / UM_PER_PX)
# No mask reaches the border of its field of view, so the retina near a border is left out.
_BORDER_UM = 100


class ComparisonInput(NamedTuple):
    """One image of a pair.

    Attributes:
        metadata: The user's values for this image.
        thumbnail: RGB over `analysis.fov.box`, at any resolution.
        mask: The current mask, at the image's size.
        model_mask: The mask before a reviewer's edits, if there is one.
    """

    analysis: ImageAnalysis
    metadata: ImageMetadata
    thumbnail: np.ndarray
    mask: np.ndarray
    model_mask: np.ndarray | None = None


@dataclass(frozen=True)
class PairResult:
    """The `COMPARISON_COLUMNS` of a pair, and its change in a frame that covers `frame_box`."""

    row: dict[str, Any]
    change: Change | None = None
    frame_box: Box | None = None

    def render_masks(self, box: Box, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the new and regressed drusen as masks of `shape` over `box` of the baseline."""
        if self.change is None or self.frame_box is None:
            return np.zeros(shape[:2], bool), np.zeros(shape[:2], bool)
        new, regressed = (
            warp_array(coverage, self.frame_box, box, shape, np.asarray) > 0.5
            for coverage in (self.change.new, self.change.regressed)
        )
        return new, regressed


def make_unregistered_row(reason: str) -> dict[str, Any]:
    """Return the `COMPARISON_COLUMNS` of a pair that has no numbers."""
    return dict.fromkeys(COMPARISON_COLUMNS) | {"status": "unregistered", "message": reason}


def get_exclusion_reason(analysis: ImageAnalysis) -> str | None:
    """Return why an analysed image cannot be compared, as a predicate of "the image"."""
    if analysis.unsupported_reason:
        return f"could not be graded ({analysis.unsupported_reason})"
    return None if analysis.is_graded else "has no mask of drusen"


def get_eye(analysis: ImageAnalysis, metadata: ImageMetadata) -> str | None:
    """Return the laterality that the user or the file states, else that of the landmarks."""
    return metadata.eye or analysis.header_eye or get_laterality(analysis.get_landmarks(metadata))


def carry_grid(
    baseline: ComparisonInput, later: ComparisonInput, registration: Registration
) -> dict[str, Any]:
    """Return the `ImageMetadata` fields that put the baseline's grid and scale on `later`.

    A value that the user or the file's header supplied for `later` is not replaced.
    """
    landmarks = baseline.analysis.get_landmarks(baseline.metadata)
    fields: dict[str, Any] = {}
    for name, point in ("fovea", landmarks.fovea), ("disc", landmarks.disc):
        if point and not getattr(later.metadata, name):
            x, y = registration.map_to_moving(np.array(point)).round(1).tolist()
            candidate: dict[str, Any] = fields | {name: (x, y), "landmarks_verified": True}
            with suppress(DrusenError):  # The point lies outside the later field of view.
                validate_landmarks(later.analysis, replace(later.metadata, **candidate))
                fields = candidate

    scale = get_scale(baseline.analysis, baseline.metadata)
    if scale and not (later.metadata.um_per_px or later.analysis.header_um_per_px):
        point = landmarks.fovea or tuple(baseline.analysis.fov.outline.mean(axis=0))
        scale = round_as_written(scale / _compute_magnification(registration, point))
        if MIN_UM_PER_PX <= scale <= MAX_UM_PER_PX:
            fields |= {"um_per_px": scale, "scale_source": "baseline"}
    eye = get_eye(baseline.analysis, baseline.metadata)
    if eye and not (later.metadata.eye or later.analysis.header_eye):
        fields["eye"] = eye
    return fields


def compare_pair(
    baseline: ComparisonInput, later: ComparisonInput, registration: Registration
) -> PairResult:
    """Measure the change within the part of the baseline's grid that both images show."""
    fovea, scale, notes = _select_grid(baseline, later, registration)
    row: dict[str, Any] = dict.fromkeys(COMPARISON_COLUMNS) | {"status": "ok"}
    if scale:
        row["registration_error_um"] = round(registration.error_px * scale, 1)
    if not (fovea and scale):
        missing = "a scale" if fovea else "a fovea"
        return PairResult(row | {"message": f"neither image has {missing}, so there is no grid"})

    size = _FRAME_PX * UM_PER_PX / (scale * baseline.analysis.fov.pixel_size)
    frame_box = (*(np.array(fovea) + 0.5 - size / 2).tolist(), *size.tolist())
    baseline_image, baseline_visible = _align_image(baseline, frame_box, None)
    later_image, later_visible = _align_image(later, frame_box, registration)
    border_kernel = np.ones((2 * round(_BORDER_UM / UM_PER_PX) + 1,) * 2, np.uint8)
    common_mask = cv2.erode((baseline_visible & later_visible).view(np.uint8), border_kernel) > 0
    offsets_um = (np.arange(_FRAME_PX) - (_FRAME_PX - 1) / 2) * UM_PER_PX
    grid_mask = np.hypot(offsets_um, offsets_um[:, None]) <= RADII_UM[-1]
    common_fraction = float(common_mask[grid_mask].mean())
    row["common_grid_fraction"] = round(common_fraction, 4)
    if not common_fraction:
        return PairResult(row | {"message": "the images have no part of the grid in common"})

    change = segment_change(baseline_image, later_image, common_mask, common_mask & grid_mask)
    if common_fraction < MIN_SEEN_FRACTION:
        notes.append(f"only {math.floor(100 * common_fraction)}% of the grid is in both images")
    sources = baseline.analysis.mask_source, later.analysis.mask_source
    if set(sources) == {"model", "user"}:
        notes.append("one mask is the user's and the other the model's, which may explain a change")
    row |= _measure_areas(change) | {"message": "; ".join(notes)}
    return PairResult(row, change, frame_box)


def judge_repeatability(row: dict[str, Any]) -> dict[str, Any]:
    """Return `row` with its `repeatability_limit_mm2` and `exceeds_repeatability`."""
    if row["area_change_mm2"] is None:
        return row
    area = min(row["baseline_area_mm2"], row["area_mm2"])
    limit = round(compute_repeatability_limit(area, row["unconfirmed_area_mm2"]), 5)
    exceeds = int(abs(row["area_change_mm2"]) > limit)
    return row | {"repeatability_limit_mm2": limit, "exceeds_repeatability": exceeds}


def _compute_magnification(registration: Registration, point: Point) -> float:
    """Return the later image's pixels per baseline pixel at `point`, as a geometric mean."""
    return math.sqrt(abs(np.linalg.det(registration.compute_jacobian(np.array(point)))))


def _select_grid(
    baseline: ComparisonInput, later: ComparisonInput, registration: Registration
) -> tuple[Point | None, float | None, list[str]]:
    """Return the fovea and the scale in the baseline's pixels, and notes on their origin."""
    fovea = baseline.analysis.get_landmarks(baseline.metadata).fovea
    scale = get_scale(baseline.analysis, baseline.metadata)
    notes = []
    if not fovea and (later_fovea := later.analysis.get_landmarks(later.metadata).fovea):
        x, y = registration.map_to_fixed(np.array(later_fovea)).tolist()
        if math.isfinite(x):
            fovea = x, y
            notes.append("the baseline has no fovea, so the later image's is used")
    if not scale and fovea and (later_scale := get_scale(later.analysis, later.metadata)):
        scale = later_scale * _compute_magnification(registration, fovea)
        notes.append("the baseline has no scale, so the later image's is used")
    return fovea, scale, notes


def _align_image(
    image: ComparisonInput, frame_box: Box, registration: Registration | None
) -> tuple[AlignedImage, np.ndarray]:
    """Resample `image` into the grid frame; also return the mask of its gradable retina there."""
    fov = image.analysis.fov
    map_to_image = registration.map_to_moving if registration else lambda points: points

    def warp_to_frame(array: np.ndarray, box: Box = (0, 0, *fov.shape[::-1])) -> np.ndarray:
        return warp_array(array, box, frame_box, (_FRAME_PX, _FRAME_PX), map_to_image)

    def warp_coverage(mask: np.ndarray) -> np.ndarray:
        # Fractional coverage keeps the area of a druse that is only a few pixels wide.
        return np.asarray(warp_to_frame(mask.view(np.uint8) * np.uint8(255)) / np.float32(255))

    if image.analysis.mask_source == "model":
        manual_mask = np.zeros((_FRAME_PX, _FRAME_PX), bool)
    elif image.analysis.mask_source == "reviewer" and image.model_mask is not None:
        manual_mask = warp_coverage(image.mask ^ image.model_mask) > 0
    else:
        manual_mask = np.ones((_FRAME_PX, _FRAME_PX), bool)
    green = warp_to_frame(image.thumbnail[..., 1].astype(np.float32), get_fov_box(fov))
    aligned = AlignedImage(green, warp_coverage(image.mask), manual_mask)
    return aligned, warp_to_frame(image.analysis.get_gradable_mask())


def _measure_areas(change: Change) -> dict[str, float]:
    stable, new, regressed, unconfirmed = (
        round(float(coverage.sum(dtype=float)) * (UM_PER_PX / 1000) ** 2, 5) for coverage in change
    )
    return {
        "baseline_area_mm2": round(stable + regressed, 5),
        "area_mm2": round(stable + new, 5),
        "area_change_mm2": round(new - regressed, 5),
        "new_area_mm2": new,
        "regressed_area_mm2": regressed,
        "unconfirmed_area_mm2": unconfirmed,
    }
