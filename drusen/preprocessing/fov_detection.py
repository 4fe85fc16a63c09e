"""Detection of the field of view, in a camera's file, on a page or in a screenshot.

The search tries these in turn, until one gives a round region that holds only retina:

1. The largest region that differs from the colour of the image's corners.
2. The same search inside that region, which may be a photograph's rectangle on a page.
3. The regions that differ from every plain colour in the image, as in a viewer's window.

Each region is clipped to the aperture that its contour fits, and cut at any panel's border.
"""

import math
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np

from drusen.errors import UngradableError
from drusen.preprocessing.burnt_in_text import find_text_boxes
from drusen.preprocessing.field_of_view import (
    FieldOfView,
    fill_polygon,
    get_pixel_size,
    make_full_frame_fov,
)
from drusen.preprocessing.panels import cut_at_borders, find_plain_pixels, find_reddish_pixels
from drusen.preprocessing.regions import (
    Region,
    find_contours,
    find_region_among_panels,
    find_region_by_corners,
    get_corner_colour,
    is_roundish,
)
from drusen.preprocessing.resample import get_channel_max

_SEARCH_PX = 512
_MAX_NESTING_DEPTH = 2


def find_fov(rgb: np.ndarray, pixel_aspect: float | None = None) -> FieldOfView:
    """Find the field of view of an 8-bit RGB image.

    Args:
        rgb: `(H, W, 3)`.
        pixel_aspect: A pixel's height / width, if the file's header gives it. An elliptical field
            is otherwise taken for a circular one in non-square pixels.

    Raises:
        UngradableError: The image is blank, or has no field of view.
    """
    fov = _search_fov(rgb, pixel_aspect)
    if max(fov.shape) > max(_SEARCH_PX, 2.2 * fov.box_size.max()):
        # The outline of a small field is coarse at the stride of the whole image.
        refined = _search_inside(rgb, fov, int(0.08 * fov.box_size.max()), pixel_aspect, 1)
        if refined and math.isclose(refined.diameter, fov.diameter, rel_tol=0.08):
            fov = refined
    text_boxes = find_text_boxes(rgb, fov)
    return replace(
        fov,
        text_boxes=text_boxes,
        # Without an aperture, text suggests that the region is not only retina.
        is_isolated=fov.is_isolated and (not text_boxes or fov.is_round),
        has_second_field=_has_second_field(rgb, fov),
    )


def find_isolated_fov(rgb: np.ndarray) -> FieldOfView | None:
    """Return the field of view of an ungradable image, if a picture of it may be written.

    It must be round as well as isolated, since such an image may be a scanned form.
    """
    try:
        fov = find_fov(rgb)
    except UngradableError:
        return None
    return fov if fov.is_round and fov.is_isolated else None


def _subsample(rgb: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """Return a denoised image with no side over `size`, and its stride."""
    stride = math.ceil(max(rgb.shape[:2]) / size)
    subsampled = np.ascontiguousarray(rgb[::stride, ::stride])
    return cv2.medianBlur(subsampled, 3), stride


def _search_fov(rgb: np.ndarray, pixel_aspect: float | None, depth: int = 0) -> FieldOfView:
    small, stride = _subsample(rgb, _SEARCH_PX)
    if max(np.ptp(channel) for channel in cv2.split(small)) < 8:
        raise UngradableError("the image is blank")
    background = get_corner_colour(small)
    fov = inner = None
    if region := find_region_by_corners(small, background):
        fov = _make_fov(region, small, stride, rgb.shape, pixel_aspect)
        if region.aperture or (fov.is_isolated and is_roundish(region.contour)):
            return fov
        if depth < _MAX_NESTING_DEPTH and (fov.box_size < 0.98 * np.array(fov.shape[::-1])).any():
            inner = _search_inside(rgb, fov, -stride, pixel_aspect, depth + 1)
    candidates = (
        [inner]
        if inner and inner.is_isolated and is_roundish(inner.outline * inner.pixel_size)
        else []
    )
    if region := find_region_among_panels(small, background):
        candidates.append(_make_fov(region, small, stride, rgb.shape, pixel_aspect))
    if candidates:
        # `inner` is the more exact, but may be a thumbnail in a side panel.
        first, last = candidates[0], candidates[-1]
        return last if last.is_round and last.diameter > 1.3 * first.diameter else first
    if fov is None:
        raise UngradableError("no field of view was found in the image")
    return fov


def _search_inside(
    rgb: np.ndarray, outer: FieldOfView, margin: int, pixel_aspect: float | None, depth: int
) -> FieldOfView | None:
    """Search the bounding box of `outer`, enlarged by `margin` pixels on each side."""
    rows, columns = (slice(max(span.start - margin, 0), span.stop + margin) for span in outer.box)
    crop = rgb[rows, columns]
    if min(crop.shape[:2]) < 32:
        return None
    with suppress(UngradableError):
        inner = _search_fov(crop, pixel_aspect, depth)
        outline = inner.outline + np.array([columns.start, rows.start])
        return replace(inner, outline=outline, shape=outer.shape)
    return None


def _make_fov(
    region: Region,
    small: np.ndarray,
    stride: int,
    shape: tuple[int, ...],
    pixel_aspect: float | None,
) -> FieldOfView:
    """Cut `region` of the subsampled image `small` at borders, and scale it to `shape`."""
    height, width = shape[:2]
    hull = cut_at_borders(small, region.hull)
    mask = fill_polygon(hull, small.shape[:2])
    if region.aperture and pixel_aspect in (None, 1):
        pixel_aspect = round(region.aperture.aspect, 3)
    pixel_aspect = pixel_aspect or 1.0
    if mask.all():
        fov = make_full_frame_fov(shape, pixel_aspect)
    else:
        square_hull = (hull * get_pixel_size(pixel_aspect)).astype(np.float32)
        enclosing_radius = cv2.minEnclosingCircle(square_hull)[1]
        radius = region.aperture.radius if region.aperture else enclosing_radius
        # A region that reaches the last sampled row or column reaches the frame.
        last = np.array(small.shape[1::-1]) - 1
        outline = np.where(hull == last, (width - 1, height - 1), hull * stride)
        fov = FieldOfView(outline, 2 * radius * stride, (height, width), pixel_aspect)
    is_isolated = region.aperture is not None or _is_only_retina(small, mask, hull)
    return replace(fov, is_isolated=is_isolated)


def _is_only_retina(small: np.ndarray, mask: np.ndarray, hull: np.ndarray) -> bool:
    """Judge a region that fits no aperture: it has no plain area, and is round or reddish."""
    is_panel = find_plain_pixels(small) & (get_channel_max(small) > 40)
    if is_panel[mask].mean() > 0.01:
        return False
    return is_roundish(hull) or bool(find_reddish_pixels(small)[mask].mean() > 0.97)


def _has_second_field(rgb: np.ndarray, fov: FieldOfView) -> bool:
    """Return whether another wide area of the retina's colour lies beside `fov`, or inside it."""
    box_size = fov.box_size * fov.pixel_size
    is_elongated = box_size.max() > 1.5 * box_size.min()
    if not is_elongated and math.prod(fov.shape) < 1.3 * fov.box_size.prod():
        return False
    small, stride = _subsample(rgb, _SEARCH_PX // 2)
    mask = fill_polygon(fov.outline / stride, small.shape[:2])
    brightness = get_channel_max(small)
    is_retina = (brightness > 0.35 * np.median(brightness[mask])) & ~find_plain_pixels(small)
    is_reddish = find_reddish_pixels(small)
    is_colour = is_reddish[mask].mean() > 0.5
    if is_colour:
        is_retina &= is_reddish
    radius = _compute_depth(fov.outline / stride, mask.shape).max()
    for contour in find_contours(is_retina & ~mask, 0.25 * mask.mean()):
        depth = _compute_depth(contour, mask.shape)[1:-1, 1:-1]
        # A textured page is one more area, but it surrounds the field and is not round.
        is_solid = is_retina[depth > 0].mean() > 0.7 and mask[depth > 0].mean() < 0.1
        if depth.max() > 0.55 * radius and is_solid and (is_colour or is_roundish(contour)):
            return True
    contours = find_contours(is_retina & mask, 0.2 * mask.mean()) if is_elongated else []
    return sum(_count_lobes(contour, mask.shape, 0.6 * radius) for contour in contours) > 1


def _compute_depth(contour: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the distance transform of the inside of `contour`, with a border of one pixel."""
    filled = cv2.fillPoly(np.zeros(shape, np.uint8), [contour.astype(np.int32)], (1,))
    return cv2.distanceTransform(np.pad(filled, 1), cv2.DIST_L2, 3)


def _count_lobes(contour: np.ndarray, shape: tuple[int, ...], min_radius: float) -> int:
    """Count the parts of `contour` of at least `min_radius` that narrower necks join."""
    depth = _compute_depth(contour, shape)
    _, labels = cv2.connectedComponents((depth > 0.7 * depth.max()).view(np.uint8))
    return len(np.unique(labels[depth > max(0.85 * depth.max(), min_radius)]))
