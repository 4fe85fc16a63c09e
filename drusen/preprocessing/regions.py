"""Candidates for the field of view in a subsampled image, by their colour and contour."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from drusen.preprocessing.ellipse import Ellipse, fit_aperture
from drusen.preprocessing.panels import find_panel_pixels, find_reddish_pixels
from drusen.preprocessing.resample import get_channel_max

# The smallest field of view as a fraction of the image's area: of any shape, and as an aperture.
_MIN_AREA_FRACTION = 0.05
_MIN_APERTURE_AREA_FRACTION = 0.005
# A camera's background has no channel over the first level, and a page none under the second.
_MAX_DARK_LEVEL = 80
_MIN_PAGE_LEVEL = 200


class Region(NamedTuple):
    """The convex hull of `contour`, which is clipped to the `aperture` that it fits, if any."""

    contour: np.ndarray
    aperture: Ellipse | None = None

    @property
    def hull(self) -> np.ndarray:
        """The vertices (x, y)."""
        return np.asarray(cv2.convexHull(self.contour)[:, 0], float)

    @property
    def is_ellipse(self) -> bool:
        """Whether it fits an aperture that is not a circle."""
        return self.aperture is not None and self.aperture.aspect != 1


def get_corner_colour(small: np.ndarray) -> np.ndarray | None:
    """Return the colour that at least two corners share, unless it may be the retina's."""
    size = max(min(small.shape[:2]) // 40, 1)
    ends = slice(None, size), slice(-size, None)
    patches = [small[y, x] for y in ends for x in ends]
    medians = [np.median(patch, axis=(0, 1)) for patch in patches]
    corners = np.array(medians)
    neutral = corners[corners[:, 0] - corners[:, 2] < 25]  # The retina is redder than that.
    matches = np.abs(neutral[:, None] - neutral).max(axis=2, initial=0) < 12
    if matches.sum(1).max(initial=0) < 2:
        return None
    # Two grey corners beside two black ones are a panel's.
    scores = matches.sum(1) + 0.5 * (neutral.min(axis=1) < 35)
    colour: np.ndarray = np.median(neutral[matches[scores.argmax()]], axis=0)
    # An intermediate grey may be a red-free image that fills its frame.
    is_background = colour.max() < _MAX_DARK_LEVEL or colour.min() > _MIN_PAGE_LEVEL
    return colour if is_background or matches.all() else None


def find_region_by_corners(small: np.ndarray, background: np.ndarray | None) -> Region | None:
    """Return the largest region that differs from `background`; without one, the whole frame."""
    if background is None:
        right, bottom = small.shape[1] - 1, small.shape[0] - 1
        return Region(np.array([(0, 0), (right, 0), (right, bottom), (0, bottom)], np.float32))
    distances = _compute_distances(small, background)
    distance = get_channel_max(distances)
    foreground = distance > np.clip(0.1 * np.percentile(distance, 75), 6, 20)
    is_page = background.min() > 35
    min_fraction = _MIN_APERTURE_AREA_FRACTION if is_page else _MIN_AREA_FRACTION
    contours = find_contours(foreground, min_fraction)
    if not contours:
        return None
    region = _fit_region(contours[0], small.shape)
    if is_page:
        # On a page, the region may include the camera's own black background.
        is_black = get_channel_max(small) < 12
        if np.count_nonzero(is_black) > 0.1 * cv2.contourArea(contours[0]):
            return Region(contours[0])
        return region
    if region.aperture and region.aperture.support >= (0.9 if region.is_ellipse else 0.7):
        return region
    return _find_region_by_red(distances[..., 0], contours[0], region)


def _find_region_by_red(red: np.ndarray, faint_contour: np.ndarray, faint: Region) -> Region:
    """Improve on `faint` where the background has two dark tones, of which neither is red."""
    min_fraction = 0.4 * cv2.contourArea(faint_contour) / red.size
    # A bluish border is not red either, and makes a circular field look slightly elliptical.
    regions = [
        _fit_region(contour, red.shape, min_axis_ratio=1.12)
        for level in (20, 28, 40, 55)
        for contour in find_contours(red > level, min_fraction)[:1]
    ]
    ellipses = [region for region in regions if region.is_ellipse]
    circles = [region for region in regions if region.aperture and not region.is_ellipse]
    if len(ellipses) > max(len(circles), 1):
        return faint if faint.is_ellipse else ellipses[0]
    is_circle = any(region.aperture and region.aperture.support > 0.75 for region in circles)
    if faint.aperture and not (faint.is_ellipse and is_circle):
        return faint
    if circles:
        # Where the field is cropped flat, a low level can include a strip of the lighter tone.
        min_area = 0.95 * cv2.contourArea(circles[0].contour)
        return [region for region in circles[:3] if cv2.contourArea(region.contour) >= min_area][-1]
    contours = faint_contour, *(region.contour for region in regions)
    return Region(next(filter(is_roundish, contours), faint_contour))


def find_region_among_panels(small: np.ndarray, background: np.ndarray | None) -> Region | None:
    """Return an aperture, else a rectangle of retina, outside all plain areas and `background`."""
    is_background = find_panel_pixels(small)
    if background is not None:
        is_background |= get_channel_max(_compute_distances(small, background)) <= 10
    if not is_background.any():
        return None
    foreground = ~is_background & (get_channel_max(small) > 10)
    reddish = [foreground & find_reddish_pixels(small, redness) for redness in (6, 25)]
    best = None
    for mask in foreground, *reddish, foreground & (small[..., 0] > 40):
        # A later mask replaces an earlier one's region only if that was a thumbnail.
        min_area = 2 * cv2.contourArea(best.contour) / mask.size if best else 0
        contours = find_contours(mask, max(min_area, _MIN_APERTURE_AREA_FRACTION))[:3]
        regions = (_fit_region(contour, small.shape) for contour in contours)
        best = next(filter(_is_clear_aperture, regions), best)
    if best:
        return best
    for mask in reddish:
        for contour in find_contours(mask, _MIN_AREA_FRACTION)[:1]:
            if cv2.contourArea(contour) > 0.9 * math.prod(np.ptp(contour, axis=0)):
                return Region(contour)
    return None


def find_contours(foreground: np.ndarray, min_area_fraction: float) -> list[np.ndarray]:
    """Return the outer contours as points (x, y), largest first, without thin lines and text."""
    opened = cv2.morphologyEx(foreground.view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5)))
    contours, _ = cv2.findContours(opened, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    min_area = min_area_fraction * foreground.size
    large = [contour for contour in contours if cv2.contourArea(contour) >= min_area]
    large.sort(key=cv2.contourArea, reverse=True)
    return [contour[:, 0].astype(np.float32) for contour in large]


def is_roundish(contour: np.ndarray) -> bool:
    """Return whether the convex hull fills more of its enclosing circle than a rectangle can."""
    contour = contour.astype(np.float32)
    radius = cv2.minEnclosingCircle(contour)[1]
    return cv2.contourArea(cv2.convexHull(contour)) > 0.75 * math.pi * radius**2


def _is_clear_aperture(region: Region) -> bool:
    """Reject a curved sliver, of which a busy image has many."""
    if region.aperture is None:
        return False
    return (
        cv2.contourArea(cv2.convexHull(region.contour)) > 0.6 * math.pi * region.aperture.radius**2
    )


def _compute_distances(small: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """Return each channel's absolute difference from `colour`."""
    return cv2.LUT(small, np.abs(np.arange(256)[:, None, None] - colour).astype(np.float32))


def _fit_region(contour: np.ndarray, shape: tuple[int, ...], **options: float) -> Region:
    aperture = fit_aperture(contour, shape, **options)
    return Region(aperture.clip_points(contour) if aperture else contour, aperture)
