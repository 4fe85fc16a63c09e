"""The connected regions of one colour in a mask."""

from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True)
class Regions:
    """N regions. Arrays of length N hold region `n` at index `n - 1`.

    Attributes:
        labels: (H, W), 0 for the background and 1 to N for the regions.
        colors: (N, C).
        color_count: The number of distinct colours.
        touches_region: (N,), whether each borders on another region.
    """

    labels: np.ndarray
    colors: np.ndarray
    color_count: int
    touches_region: np.ndarray

    def contains_square(self, size: int) -> np.ndarray:
        """(N,), whether each contains a square of `size` pixels."""
        labels = self.labels.astype(np.float32)
        kernel = np.ones((size, size), np.uint8)
        is_interior = cv2.erode(labels, kernel) == cv2.dilate(labels, kernel)
        return np.bincount(self.labels[is_interior], minlength=len(self.colors) + 1)[1:] > 0


def find_regions(colors: np.ndarray, is_drawn: np.ndarray) -> Regions:
    """Label the 8-connected regions of equal `colors` (H, W, C) where `is_drawn` is set."""
    from skimage.measure import label

    drawn_colors = colors[is_drawn]
    drawn_codes = np.ones(len(drawn_colors), np.int64)
    for channel in drawn_colors.T:
        drawn_codes = drawn_codes * 2**17 + channel.astype(np.int64)
    codes = np.zeros(is_drawn.shape, np.int64)
    codes[is_drawn] = drawn_codes
    labels = label(codes, connectivity=2)
    first_indices = np.unique(labels[is_drawn], return_index=True)[1]

    touches_region = np.zeros(len(first_indices) + 1, bool)
    for first, second in (labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1]):
        is_border = (first != second) & (first > 0) & (second > 0)
        touches_region[first[is_border]] = touches_region[second[is_border]] = True
    color_count = len(np.unique(drawn_codes[first_indices]))
    return Regions(labels, drawn_colors[first_indices], color_count, touches_region[1:])


def get_channel_max(colors: np.ndarray) -> np.ndarray:
    """`colors.max(axis=2)`, which NumPy computes much more slowly."""
    return np.asarray(np.maximum.reduce(list(np.moveaxis(colors, 2, 0))))


def is_grey(colors: np.ndarray) -> bool:
    """Whether all channels of `colors` (H, W, C) are equal."""
    return colors.shape[2] == 1 or bool((colors[..., 1:] == colors[..., :1]).all())
