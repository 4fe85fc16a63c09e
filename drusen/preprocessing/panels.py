"""Detection of plain areas and straight borders: a page, a band, or a viewer's panels."""

import cv2
import numpy as np

from drusen.preprocessing.field_of_view import fill_polygon
from drusen.preprocessing.resample import get_channel_max

_MAX_PANEL_COLOUR_COUNT = 8
# The difference in any channel, in levels, that counts as a panel's border.
_MIN_BORDER_STEP = 12


def find_plain_pixels(rgb: np.ndarray) -> np.ndarray:
    """Return the pixels whose 7×7 neighbourhood has exactly one colour, as no retina has."""
    gradient = cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, np.ones((7, 7)))
    is_plain: np.ndarray = get_channel_max(gradient) == 0
    return is_plain


def find_reddish_pixels(rgb: np.ndarray, min_redness: int = 6) -> np.ndarray:
    """Return the pixels whose red exceeds blue by `min_redness` and is not far under green."""
    red, green, blue = cv2.split(rgb)
    return np.asarray((cv2.subtract(red, blue) > min_redness) & (cv2.subtract(green, red) < 10))


def find_panel_pixels(rgb: np.ndarray) -> np.ndarray:
    """Return the plain areas of the commonest colours, with the JPEG ringing at their edges."""
    is_plain = find_plain_pixels(rgb)
    colours = rgb[is_plain][::4]
    codes = colours.astype(np.int32) @ (1 << 16, 1 << 8, 1)
    _, first_indices, counts = np.unique(codes, return_index=True, return_counts=True)
    is_panel = np.zeros(is_plain.shape, bool)
    for index in np.argsort(-counts)[:_MAX_PANEL_COLOUR_COUNT]:
        if 4 * counts[index] < 0.003 * is_plain.size:
            break
        colour = colours[first_indices[index]].astype(float)
        is_similar = cv2.inRange(rgb, colour - 10, colour + 10) > 0
        # Only near the plain area, since part of the retina may have the same colour.
        is_near = cv2.dilate((is_plain & is_similar).view(np.uint8), np.ones((17, 17))) > 0
        is_panel |= is_similar & is_near
    return is_panel


def cut_at_borders(rgb: np.ndarray, hull: np.ndarray) -> np.ndarray:
    """Return the part of a convex `hull`, between straight borders, that has the most retina."""
    hull = _cut_at_rows(rgb, hull)
    return _cut_at_rows(cv2.transpose(rgb), hull[:, ::-1])[:, ::-1]


def _cut_at_rows(rgb: np.ndarray, hull: np.ndarray) -> np.ndarray:
    height, width = rgb.shape[:2]
    mask = fill_polygon(hull, (height, width))
    borders = _find_border_rows(rgb, mask)
    if not borders:
        return hull
    # A grey texture counts a little, so that a red-free retina outweighs a plain panel.
    row_scores = ((mask & ~find_plain_pixels(rgb)) * (0.05 + find_reddish_pixels(rgb))).sum(axis=1)
    spans = list(zip([0, *(row + 1 for row in borders)], [*borders, height], strict=True))
    scores = [row_scores[start:stop].sum() for start, stop in spans]
    start, stop = spans[int(np.argmax(scores))]
    if stop - start < 8:
        return hull
    above, below = slice(max(start - 3, 0)), slice(stop + 3, None)
    top = -1 if _is_dark_margin(rgb[above], mask[above]) else start
    bottom = height if _is_dark_margin(rgb[below], mask[below]) else stop - 1
    if (top, bottom) == (-1, height):
        return hull
    strip = np.array([(-1, top), (width, top), (width, bottom), (-1, bottom)], np.float32)
    area, intersection = cv2.intersectConvexConvex(hull.astype(np.float32), strip)
    return intersection[:, 0].astype(float) if area > 0 else hull


def _find_border_rows(rgb: np.ndarray, mask: np.ndarray) -> list[int]:
    """Return the rows at which a straight, sharp edge crosses the whole of `mask`."""
    if len(rgb) < 16:
        return []
    interior = cv2.erode(mask.view(np.uint8), np.ones((7, 1)), borderValue=(0,)).view(bool)[1:-1]
    is_step = get_channel_max(cv2.absdiff(rgb[2:], rgb[:-2])) > _MIN_BORDER_STEP
    widths = np.count_nonzero(interior, axis=1)
    fractions = np.count_nonzero(is_step & interior, axis=1) / np.maximum(widths, 1)
    # Noise gives steps in every row; a border has few in the rows on at least one side of it.
    padded = np.pad(fractions, 4, constant_values=1)
    is_distinct = np.minimum(padded[:-8], padded[8:]) < 0.3
    rows = []
    for row in np.flatnonzero((fractions > 0.8) & is_distinct & (widths > 0.15 * widths.max())):
        # A fringe along the aperture is straight for a short chord too, but ends with that chord.
        first, last = np.flatnonzero(interior[row])[[0, -1]]
        beside = np.r_[is_step[row, :first][-60:-20], is_step[row, last:][20:60]]
        if widths[row] > 0.6 * widths.max() or 2 * beside.sum() >= len(beside):
            rows.append(int(row) + 1)
    return rows


def _is_dark_margin(rgb: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether `mask` covers at most a few rows of a camera's own dark background."""
    return bool(mask.any(axis=1).sum() < 25 and rgb[mask].max(initial=0) < 70)
