"""The repeatability limit: a change in area that images of an unchanged eye rarely exceed.

`python -m benchmarks.change` fits the first two constants for the bundled model, and checks them.
"""

import math

FLOOR_MM2 = 0.056
AREA_FRACTION = 0.08
UNCONFIRMED_FRACTION = 0.5


def compute_repeatability_limit(
    area_mm2: float,
    unconfirmed_area_mm2: float = 0.0,
    floor_mm2: float = FLOOR_MM2,
    area_fraction: float = AREA_FRACTION,
) -> float:
    """Return a pair's limit in mm², as the root sum of squares of three independent errors.

    Args:
        area_mm2: The smaller of the two drusen areas. Focus and contrast err in proportion to it.
        unconfirmed_area_mm2: The area in which the masks differ although the images do not. Where
            a model is that inconsistent, it also marks reflections that only one image has.
        floor_mm2: The limit for an eye without drusen.
        area_fraction: The weight of `area_mm2`.
    """
    return math.hypot(
        floor_mm2, area_fraction * area_mm2, UNCONFIRMED_FRACTION * unconfirmed_area_mm2
    )
