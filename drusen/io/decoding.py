"""From a file to its `Raster`. The content, not the extension, selects the format's decoder.

Codec libraries are imported at the first file that needs them.
"""

import gzip
import io
import logging
import struct
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from drusen.errors import DrusenError, require
from drusen.io.discovery import SIGNATURE_BYTES, is_dicom
from drusen.io.raster import SIZE_LIMIT_MESSAGE, Raster, check_size, parse_orientation

MAX_FILE_BYTES = 10**9
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Pillow parses the headers of these. Its JPEG plugin also opens MPO files.
_PILLOW_FORMATS = ("JPEG", "PNG", "JPEG2000", "PPM", "BMP", "GIF", "WEBP", "AVIF")
_UNCALIBRATED_COLOR_SPACE = 0xFFFF


def decode_file(path: Path) -> Raster:
    """Decode a file. Any fault of it raises a `DrusenError` that names the path and the cause."""
    with report_decoding_errors(path), _open_file(path) as file:
        data = file.read(MAX_FILE_BYTES if isinstance(file, gzip.GzipFile) else -1)
        require(data, "the file is empty")
        if is_dicom(data):
            from drusen.io.dicom import decode_dicom

            return decode_dicom(data)
        if data.startswith(_TIFF_SIGNATURES):
            from drusen.io.tiff import decode_tiff

            return decode_tiff(data)
        with Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS) as header:
            check_size(*header.size)
            return _build_raster(_decode_pixels(data, header), header)


def read_image_size(path: Path) -> tuple[int, int]:
    """A file's stored width and height, without decoding it."""
    with report_decoding_errors(path), _open_file(path) as file:
        signature = file.read(SIGNATURE_BYTES)
        file.seek(0)
        if is_dicom(signature):
            from drusen.io.dicom import read_dicom_size

            return read_dicom_size(file.read())
        if signature.startswith(_TIFF_SIGNATURES):
            from drusen.io.tiff import read_tiff_size

            return read_tiff_size(file)
        with Image.open(file, formats=_PILLOW_FORMATS) as header:
            return header.size


def decode_pil_image(image: Image.Image) -> Raster:
    """The raster of an image that the caller has opened or made."""
    check_size(*image.size)
    return _build_raster(_get_pillow_pixels(image), image)


@contextmanager
def report_decoding_errors(name: Path | str) -> Iterator[None]:
    """Turn whatever a decoder raises into a `DrusenError` that starts with `name`."""
    try:
        yield
    except ImportError:
        raise
    except MemoryError:
        raise DrusenError(f"{name}: too little memory to decode it, or it is corrupt") from None
    except DrusenError as error:
        raise DrusenError(f"{name}: {error}") from None
    except Image.DecompressionBombError:
        raise DrusenError(f"{name}: {SIZE_LIMIT_MESSAGE}") from None
    except UnidentifiedImageError:
        raise DrusenError(f"{name}: not an image, or its header is corrupt") from None
    except Exception as error:  # Each codec has its own exception classes.
        cause = getattr(error, "strerror", None) or f"the file is truncated or corrupt ({error})"
        raise DrusenError(f"{name}: {cause}") from None


@contextmanager
def suppress_decoder_logs() -> Iterator[None]:
    """Hide the decoders' own warnings, which repeat or clutter our one message for each file.

    This changes process-wide state until it exits, so only a command's main thread may use it.
    """
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(PIL|pydicom|tifffile|openpyxl)\b")
        for name in "PIL", "pydicom", "tifffile", "imagecodecs":
            logger = logging.getLogger(name)
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        opencv_logging = cv2.utils.logging
        stack.callback(opencv_logging.setLogLevel, opencv_logging.getLogLevel())
        opencv_logging.setLogLevel(opencv_logging.LOG_LEVEL_SILENT)
        yield


def _open_file(path: Path) -> IO[bytes]:
    require(path.stat().st_size <= MAX_FILE_BYTES, "over the limit of 1 GB")
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _decode_pixels(data: bytes, header: Image.Image) -> np.ndarray:
    """Pillow conceals damage in JPEG, and reduces the colour of the next three to 8 bits."""
    match header.format:
        case "JPEG" | "MPO":
            from drusen.io.jpeg import decode_jpeg

            return decode_jpeg(data)
        case "PNG":
            import imagecodecs

            return np.asarray(imagecodecs.png_decode(data))
        case "JPEG2000":
            import imagecodecs

            return np.asarray(imagecodecs.jpeg2k_decode(data, applyicc=True))
        case "PPM":
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            if pixels is None:
                raise ValueError("too little pixel data")
            return pixels[..., ::-1] if pixels.ndim == 3 else pixels
        case _:
            return _get_pillow_pixels(header)


def _get_pillow_pixels(image: Image.Image) -> np.ndarray:
    if image.mode in ("1", "L", "LA", "RGB", "RGBA", "CMYK") or image.mode.startswith(("I", "F")):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _build_raster(pixels: np.ndarray, header: Image.Image) -> Raster:
    orientation, is_adobe_rgb = _read_exif(header)
    icc_profile = header.info.get("icc_profile")
    if is_adobe_rgb and not icc_profile:
        import imagecodecs

        icc_profile = imagecodecs.cms_profile("adobergb")
    return Raster(pixels, orientation, icc_profile=icc_profile, is_cmyk=header.mode == "CMYK")


def _read_exif(header: Image.Image) -> tuple[int | None, bool]:
    """The orientation, and whether a camera marked the file as Adobe RGB in place of a profile."""
    orientation = None
    try:
        exif = Image.Exif()  # `getexif` would decode a PNG to search for it.
        exif.load(header.info.get("exif", b""))
        orientation = parse_orientation(exif.get(ExifTags.Base.Orientation))
        color_space = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace)
        if color_space != _UNCALIBRATED_COLOR_SPACE:
            return orientation, False
        index = exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex)
        return orientation, index == "R03"
    except SyntaxError, ValueError, TypeError, KeyError, OSError, struct.error:
        return orientation, False  # Anonymisers leave corrupt EXIF beside valid pixels.
