"""The ETDRS measures and the stage of one eye."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from drusen.errors import require
from drusen.grading.grid import OUTSIDE, QUADRANTS, SUBFIELDS, Coverage, Grid, count_per_subfield
from drusen.grading.lesions import (
    SIZE_CLASSES,
    Druse,
    compute_equivalent_diameter,
    get_size_class,
    separate_lesions,
)
from drusen.grading.scale import check_laterality
from drusen.grading.stage import AMD_STAGES, StageRule
from drusen.preprocessing.field_of_view import make_full_frame_fov
from drusen.preprocessing.landmarks import Point
from drusen.preprocessing.occlusion import Occlusion

MIN_SEEN_FRACTION = 0.9
MEASURES = (
    *(f"{p}_{m}" for p in ("grid", *SUBFIELDS) for m in ("area_mm2", "count", "seen_fraction")),
    *(f"{size}_count" for size in SIZE_CLASSES),
    *("largest_um", "drusen_stage_min"),
)
LESION_COLUMNS = (
    *("x_px", "y_px", "area_um2", "width_um", "equivalent_diameter_um"),
    *("size_class", "subfield", "fovea_distance_um"),
)
# A size class is resolved when its largest drusen are two pixels wide.
_MAX_RESOLUTION_UM = {
    "small": SIZE_CLASSES["medium"] / 2,
    "medium": SIZE_CLASSES["large"] / 2,
    "large": SIZE_CLASSES["large"],
}
# The central subfield and the inner ring: the 3 mm circle.
_CENTRAL_MACULA = slice(1 + len(QUADRANTS))
# `none` and `ageing` deny AMD, so they need this fraction of the grid beside the central macula.
_MIN_SEEN_FRACTION_TO_EXCLUDE_AMD = 0.75


@dataclass
class Grading:
    """The measures of one eye.

    Attributes:
        measures: By the names in `MEASURES`; None for what was not measured.
        lesions: The `LESION_COLUMNS` of each druse in the mask.
        notes: Why something was not measured.
        is_macula_occluded: The central macula is in the image, but too little of it is gradable.
    """

    measures: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(MEASURES))
    lesions: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_macula_occluded: bool = False


def grade(
    mask: np.ndarray,
    um_per_px: float | None,
    fovea: Point | None,
    eye: str | None,
    outline: np.ndarray | None = None,
    resolution_um: float | None = None,
    *,
    pixel_aspect: float = 1.0,
    occlusion: Occlusion | None = None,
    stage_rule: StageRule | None = None,
) -> Grading:
    """Measure a mask. Without `um_per_px` or `fovea`, only the lesions are described.

    Args:
        mask: `(H, W)`; drusen are not 0.
        um_per_px: The scale: the square root of a pixel's area.
        fovea: x and y in pixels.
        eye: `OD` if the disc lies right of the fovea, `OS` if left. Without it, the nasal and
            temporal subfields are not measured.
        outline: The field of view, as the points (x, y) of a convex polygon; by default the frame.
        resolution_um: The finest detail in the mask, if that is coarser than a pixel.
        pixel_aspect: A pixel's height divided by its width.
        occlusion: The parts of the field of view that cannot be graded.
        stage_rule: Which drusen set the stage; by default the widest.
    """
    require(np.ndim(mask) == 2, f"mask must have shape (height, width), got {np.shape(mask)}")
    is_scale_valid = um_per_px is None or 0 < um_per_px < math.inf
    require(is_scale_valid, f"um_per_px must be over 0, got {um_per_px}")
    require(0 < pixel_aspect < math.inf, f"pixel_aspect must be over 0, got {pixel_aspect}")
    check_laterality(eye)
    mask = np.ascontiguousarray(mask, bool)
    drusen = list(separate_lesions(mask, pixel_aspect))
    grading = Grading(lesions=[_describe_lesion(druse, um_per_px) for druse in drusen])
    if fovea is None or um_per_px is None:
        return grading

    grid = Grid(fovea, um_per_px, eye != "OS", pixel_aspect)
    names = _get_subfield_names(has_laterality=eye is not None)
    counts = count_per_subfield(_locate_lesions(grading.lesions, grid, names))
    areas = _measure_areas_mm2(drusen, grid)
    if outline is None:
        outline = make_full_frame_fov(mask.shape).outline
    coverage = grid.measure_coverage(outline, occlusion)
    measures = grading.measures
    for index, name in enumerate(names[:OUTSIDE]):
        if not name:
            continue
        seen_fraction = coverage.get_seen_fraction(index)
        measures[f"{name}_seen_fraction"] = round(seen_fraction, 4)
        if seen_fraction >= MIN_SEEN_FRACTION:
            measures[f"{name}_area_mm2"] = float(areas[index])
            measures[f"{name}_count"] = int(counts[index])
    _add_coverage(grading, coverage)
    if coverage.seen.any():
        measures |= {"grid_area_mm2": float(areas.sum()), "grid_count": int(counts.sum())}
        widths = [row["width_um"] for row in grading.lesions if row["subfield"] != "outside"]
        resolved_classes = _add_size_counts(grading, widths, resolution_um or um_per_px)
        stage_rule = stage_rule or StageRule()
        stage = stage_rule.get_stage(widths)
        if _is_stage_supported(stage, resolved_classes, coverage):
            measures["drusen_stage_min"] = stage
            grading.notes += filter(None, [stage_rule.describe_exclusion(widths)])
    return grading


def _describe_lesion(druse: Druse, um_per_px: float | None) -> dict[str, Any]:
    lesion: dict[str, Any] = dict.fromkeys(LESION_COLUMNS)
    lesion |= {"x_px": float(druse.x.mean()), "y_px": float(druse.y.mean())}
    if um_per_px:
        area = len(druse.x) * um_per_px**2
        width = druse.width_px * um_per_px
        lesion |= {"area_um2": area, "width_um": width, "size_class": get_size_class(width)}
        lesion["equivalent_diameter_um"] = compute_equivalent_diameter(area)
    return lesion


def _get_subfield_names(has_laterality: bool) -> list[str | None]:
    """Return the name for each index. Nasal and temporal have none without the laterality."""
    return [
        name if has_laterality or not name.endswith(("nasal", "temporal")) else None
        for name in (*SUBFIELDS, "outside")
    ]


def _locate_lesions(
    lesions: list[dict[str, Any]], grid: Grid, names: list[str | None]
) -> np.ndarray:
    """Set each lesion's `subfield` and `fovea_distance_um` by its centroid; return the indices."""
    x, y = (np.array([lesion[key] for lesion in lesions]) for key in ("x_px", "y_px"))
    indices = grid.get_subfield_indices(x, y)
    distances = np.hypot(*grid.get_offsets_um(x, y))
    for lesion, index, distance in zip(lesions, indices, distances.tolist(), strict=True):
        lesion |= {"subfield": names[index], "fovea_distance_um": distance}
    return indices


def _measure_areas_mm2(drusen: list[Druse], grid: Grid) -> np.ndarray:
    """Return each subfield's area by the pixel, so that a druse on a border is divided."""
    x = np.concatenate([[], *(druse.x for druse in drusen)])
    y = np.concatenate([[], *(druse.y for druse in drusen)])
    pixel_area_mm2 = (grid.um_per_px / 1000) ** 2
    return np.asarray(count_per_subfield(grid.get_subfield_indices(x, y)) * pixel_area_mm2)


def _add_coverage(grading: Grading, coverage: Coverage) -> None:
    """Set `grid_seen_fraction` and `is_macula_occluded`, and note why part was not seen."""
    seen_fraction = coverage.get_seen_fraction()
    occluded_fraction = coverage.get_occluded_fraction()
    grading.measures["grid_seen_fraction"] = round(seen_fraction, 4)
    grading.is_macula_occluded = (
        coverage.get_occluded_fraction(_CENTRAL_MACULA) > 1 - MIN_SEEN_FRACTION
        or coverage.get_occluded_fraction(0) > 0.5
    )
    if grading.is_macula_occluded:
        grading.notes.append(f"the macula is hidden by {coverage.occlusion_cause}")
    if seen_fraction >= MIN_SEEN_FRACTION:
        return
    percent = math.floor(100 * seen_fraction)
    if occluded_fraction < 0.01:
        grading.notes.append(f"only {percent}% of the grid is in the image")
    else:
        grading.notes.append(
            f"only {percent}% of the grid can be graded: "
            f"{occluded_fraction:.0%} is hidden by {coverage.occlusion_cause}"
        )


def _add_size_counts(grading: Grading, widths: list[float], resolution_um: float) -> list[str]:
    """Set `largest_um` and the count of each resolved size class; return those classes."""
    classes = [get_size_class(width) for width in widths]
    resolved = [size for size in SIZE_CLASSES if resolution_um <= _MAX_RESOLUTION_UM[size]]
    grading.measures |= {f"{size}_count": classes.count(size) for size in resolved}
    grading.measures["largest_um"] = max(widths, default=None)
    if unresolved := [size for size in SIZE_CLASSES if size not in resolved]:
        grading.notes.append(
            f"{', '.join(unresolved)} drusen are not resolved at {resolution_um:.0f} micrometres"
        )
    return resolved


def _is_stage_supported(stage: str, resolved_classes: list[str], coverage: Coverage) -> bool:
    """Return whether `stage` is a valid lower bound, and no false reassurance."""
    if ("large" if stage == "intermediate" else "medium") not in resolved_classes:
        return False
    is_macula_seen = (
        coverage.get_seen_fraction(0) >= 0.5
        and coverage.get_seen_fraction(_CENTRAL_MACULA) >= MIN_SEEN_FRACTION
        and coverage.get_seen_fraction() >= _MIN_SEEN_FRACTION_TO_EXCLUDE_AMD
    )
    return is_macula_seen or stage in AMD_STAGES
