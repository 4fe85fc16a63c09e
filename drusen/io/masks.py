"""Lesion masks as annotation tools export them, aligned with their image."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from drusen.errors import DrusenError, require
from drusen.io.binarization import MaskValue, check_filled, extract_foreground
from drusen.io.color import convert_to_srgb
from drusen.io.images import DecodedImage, ImageSource, decode_source
from drusen.io.raster import apply_exif_orientation

MASK_ORIENTATIONS = ("auto", "upright", "stored")


@dataclass(frozen=True)
class MaskFormat:
    """How masks encode their lesions.

    Attributes:
        mask_value: The grey level or `[r, g, b]` colour to take from masks of several classes,
            or "any" for every value but the background's.
        invert_masks: Lesions are black on white.
        mask_orientation: For a mask with no EXIF orientation beside an image that has one:
            "upright" if it was drawn on the image as viewers show it, "stored" if on the stored
            pixels, or "auto" to tell from its size.
    """

    mask_value: MaskValue | None = None
    invert_masks: bool = False
    mask_orientation: Literal["auto", "upright", "stored"] = "auto"

    def __post_init__(self) -> None:
        value = self.mask_value
        require(
            value is None
            or isinstance(value, int | np.integer)
            or (value == "any" if isinstance(value, str) else len(value) in (1, 3)),
            f"mask_value must be one grey level, one [r,g,b] colour or any, got {value}",
        )
        require(
            self.mask_orientation in MASK_ORIENTATIONS,
            f"mask_orientation must be auto, upright or stored, got {self.mask_orientation!r}",
        )


def parse_mask_value(text: str) -> MaskValue:
    """Parse `2`, `255,0,0`, `[255,0,0]` or `any` from a command line."""
    if text.strip().lower() == "any":
        return "any"
    parts = re.split(r"[,\s]+", text.strip("[]() "))
    require(
        len(parts) in (1, 3) and all(map(str.isdecimal, parts)),
        f"--mask-value must be a grey level, R,G,B or any, got {text!r}",
    )
    values = list(map(int, parts))
    return values[0] if len(values) == 1 else values


def load_mask(
    source: ImageSource, image: DecodedImage, mask_format: MaskFormat | None = None
) -> np.ndarray:
    """Read a mask as a boolean array of the size of `image.rgb`. An array is taken as upright."""
    mask_format = mask_format or MaskFormat()
    name = f"the mask {source}" if isinstance(source, str | Path) else "the mask"
    raster = decode_source(source, name)
    pixels = convert_to_srgb(raster) if raster.is_cmyk else raster.pixels
    require(
        pixels.ndim in (2, 3) and np.atleast_3d(pixels).shape[2] <= 4,
        f"{name} must have shape (height, width), got {pixels.shape}",
    )
    if isinstance(source, np.ndarray) or (image.orientation == 1 and not raster.orientation):
        orientations = [1]
    elif raster.orientation:  # Some editors reset the tag without rotating the pixels.
        orientations = [raster.orientation, image.orientation]
    else:
        by_setting = {"upright": [1], "stored": [image.orientation]}
        orientations = by_setting.get(mask_format.mask_orientation, [1, image.orientation])

    height, width = image.rgb.shape[:2]
    # Orientations 5 to 8 swap the axes.
    fitting = [
        o for o in orientations if pixels.shape[:2] == ((height, width), (width, height))[o > 4]
    ]
    require(
        fitting,
        f"{name} is {pixels.shape[1]}×{pixels.shape[0]}, but {image.name} is {width}×{height}",
    )
    stored_mask = _binarize_mask(pixels, mask_format, name)
    mask = apply_exif_orientation(stored_mask, fitting[0])
    is_ambiguous = len(fitting) > 1 and not raster.orientation
    if is_ambiguous and (mask != apply_exif_orientation(stored_mask, fitting[1])).any():
        raise DrusenError(
            f"{name} has no orientation tag, {image.name} is rotated or mirrored by EXIF "
            f"orientation {image.orientation}, and the sizes cannot tell whether the mask is too. "
            "Set --mask-orientation (dataset.mask_orientation in training) to upright if it was "
            "drawn on the image as viewers show it, as labelme does, or else to stored"
        )
    return mask


def _binarize_mask(pixels: np.ndarray, mask_format: MaskFormat, name: str) -> np.ndarray:
    """The boolean mask that grey or colour pixels encode. Messages start with `name`."""
    try:
        mask = extract_foreground(pixels, mask_format.mask_value, mask_format.invert_masks)
        check_filled(mask)
    except DrusenError as error:
        raise DrusenError(f"{name} {error}") from None
    return mask
