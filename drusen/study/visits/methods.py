"""methods.md: the version, model, scale, exclusions and counts of one study, for a paper."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from drusen.grading.grade import MIN_SEEN_FRACTION
from drusen.grading.scale import DISC_TO_FOVEA_UM
from drusen.grading.stage import MIN_AMD_SCORE, STAGES
from drusen.study.visits.order import get_cell_text
from drusen.study.visits.patients import Row
from drusen.study.visits.repeatability import compute_repeatability_limit
from drusen.version import __version__

_MASK_SOURCES = {
    "model": "the model",
    "user": "supplied by the user",
    "reviewer": "corrected by a reviewer",
}
_MODEL_STAGE_RULE = (
    "A model's mask was staged as early or intermediate AMD only if two drusen reached that size "
    f"and its drusen score was at least {MIN_AMD_SCORE}. A person's mask was staged by its widest "
    "druse."
)
_SCALE_SOURCES = {
    "landmarks": f"the disc-to-fovea distance, taken as {DISC_TO_FOVEA_UM / 1000} mm "
    "(Jonas et al. 2015)",
    "manifest": "the manifest",
    "flag": "one value for the batch",
    "dicom": "the DICOM header",
    "baseline": "the eye's baseline, through registration",
}


def render_methods(rows: Sequence[Row], changes: Sequence[Row], patients: Sequence[Row]) -> str:
    """Return the Markdown text for the rows of results.csv, changes.csv and patients.csv."""
    measured = [row for row in rows if row.get("status") in ("ok", "partial")]
    sections = [
        "# Methods",
        f"Written by drusen {__version__}, and rewritten whenever the study changes.",
        *_describe_images(rows, measured),
        *_describe_segmentation(measured),
        *_describe_grading(measured),
        *(_describe_changes(changes) if changes else ()),
        *(_describe_patients(patients) if patients else ()),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _format_counts(heading: str, counts: Mapping[str, int], unit: str = "images") -> str:
    if not counts:
        return ""
    lines = [f"| {name.replace('|', '/')} | {count} |" for name, count in counts.items()]
    return "\n".join([f"| {heading} | {unit} |", "| --- | ---: |", *lines])


def _count_cells(rows: Iterable[Row], column: str, names: Mapping[str, str]) -> dict[str, int]:
    counts = Counter(value for row in rows if (value := row.get(column)))
    return {names.get(value, value): count for value, count in counts.most_common()}


def _describe_images(rows: Sequence[Row], measured: Sequence[Row]) -> list[str]:
    eyes = {(get_cell_text(row, "patient").casefold(), row.get("eye")) for row in rows}
    eyes = {(patient, eye) for patient, eye in eyes if patient}
    counts = {"images": len(rows), "images measured": len(measured)}
    counts["of those, measured in part"] = sum(row["status"] == "partial" for row in measured)
    counts["images excluded"] = len(rows) - len(measured)
    if eyes:
        counts["patients"] = len({patient for patient, _ in eyes})
        counts["eyes"] = sum(eye is not None for _, eye in eyes)
    exclusions = Counter(filter(None, map(_get_exclusion, rows)))
    return [
        "## Images and exclusions",
        _format_counts("study", counts, "count"),
        _format_counts("exclusion", dict(exclusions.most_common())),
    ]


def _get_exclusion(row: Row) -> str | None:
    if row.get("review_status") == "rejected":
        return "rejected in review"
    if row.get("status") == "ungradable":
        # Numbers would make a separate cause of each image.
        return "ungradable: " + re.sub(r"\d+(\.\d+)?", "N", row.get("message") or "")
    return "error in the file or its metadata" if row.get("status") == "error" else None


def _describe_segmentation(measured: Sequence[Row]) -> list[str]:
    models = Counter(
        f"`{row.get('model_id')}`, for {row.get('target')}, in drusen {row.get('version')}"
        for row in measured
    )
    accepted_count = sum(row.get("review_status") == "accepted" for row in measured)
    return [
        "## Segmentation",
        _format_counts("model", models),
        _format_counts("mask", _count_cells(measured, "mask_source", _MASK_SOURCES)),
        f"A reviewer accepted {accepted_count} of the {len(measured)} measured images.",
    ]


def _describe_grading(measured: Sequence[Row]) -> list[str]:
    scales = [row["um_per_px"] for row in measured if row.get("um_per_px")]
    if not scales:
        return ["## Scale and grading", "No image has a scale, so none was graded."]
    stages = Counter(row.get("drusen_stage_min") for row in measured)
    stage_counts = {stage: stages[stage] for stage in STAGES} | {"not staged": stages[None]}
    return [
        "## Scale and grading",
        f"The median scale was {statistics.median(scales):.3g} µm per pixel "
        f"(range {min(scales):.3g} to {max(scales):.3g}).",
        _format_counts("scale", _count_cells(measured, "scale_source", _SCALE_SOURCES)),
        "Drusen were measured in the ETDRS grid: circles of 1, 3 and 6 mm diameter about the "
        f"fovea. A subfield was reported if at least {MIN_SEEN_FRACTION:.0%} of it was gradable. "
        "By its largest inscribed circle, a druse was small (under 63 µm), medium (under 125 µm) "
        "or large. The stage follows the Beckman classification (Ferris et al. 2013), from the "
        "drusen within 3 mm of the fovea. It is a lower bound, since it omits pigment "
        "abnormalities and late AMD, and it is meant for people over 55.",
        _MODEL_STAGE_RULE if any(row.get("mask_source") == "model" for row in measured) else "",
        _format_counts("stage", stage_counts),
    ]


def _describe_changes(changes: Sequence[Row]) -> list[str]:
    registered = [row for row in changes if row["status"] == "ok"]
    errors = [error for row in registered if (error := row["registration_error_um"]) is not None]
    exceeding = [row["area_change_mm2"] for row in registered if row["exceeds_repeatability"]]
    counts = {
        "registered": len(registered),
        "unregistered, and excluded": len(changes) - len(registered),
        "increase beyond the limit": sum(change > 0 for change in exceeding),
        "decrease beyond the limit": sum(change < 0 for change in exceeding),
    }
    error_text = ""
    if errors:
        error_text = f" The median error of held-out points was {statistics.median(errors):.0f} µm."
    return [
        "## Change between visits",
        "Each later image was registered to its eye's first gradable image by a quadratic "
        f"transform fitted to vessel points.{error_text} Areas were compared in the part of the "
        "baseline's grid that both images showed. A difference between a model's masks counted "
        "as change only where the aligned images confirmed it; a person's masks and corrections "
        "were compared as drawn. The repeatability limit, fitted for the bundled model on repeat "
        f"images of unchanged eyes, was {compute_repeatability_limit(0):.2g} mm² without drusen "
        f"and {compute_repeatability_limit(1):.2g} mm² at an area of 1 mm², and was raised "
        "for a pair whose masks differed where its images did not.",
        _format_counts("comparison", counts, "pairs"),
    ]


def _describe_patients(patients: Sequence[Row]) -> list[str]:
    counts = {"all": len(patients)} | {
        name: sum(row[column] is not None for row in patients)
        for name, column in (
            ("both eyes staged", "areds_simplified_min"),
            ("pigment also graded in both eyes", "areds_simplified"),
        )
    }
    return [
        "## Patients",
        "On the AREDS simplified scale (Ferris et al. 2005), each eye scored 1 for a large druse "
        "and 1 for a pigment abnormality; without large drusen, medium drusen in both eyes scored "
        "1. The score from drusen alone is a lower bound.",
        _format_counts("patients' visits", counts, "count"),
    ]
