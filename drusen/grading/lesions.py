"""Separation of a mask into drusen, and their widths."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt, value_indices
from skimage.morphology import local_maxima, reconstruction
from skimage.segmentation import watershed

from drusen.preprocessing.field_of_view import get_pixel_size

SIZE_CLASSES = {"small": 0, "medium": 63, "large": 125}  # Each class's minimum width in µm.
# Two drusen are separate if the neck between them is narrower than both by this log ratio.
_NECK_LOG_RATIO = 0.17
# Added to each distance, so that the staircase of a pixelated boundary is not taken for a neck.
_DISTANCE_OFFSET_PX = 3
# Seeds are searched at half resolution in a region whose bounding box has more pixels than this.
_LARGE_REGION_PX = 400**2
# An edit changes few regions, so the others' results are cached. An entry's memory grows
# with the region's area, not with its bounding box, so the area is what is limited.
_MAX_CACHED_AREA_PX = 1000**2


class Druse(NamedTuple):
    """A druse's pixel coordinates, and the diameter of its largest inscribed circle."""

    x: np.ndarray
    y: np.ndarray
    width_px: float


def get_size_class(width_um: float) -> str:
    """Return `small`, `medium` or `large`."""
    return [name for name, min_width in SIZE_CLASSES.items() if width_um >= min_width][-1]


def separate_lesions(mask: np.ndarray, pixel_aspect: float = 1.0) -> Iterator[Druse]:
    """Yield every druse in a boolean mask, splitting those that touch at their necks.

    Where `pixel_aspect` (height / width) is not 1, widths are in square pixels of equal area.
    """
    for region, left, top in _find_regions(mask):
        is_cached = np.count_nonzero(region) <= _MAX_CACHED_AREA_PX
        analyze = _analyze_region_cached if is_cached else _analyze_region
        for x, y, width_px in analyze(np.packbits(region).tobytes(), region.shape, pixel_aspect):
            yield Druse(x + left, y + top, width_px)


def _find_regions(mask: np.ndarray) -> Iterator[tuple[np.ndarray, int, int]]:
    """Yield each 8-connected region with a margin of one pixel, and the x and y of its corner."""
    pixels = np.ascontiguousarray(mask).view(np.uint8)
    contours, hierarchy = cv2.findContours(pixels, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    outer = [contour for index, contour in enumerate(contours) if hierarchy[0, index, 3] < 0]
    for contour in sorted(outer, key=lambda contour: contour[0, 0, ::-1].tolist()):
        x, y, width, height = cv2.boundingRect(contour)
        box = cv2.copyMakeBorder(
            pixels[y : y + height, x : x + width], 1, 1, 1, 1, cv2.BORDER_CONSTANT
        )
        # The box may hold parts of other regions too.
        seed = contour[0, 0] - (x - 1, y - 1)
        cv2.floodFill(box, None, seed.tolist(), (2,), flags=8)
        yield box == 2, x - 1, y - 1


def _analyze_region(bits: bytes, shape: tuple[int, int], pixel_aspect: float) -> tuple[Druse, ...]:
    """Return the drusen of one region, given as packed `bits` so that the result can be cached."""
    pixels = np.unpackbits(np.frombuffer(bits, np.uint8), count=math.prod(shape))
    region = pixels.reshape(shape).view(bool)
    distance, radius = _compute_distances(region, pixel_aspect)
    is_round = np.count_nonzero(region) < 1.1 * math.pi * radius.max() ** 2
    segments = region if is_round or _has_one_peak(distance) else _split_region(region, distance)
    return tuple(
        Druse(
            columns.astype(np.int32),
            rows.astype(np.int32),
            _estimate_width(2 * float(radius[rows, columns].max()), len(rows), pixel_aspect),
        )
        for rows, columns in value_indices(segments.astype(np.int32), ignore_value=0).values()
    )


_analyze_region_cached = functools.lru_cache(maxsize=2048)(_analyze_region)


def compute_equivalent_diameter(area: float) -> float:
    """Return the diameter of a circle of `area`."""
    return 2 * math.sqrt(area / math.pi)


def _estimate_width(inscribed_diameter: float, area: int, pixel_aspect: float) -> float:
    equivalent = compute_equivalent_diameter(area)
    # A round druse's area gives its width with sub-pixel precision. For any other shape, the
    # inscribed circle extends to the centres of the background pixels, just beyond the boundary.
    tolerance = 0.5 if pixel_aspect == 1 else 0.9  # A non-square lattice locates it less exactly.
    return equivalent if equivalent < inscribed_diameter + tolerance else inscribed_diameter - 0.6


def _compute_distances(region: np.ndarray, pixel_aspect: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance to the background from each pixel's centre, and its maximum in it."""
    lattice = np.ones((2 * region.shape[0] - 1, 2 * region.shape[1] - 1), np.uint8)
    lattice[::2, ::2] = region
    if pixel_aspect == 1:  # OpenCV is faster, but takes only square pixels.
        distance = cv2.distanceTransform(lattice, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    else:
        distance = distance_transform_edt(lattice, get_pixel_size(pixel_aspect)[::-1])
    return distance[::2, ::2] / 2, cv2.dilate(distance, np.ones((3, 3)))[::2, ::2] / 2 * region


def _has_one_peak(distance: np.ndarray) -> bool:
    """Return whether all local maxima are connected above the neck level: a fast common case."""
    peaks = np.sort(distance[(distance == cv2.dilate(distance, np.ones((3, 3)))) & (distance > 0)])
    neck = (peaks[-2:][0] + _DISTANCE_OFFSET_PX) * math.exp(-_NECK_LOG_RATIO) - _DISTANCE_OFFSET_PX
    above_neck = (distance > max(neck, 0)).view(np.uint8)
    return bool(peaks[0] > neck and cv2.connectedComponents(above_neck)[0] == 2)


def _split_region(region: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Label the region by a watershed from the h-maxima of its log distance transform."""
    subsample = (slice(None, None, 2 if region.size > _LARGE_REGION_PX else 1),) * 2
    log_distance = np.log(distance[subsample] + _DISTANCE_OFFSET_PX)
    suppressed = reconstruction(log_distance - _NECK_LOG_RATIO, log_distance)
    peaks = local_maxima(suppressed) & region[subsample]
    seeds = np.zeros(region.shape, np.int32)
    label_count, seeds[subsample] = cv2.connectedComponents(peaks.view(np.uint8))
    return region if label_count < 3 else np.asarray(watershed(-distance, seeds, 2, mask=region))
