"""A mask under review, with what a later change of the threshold needs to know."""

import math
import struct
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from drusen.review.features import select_components
from drusen.review.strokes import Region

# The stored state: this header (format version, threshold or NaN), then `locked` as packed bits.
_HEADER = struct.Struct("<Bd")
_FORMAT = 1


@dataclass
class MaskState:
    """Boolean arrays of the image's size.

    Attributes:
        locked: The pixels that a person has decided. The threshold does not change them.
        threshold: What the other pixels were thresholded at; None without a model.
    """

    mask: np.ndarray
    locked: np.ndarray
    threshold: float | None

    @classmethod
    def decode(cls, mask: np.ndarray, content: bytes) -> Self:
        """Invert `encode`."""
        bits = np.frombuffer(content, np.uint8, offset=_HEADER.size)
        locked = np.unpackbits(bits, count=mask.size).reshape(mask.shape).view(bool)
        return cls(mask, locked, decode_threshold(content))

    def encode(self) -> bytes:
        """Everything but `mask`, which the study stores itself."""
        header = _HEADER.pack(_FORMAT, math.nan if self.threshold is None else self.threshold)
        return header + np.packbits(self.locked).tobytes()

    def paint(self, region: Region, value: bool) -> bool:
        """Set and lock the pixels of `region`; return whether the mask changed."""
        box, pixels = region
        is_changed = bool((self.mask[box][pixels] != value).any())
        self.mask[box][pixels] = value
        self.locked[box] |= pixels
        return is_changed

    def apply_threshold(self, threshold: float, thresholded: np.ndarray) -> None:
        """Take the unlocked pixels from `thresholded`, the model's mask at `threshold`."""
        mask = (self.mask & self.locked) | (thresholded & ~self.locked)
        erased = self.locked & ~self.mask
        left, top, width, height = cv2.boundingRect(thresholded.view(np.uint8))
        if width and erased.any():
            # At a lower threshold, a deleted lesion would come back as a ring around its hole.
            box = slice(top, top + height), slice(left, left + width)
            _, labels = cv2.connectedComponents(thresholded[box].view(np.uint8))
            is_deleted = select_components(labels, erased[box])
            is_deleted &= ~select_components(labels, self.mask[box])
            mask[box] &= ~is_deleted
        self.mask = mask
        self.threshold = threshold


def decode_threshold(content: bytes) -> float | None:
    """The threshold in the result of `MaskState.encode`."""
    _, threshold = _HEADER.unpack_from(content)
    return None if math.isnan(threshold) else float(threshold)
