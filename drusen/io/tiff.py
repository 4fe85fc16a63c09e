"""TIFF, decoded by tifffile."""

import io
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

from drusen.errors import DrusenError, require
from drusen.io.raster import Raster, check_size, parse_orientation

_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_DIRECT_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.SEPARATED)


def read_tiff_size(file: IO[bytes]) -> tuple[int, int]:
    """The width and height of the largest page."""
    with tifffile.TiffFile(file) as tiff:
        page = _find_largest_pages(tiff)[0]
        return page.imagewidth, page.imagelength


def decode_tiff(data: bytes) -> Raster:
    """Decode the largest page; thumbnails and pyramid levels are ignored."""
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        pages = _find_largest_pages(tiff)
        page = pages[0]
        check_size(page.imagewidth, page.imagelength)
        # ImageJ saves the channels of a composite as pages.
        is_channel_stack = len(pages) == 3 and tiff.series[0].axes == "CYX"
        require(
            len(pages) == 1 or is_channel_stack,
            f"the TIFF file holds {len(pages)} images of one size: save each as its own file",
        )
        require(page.samplesperpixel <= 4, f"the TIFF file has {page.samplesperpixel} channels")
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > len(data):
            raise ValueError("the pixel data ends after the file")  # Some codecs would pad it.
        pixels = tiff.series[0].asarray() if is_channel_stack else page.asarray()
        if is_channel_stack or page.axes == "SYX":
            pixels = np.moveaxis(pixels, 0, -1)
        pixels, bit_depth = _apply_photometric(pixels, page)
        return Raster(
            pixels,
            orientation=parse_orientation(page.tags.valueof("Orientation")),
            bit_depth=bit_depth,
            icc_profile=page.iccprofile,
            is_cmyk=page.photometric == PHOTOMETRIC.SEPARATED,
        )


def _find_largest_pages(tiff: tifffile.TiffFile) -> list[Any]:
    pages: list[Any] = [page.aspage() for page in tiff.pages]
    pages += [child.aspage() for page in pages for child in page.pages or ()]
    pages = [page for page in pages if not page.is_mask]
    if not pages:
        raise ValueError("no image directory")
    largest = max(page.imagewidth * page.imagelength for page in pages)
    return [page for page in pages if page.imagewidth * page.imagelength == largest]


def _apply_photometric(pixels: np.ndarray, page: Any) -> tuple[np.ndarray, int]:
    """The samples as grey, RGB or CMYK, and their bit depth."""
    photometric, bit_depth = page.photometric, page.bitspersample
    if photometric == PHOTOMETRIC.PALETTE:
        palette = page.colormap.T
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        return palette.take(np.atleast_3d(pixels)[..., 0], axis=0), 8
    if photometric == PHOTOMETRIC.MINISWHITE:
        # tifffile gives this tag to a boolean array by default, although True is the foreground.
        if pixels.dtype == bool:
            return pixels if page.is_shaped else ~pixels, bit_depth
        return 2**bit_depth - 1 - pixels, bit_depth
    if photometric == PHOTOMETRIC.YCBCR:
        if page.compression not in _JPEG_COMPRESSIONS:  # The JPEG codec converts to RGB itself.
            size = page.imagewidth, page.imagelength
            pixels = np.asarray(Image.frombytes("YCbCr", size, pixels.tobytes()).convert("RGB"))
    elif photometric not in _DIRECT_PHOTOMETRICS:
        name = getattr(photometric, "name", photometric)
        raise DrusenError(f"the TIFF colour space {name} is not supported: save the image as RGB")
    return pixels, bit_depth
