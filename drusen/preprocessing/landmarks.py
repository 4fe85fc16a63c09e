"""The fovea and the optic disc's centre, as plain values that need no torch."""

from collections.abc import Iterable
from dataclasses import dataclass

Point = tuple[float, float]


@dataclass(frozen=True)
class Landmarks:
    """Points (x, y) in the upright image's pixels; None for one that is unknown."""

    fovea: Point | None = None
    disc: Point | None = None


def to_point(values: Iterable[float] | None) -> Point | None:
    """Convert a pair of numbers, such as a JSON list or an array, to a `Point`."""
    if values is None:
        return None
    x, y = values
    return float(x), float(y)
