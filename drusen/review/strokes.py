"""The pixels under a brush stroke, a lasso or a click."""

from typing import NamedTuple

import cv2
import numpy as np

type Box = tuple[slice, slice]

_FRACTION_BITS = 4  # OpenCV draws at fixed-point coordinates.


class Region(NamedTuple):
    """A boolean array over `box`, the rows and columns of an image."""

    box: Box
    pixels: np.ndarray


def get_bounding_box(points: np.ndarray, margin: float, shape: tuple[int, ...]) -> Box:
    """The box of `points` `(N, 2)` as x, y, with `margin`; clipped to `shape`, but never empty."""
    size = np.array(shape[1::-1])
    start = np.clip(np.floor(points.min(0) - margin), 0, size - 1).astype(int)
    stop = np.clip(np.ceil(points.max(0) + margin) + 1, start + 1, size).astype(int)
    return slice(int(start[1]), int(stop[1])), slice(int(start[0]), int(stop[0]))


def get_origin(box: Box) -> np.ndarray:
    """The x and y of the first pixel of `box`."""
    return np.array([box[1].start, box[0].start])


def get_shape(box: Box) -> tuple[int, int]:
    """The height and width of `box`."""
    return box[0].stop - box[0].start, box[1].stop - box[1].start


def compute_stroke_distance(points: np.ndarray, box: Box) -> np.ndarray:
    """The distance of each pixel of `box` from the polyline `points`, in pixels."""
    canvas = np.ones(get_shape(box), np.uint8)
    vertices = np.round(points - get_origin(box)).astype(np.int32)
    # The repeated vertex makes a click a line of one pixel.
    cv2.polylines(canvas, [np.vstack([vertices, vertices[-1:]])], False, (0,))
    return cv2.distanceTransform(canvas, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def rasterize_stroke(points: np.ndarray, radius: float, shape: tuple[int, ...]) -> Region:
    """The pixels within `radius` of the part of the polyline `points` that is in the image."""
    box = get_bounding_box(points, radius, shape)
    return Region(box, compute_stroke_distance(points, box) <= radius)


def rasterize_polygon(points: np.ndarray, shape: tuple[int, ...]) -> Region:
    """The pixels inside the closed polygon `points`."""
    box = get_bounding_box(points, 0, shape)
    canvas = np.zeros(get_shape(box), np.uint8)
    vertices = np.round((points - get_origin(box)) * 2**_FRACTION_BITS).astype(np.int32)
    cv2.fillPoly(canvas, [vertices], (1,), shift=_FRACTION_BITS)
    return Region(box, canvas.view(bool))


def select_lesion(mask: np.ndarray, point: np.ndarray, tolerance: float) -> Region | None:
    """The connected component of `mask` nearest to `point`, if it is within `tolerance` pixels."""
    box = get_bounding_box(point[None], tolerance, mask.shape)
    candidates = np.argwhere(mask[box])[:, ::-1] + get_origin(box)
    distances = np.linalg.norm(candidates - point, axis=1)
    if not (distances <= tolerance).any():
        return None
    filled = mask.astype(np.uint8)
    start = candidates[distances.argmin()].tolist()
    left, top, width, height = cv2.floodFill(filled, None, start, (2,), flags=8)[3]
    box = slice(top, top + height), slice(left, left + width)
    return Region(box, filled[box] == 2)


def shift_region(region: Region, offset: np.ndarray) -> Region:
    """`region` moved by `offset`, an x and a y."""
    rows, columns = region.box
    x, y = offset.tolist()
    box = slice(rows.start + y, rows.stop + y), slice(columns.start + x, columns.stop + x)
    return Region(box, region.pixels)
