"""The field of view: the part of an image that shows the retina."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

# OpenCV draws at integer coordinates with this many fractional bits.
_FRACTIONAL_BITS = 4

Rectangle = tuple[int, int, int, int]  # Left, top, right and bottom; the last two are exclusive.


@dataclass(frozen=True, eq=False)
class FieldOfView:
    """A convex region of an image, less any text that is burnt into it.

    Attributes:
        outline: The convex polygon's vertices `(N, 2)`, as x and y in the image's pixels.
        diameter: In square pixels of the same area as the image's.
        shape: The image's height and width.
        pixel_aspect: The height of a pixel on the retina, divided by its width.
        is_isolated: The region holds only retina. Otherwise it may show a patient's name, and no
            picture of it may be written.
        has_second_field: The image holds another field of a similar size.
        text_boxes: Burnt-in text inside the polygon, which the masks exclude.
    """

    outline: np.ndarray
    diameter: float
    shape: tuple[int, int]
    pixel_aspect: float = 1.0
    is_isolated: bool = True
    has_second_field: bool = False
    text_boxes: tuple[Rectangle, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FieldOfView) and self.to_dict() == other.to_dict()

    @property
    def box(self) -> tuple[slice, slice]:
        """The rows and columns of the bounding box."""
        left, top = np.maximum(np.floor(self.outline.min(0)), 0).astype(int).tolist()
        right, bottom = (np.ceil(self.outline.max(0)) + 1).astype(int).tolist()
        return slice(top, min(bottom, self.shape[0])), slice(left, min(right, self.shape[1]))

    @property
    def box_size(self) -> np.ndarray:
        """The bounding box's width and height."""
        rows, columns = self.box
        return np.array([columns.stop - columns.start, rows.stop - rows.start])

    @property
    def pixel_size(self) -> np.ndarray:
        """A pixel's width and height, relative to a square pixel of the same area."""
        return get_pixel_size(self.pixel_aspect)

    @property
    def is_round(self) -> bool:
        """Whether it excludes its bounding box's corners, as a camera's aperture does."""
        return bool(self._draw_polygon((512, 512)).mean() < 0.97)

    def get_box_mask(self, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Return the boolean mask over `box`, at the box's own size or resampled to `shape`."""
        rows, columns = self.box
        mask = self._draw_polygon(shape[:2] if shape else tuple(self.box_size[::-1]))
        scale = mask.shape[::-1] / self.box_size
        for text_box in self.text_boxes:
            corners = (np.reshape(text_box, (2, 2)) - (columns.start, rows.start)) * scale
            left, top = np.floor(corners[0]).clip(0).astype(int)
            right, bottom = np.ceil(corners[1]).clip(0).astype(int)
            mask[top:bottom, left:right] = False
        return mask

    def get_full_mask(self) -> np.ndarray:
        """Return the boolean mask at the image's size."""
        full_mask = np.zeros(self.shape, bool)
        full_mask[self.box] = self.get_box_mask()
        return full_mask

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return vars(self) | {
            "outline": self.outline.tolist(),
            "diameter": float(self.diameter),
            "shape": [int(length) for length in self.shape],
            "text_boxes": [list(text_box) for text_box in self.text_boxes],
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> FieldOfView:
        """Invert `to_dict`. A field that `values` lacks takes its default."""
        converted: dict[str, Any] = {
            "outline": np.array(values["outline"], float),
            "shape": tuple(values["shape"]),
            "text_boxes": tuple(map(tuple, values.get("text_boxes", ()))),
        }
        return cls(**values | converted)

    def _draw_polygon(self, shape: tuple[int, ...]) -> np.ndarray:
        rows, columns = self.box
        origin = columns.start, rows.start
        return fill_polygon(
            (self.outline - origin + 0.5) * shape[::-1] / self.box_size - 0.5, shape
        )


def fill_polygon(vertices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a boolean mask of `shape` that is True inside a convex polygon of points (x, y)."""
    canvas = np.zeros(shape, np.uint8)
    fixed_point = np.round(vertices * 2**_FRACTIONAL_BITS).astype(np.int32)
    cv2.fillConvexPoly(canvas, fixed_point, (1,), shift=_FRACTIONAL_BITS)
    return canvas.view(bool)


def get_pixel_size(pixel_aspect: float) -> np.ndarray:
    """Return the width and height of a pixel of area 1 whose height / width is `pixel_aspect`."""
    return np.array([pixel_aspect**-0.5, pixel_aspect**0.5])


def make_full_frame_fov(shape: tuple[int, ...], pixel_aspect: float = 1.0) -> FieldOfView:
    """Return the field of view of an image of `shape` that has no background."""
    height, width = shape[:2]
    corners = np.array([(0, 0), (width, 0), (width, height), (0, height)]) - 0.5
    diagonal = math.hypot(*get_pixel_size(pixel_aspect) * (width, height))
    return FieldOfView(corners, diagonal, (height, width), pixel_aspect)


def is_inverted(lesion_px: int, fov: FieldOfView) -> bool:
    """Return whether a mask with `lesion_px` pixels covers more of `fov` than lesions could."""
    return bool(lesion_px >= 0.6 * np.count_nonzero(fov.get_box_mask()))
