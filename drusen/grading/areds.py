"""A patient's severity from the stages of both eyes: the AREDS simplified scale.

The scale is that of AREDS Report 18 (Ferris et al. 2005).
"""

from drusen.grading.stage import STAGES


def get_worse_stage(od_stage: str | None, os_stage: str | None) -> str | None:
    """Return the higher of two `STAGES`. Where only one eye is staged, return its stage."""
    return max(filter(None, (od_stage, os_stage)), key=STAGES.index, default=None)


def compute_drusen_points(od_stage: str | None, os_stage: str | None) -> int | None:
    """Return the scale's points for drusen, from 0 to 2, or None unless both eyes are staged.

    Each eye with a large druse scores 1. Without any, medium drusen in both eyes score 1.
    """
    if od_stage is None or os_stage is None:
        return None
    stages = od_stage, os_stage
    return stages.count("intermediate") or int(stages == ("early", "early"))


def compute_simplified_score(
    od_stage: str | None, os_stage: str | None, od_pigment: bool | None, os_pigment: bool | None
) -> int | None:
    """Return the full score, from 0 to 4, or None if an eye lacks a stage or a pigment grade.

    Each eye with a pigment abnormality adds 1 to `compute_drusen_points`.
    """
    drusen_points = compute_drusen_points(od_stage, os_stage)
    if drusen_points is None or od_pigment is None or os_pigment is None:
        return None
    return drusen_points + od_pigment + os_pigment
