"""What every decoder returns, and the size limit that each checks before it decodes."""

from typing import NamedTuple

import numpy as np

from drusen.errors import require

MAX_PIXELS = 100_000_000
SIZE_LIMIT_MESSAGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels"


class Raster(NamedTuple):
    """A file's samples as stored, with the header fields that say how to interpret them.

    Attributes:
        pixels: Grey (H, W), or (H, W, C) for grey and alpha, RGB, RGBA or CMYK; any dtype.
        orientation: The EXIF orientation to apply, from 1 to 8, or None without the tag.
        bit_depth: The significant bits of a sample, where the header gives them.
        icc_profile: The colour profile of `pixels`.
        is_cmyk: Whether the four channels are inks, not RGBA.
        pixel_aspect: A pixel's height divided by its width.
        um_per_px: The geometric mean of a pixel's height and width, in micrometres.
        laterality: "OD" or "OS".
    """

    pixels: np.ndarray
    orientation: int | None = None
    bit_depth: int | None = None
    icc_profile: bytes | None = None
    is_cmyk: bool = False
    pixel_aspect: float | None = None
    um_per_px: float | None = None
    laterality: str | None = None


def check_size(width: int, height: int) -> None:
    """Raise a `DrusenError` if an image of this size is over `MAX_PIXELS`."""
    require(width * height <= MAX_PIXELS, f"{width}×{height} is {SIZE_LIMIT_MESSAGE}")


def parse_orientation(tag_value: object) -> int | None:
    """The EXIF orientation that a tag holds, or None if it is not from 1 to 8."""
    return int(tag_value) if isinstance(tag_value, int) and 1 <= tag_value <= 8 else None


def apply_exif_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """Rotate and mirror stored pixels as viewers do."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
