"""`review_priority`: an estimate of the probability that a grader would change a row's stage."""

from collections.abc import Mapping
from typing import Any

AMD_STAGES = ("early", "intermediate")
# Prior probabilities of an error, for the evidence that has no score of its own.
_WITHOUT_SCORE = 0.3
_PARTIAL = 0.1
_UNSTAGED = 0.2
_SINGLE_DRUSE = 0.3


def compute_review_priority(row: Mapping[str, Any]) -> float:
    """From 0 to 1, for a row of results.csv with numbers as numbers and None for empty cells.

    Each source of doubt gives a probability that the stage is wrong, and they are combined as
    independent events. A row that could not be read, or that is signed off, has priority 0.
    """
    if row.get("status") == "error" or row.get("review_status") in ("accepted", "rejected"):
        return 0.0
    stage = row.get("drusen_stage_min")
    if not stage:
        return _UNSTAGED
    has_amd = stage in AMD_STAGES
    score = row.get("drusen_score")
    doubts = [_WITHOUT_SCORE if score is None else abs(has_amd - score)]
    # Beside a scar or a haemorrhage, marks are often not drusen, and late AMD is not excluded.
    doubts.append((row.get("other_lesion_score") or 0) / 2)
    if has_amd:
        druse_count = (row.get("medium_count") or 0) + (row.get("large_count") or 0)
        doubts.append(_SINGLE_DRUSE / max(druse_count, 1))
    if row.get("status") != "ok":
        doubts.append(_PARTIAL)
    probability_right = 1.0
    for doubt in doubts:
        probability_right *= 1 - doubt
    return round(1 - probability_right, 4)
