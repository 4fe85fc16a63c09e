"""patients.csv: both eyes' stages and the AREDS simplified scale, for each patient and visit."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from drusen.errors import DrusenError
from drusen.grading.areds import compute_drusen_points, compute_simplified_score, get_worse_stage
from drusen.io.tables import parse_boolean
from drusen.study.measurement import OTHER_LESION_THRESHOLD
from drusen.study.visits.labels import normalise_label
from drusen.study.visits.order import VisitOrder, get_cell_text

PATIENT_COLUMNS = (
    *("patient", "visit", "od_stage", "os_stage", "worse_stage"),
    *("areds_simplified_min", "areds_simplified", "message", "od_image", "os_image"),
)

type Row = Mapping[str, Any]


def build_patient_rows(rows: Sequence[Row], changes: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """Yield a row for each patient and visit in `rows`, with a patient's visits in order."""
    patients: dict[str, list[tuple[str, Row]]] = defaultdict(list)
    for row in rows:
        if patient := get_cell_text(row, "patient"):
            patients[patient.casefold()].append((get_cell_text(row, "visit"), row))
    order = VisitOrder({label for images in patients.values() for label, _ in images})
    unregistered_images = {change["image"] for change in changes if change["status"] != "ok"}
    for images in patients.values():
        positions = order.sort_labels(label for label, _ in images)
        visits: dict[tuple[float, str], list[Row]] = defaultdict(list)
        for label, row in images:
            position = positions.get(label)
            visits[(position.rank, "") if position else (math.inf, normalise_label(label))].append(
                row
            )
        for key in sorted(visits):
            yield _summarise_visit(visits[key], unregistered_images)


def _summarise_visit(rows: Sequence[Row], unregistered_images: set[str]) -> dict[str, Any]:
    summary = {name: rows[0].get(name) for name in ("patient", "visit")}
    stages, pigments = [], []
    notes: list[str] = []
    for eye in "OD", "OS":
        eye_rows = [row for row in rows if row.get("eye") == eye]
        staged_rows = [row for row in eye_rows if row.get("drusen_stage_min")]
        best = max(staged_rows, key=_get_reliability) if staged_rows else {}
        stages.append(best.get("drusen_stage_min"))
        pigments.append(_read_finding(eye_rows, "pigment", notes))
        summary |= {f"{eye.lower()}_stage": stages[-1], f"{eye.lower()}_image": best.get("image")}
        if not best:
            notes.append(
                f"{eye} is not staged" if eye_rows else f"no image is known to be of {eye}"
            )
        elif best.get("status") == "partial":
            notes.append(f"{eye} is staged from a partial result")
        if best.get("image") in unregistered_images:
            notes.append(f"{eye} is unregistered in changes.csv")
        if _read_finding(eye_rows, "late_amd", notes):
            notes.append(f"{eye} has late AMD, which the stages and the scale do not include")
        elif (best.get("other_lesion_score") or 0) >= OTHER_LESION_THRESHOLD:
            notes.append(f"{eye} may show a scar, bleeding or atrophy, so late AMD is not excluded")
    return summary | {
        "worse_stage": get_worse_stage(*stages),
        "areds_simplified_min": compute_drusen_points(*stages),
        "areds_simplified": compute_simplified_score(stages[0], stages[1], *pigments),
        "message": "; ".join(notes),
    }


def _get_reliability(row: Row) -> tuple[bool, bool, bool, float]:
    """Return the sort key among images of one eye and visit. Their worst stage would be biased."""
    return (
        row.get("review_status") == "accepted",
        row.get("mask_source") != "model",
        row.get("status") == "ok",
        row.get("grid_seen_fraction") or 0,
    )


def _read_finding(rows: Sequence[Row], column: str, notes: list[str]) -> bool | None:
    """Return whether any of an eye's images has a finding, or None if none was graded for it."""
    findings = []
    for row in rows:
        if row.get("review_status") != "rejected" and (text := get_cell_text(row, column)):
            try:
                findings.append(bool(parse_boolean(text, column)))
            except DrusenError as error:
                notes.append(f"{row['eye']}: {error}")
                return None
    return any(findings) if findings else None
