"""The ETDRS grid: circles of 1, 3 and 6 mm about the fovea, with the rings cut by diagonals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drusen.preprocessing.field_of_view import fill_polygon, get_pixel_size
from drusen.preprocessing.landmarks import Point
from drusen.preprocessing.occlusion import Occlusion, get_main_cause

QUADRANTS = ("superior", "nasal", "inferior", "temporal")
SUBFIELDS = ("central", *(f"{ring}_{part}" for ring in ("inner", "outer") for part in QUADRANTS))
OUTSIDE = len(SUBFIELDS)
RADII_UM = (500, 1500, 3000)
# Coverage is sampled on a square lattice of this many points across the grid.
_LATTICE_SIZE = 400


class Coverage(NamedTuple):
    """Counts of sample points in each of `SUBFIELDS`.

    Attributes:
        total: All points.
        occluded: Those in the field of view that cannot be graded.
        seen: Those in the field of view that can.
        occlusion_cause: The main cause of `occluded`, if there is any.
    """

    total: np.ndarray
    occluded: np.ndarray
    seen: np.ndarray
    occlusion_cause: str | None

    def get_seen_fraction(self, subfields: int | slice = slice(None)) -> float:
        """Return the gradable fraction of `subfields`, by default of the whole grid."""
        return float(self.seen[subfields].sum() / self.total[subfields].sum())

    def get_occluded_fraction(self, subfields: int | slice = slice(None)) -> float:
        """Return the occluded fraction of `subfields`, by default of the whole grid."""
        return float(self.occluded[subfields].sum() / self.total[subfields].sum())


@dataclass(frozen=True)
class Grid:
    """The grid on one image.

    Attributes:
        fovea: The centre, in the image's pixels.
        um_per_px: The square root of a pixel's area.
        nasal_is_right: True for a right eye, and where the laterality is unknown.
        pixel_aspect: A pixel's height divided by its width.
    """

    fovea: Point
    um_per_px: float
    nasal_is_right: bool = True
    pixel_aspect: float = 1.0

    @property
    def pixel_size_um(self) -> np.ndarray:
        """A pixel's width and height."""
        return self.um_per_px * get_pixel_size(self.pixel_aspect)

    def get_offsets_um(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's offset from the fovea, rightwards and downwards."""
        width_um, height_um = self.pixel_size_um
        return (x - self.fovea[0]) * width_um, (y - self.fovea[1]) * height_um

    def get_subfield_indices(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return each point's index in `SUBFIELDS`, or `OUTSIDE`."""
        right, down = self.get_offsets_um(x, y)
        nasal = right if self.nasal_is_right else -right
        ring = np.searchsorted(np.square(RADII_UM), right**2 + down**2)
        # Ties on a diagonal alternate by row, or the quadrants of a small grid would be unequal.
        tie_break = np.where(np.floor(y) % 2, 1e-6, -1e-6)
        is_vertical = np.abs(down) - np.abs(right) + tie_break > 0
        vertical_quadrant = np.where(down < 0, 0, 2)
        horizontal_quadrant = np.where(nasal > 0, 1, 3)
        quadrant = np.where(is_vertical, vertical_quadrant, horizontal_quadrant)
        ring_indices = 1 + len(QUADRANTS) * (ring - 1) + quadrant
        return np.select([ring == 0, ring < len(RADII_UM)], [0, ring_indices], OUTSIDE)

    def measure_coverage(self, outline: np.ndarray, occlusion: Occlusion | None = None) -> Coverage:
        """Measure how much of each subfield is inside the convex `outline` and not occluded."""
        step = 2 * RADII_UM[-1] / self.pixel_size_um / _LATTICE_SIZE
        origin = np.array(self.fovea) - step * (_LATTICE_SIZE - 1) / 2
        in_fov = fill_polygon((outline - origin) / step, (_LATTICE_SIZE, _LATTICE_SIZE))
        x = origin[0] + step[0] * np.arange(_LATTICE_SIZE)[None, :]
        y = origin[1] + step[1] * np.arange(_LATTICE_SIZE)[:, None]
        indices = self.get_subfield_indices(x, y)
        labels = occlusion.get_labels(x, y) if occlusion else np.zeros_like(indices)
        is_occluded = in_fov & (labels > 0) & (indices != OUTSIDE)
        return Coverage(
            total=count_per_subfield(indices.ravel()),
            occluded=count_per_subfield(indices[is_occluded]),
            seen=count_per_subfield(indices[in_fov & ~is_occluded]),
            occlusion_cause=get_main_cause(labels[is_occluded]) if is_occluded.any() else None,
        )


def count_per_subfield(indices: np.ndarray) -> np.ndarray:
    """Count the `indices` that fall in each of `SUBFIELDS`."""
    return np.bincount(indices, minlength=OUTSIDE)[:OUTSIDE]
