"""From samples of any bit depth and colour space to 8-bit sRGB."""

import functools

import numpy as np

from drusen.errors import require
from drusen.io.raster import Raster

# Cameras store 10, 12 or 14 bits in 16, and arrays hold 0 to 1 or 0 to 255 in any dtype.
_WHITE_LEVELS = (1, 255, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
# Variants of the sRGB profile differ from each other by up to this many 8-bit levels.
_SRGB_TOLERANCE = 2
_ICC_COLOR_SPACES = {1: b"GRAY", 3: b"RGB ", 4: b"CMYK"}


def convert_to_srgb(raster: Raster) -> np.ndarray:
    """A raster's pixels as uint8 (H, W, 3). Alpha is dropped; no profile means sRGB."""
    pixels = raster.pixels[..., None] if raster.pixels.ndim == 2 else raster.pixels
    require(
        pixels.ndim == 3 and pixels.shape[2] <= 4 and pixels.size and pixels.dtype.kind in "buif",
        f"expected numbers of shape (height, width, 3), got {pixels.dtype} of shape {pixels.shape}",
    )
    if not raster.is_cmyk:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1]
    white_level = _find_white_level(pixels, raster.bit_depth)
    profile = raster.icc_profile
    if profile and _needs_transform(profile, pixels.shape[2]):
        # A wide-gamut or linear profile needs all the bits that the file has.
        dtype = np.uint8 if pixels.dtype == np.uint8 else np.uint16
        return _transform_to_srgb(_rescale(pixels, white_level, dtype), profile)
    pixels = _rescale(pixels, white_level, np.uint8)
    if raster.is_cmyk:
        reflectance = (255 - pixels).astype(np.uint16)
        return ((reflectance[..., :3] * reflectance[..., 3:] + 127) // 255).astype(np.uint8)
    return np.ascontiguousarray(pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels)


def _find_white_level(pixels: np.ndarray, bit_depth: int | None) -> int:
    """The header's, if it gives under 16 bits; else the lowest usual one that the data fits."""
    if pixels.dtype == np.uint8 and (bit_depth or 8) >= 8:
        return 255
    low, high = float(pixels.min()), float(pixels.max())
    require(
        low >= 0 and high < 2**16,
        f"pixel values must be in [0, 65535], got [{low:g}, {high:g}]",
    )
    if bit_depth and bit_depth < 16 and high < 2**bit_depth:
        return int(2**bit_depth - 1)
    if pixels.dtype.kind == "f":  # Resampling overshoots the white level a little.
        high /= 1.25
    return next(level for level in _WHITE_LEVELS if high <= level)


def _rescale(pixels: np.ndarray, white_level: int, dtype: type[np.integer]) -> np.ndarray:
    maximum = np.iinfo(dtype).max
    if pixels.dtype == dtype and white_level == maximum:
        return pixels
    scaled = pixels.astype(np.float32)
    scaled *= maximum / white_level
    return np.asarray(np.rint(scaled, out=scaled).clip(0, maximum, out=scaled).astype(dtype))


@functools.lru_cache(16)
def _needs_transform(profile: bytes, channel_count: int) -> bool:
    """False for sRGB and, as in viewers, for a profile that is corrupt or of another space."""
    if profile[16:20] != _ICC_COLOR_SPACES[channel_count]:
        return False
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    probe = np.stack(np.meshgrid(*[levels] * channel_count), -1).reshape(1, -1, channel_count)
    try:
        transformed = _transform_to_srgb(probe, profile)
    except RuntimeError, ValueError:
        return False
    is_cmyk = channel_count == 4
    return is_cmyk or bool(np.abs(transformed.astype(int) - probe).max() > _SRGB_TOLERANCE)


def _transform_to_srgb(pixels: np.ndarray, profile: bytes) -> np.ndarray:
    import imagecodecs

    samples = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    srgb = imagecodecs.cms_profile("srgb")
    return np.asarray(
        imagecodecs.cms_transform(samples, profile, srgb, planar=False, outdtype=np.uint8)
    )
