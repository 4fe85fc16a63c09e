"""Fundus images, from files, PIL images or arrays to upright 8-bit sRGB."""

import io
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from drusen.errors import DrusenError
from drusen.io.color import convert_to_srgb
from drusen.io.decoding import (
    decode_file,
    decode_pil_image,
    read_image_size,
    report_decoding_errors,
    suppress_decoder_logs,
)
from drusen.io.raster import Raster, apply_exif_orientation, check_size

__all__ = [
    "DecodedImage",
    "ImageSource",
    "decode_file",
    "decode_source",
    "encode_png",
    "load_image",
    "read_image",
    "read_image_size",
    "suppress_decoder_logs",
]

ImageSource = str | Path | Image.Image | np.ndarray


@dataclass(frozen=True)
class DecodedImage:
    """An image as viewers show it, with what its header says about it.

    Attributes:
        rgb: Upright uint8 (H, W, 3) in sRGB. It is never resampled.
        orientation: The EXIF orientation that was applied.
        pixel_aspect: An upright pixel's height divided by its width.
        um_per_px: The geometric mean of a pixel's height and width, in micrometres.
        laterality: "OD" or "OS".
        name: How messages refer to the image.
    """

    rgb: np.ndarray
    orientation: int = 1
    pixel_aspect: float | None = None
    um_per_px: float | None = None
    laterality: str | None = None
    name: str = "the image"


def load_image(source: ImageSource) -> DecodedImage:
    """Decode an image and its header. Any fault raises a `DrusenError` that names the source."""
    name = str(source) if isinstance(source, str | Path) else "the image"
    raster = decode_source(source, name)
    with report_decoding_errors(name):
        rgb = apply_exif_orientation(convert_to_srgb(raster), raster.orientation)
    # Only DICOM gives a pixel aspect, and it has no orientation that would swap the axes.
    return DecodedImage(
        rgb if rgb.flags.writeable else rgb.copy(),
        orientation=raster.orientation or 1,
        pixel_aspect=raster.pixel_aspect,
        um_per_px=raster.um_per_px,
        laterality=raster.laterality,
        name=name,
    )


def read_image(source: ImageSource) -> np.ndarray:
    """The pixels of `load_image`."""
    return load_image(source).rgb


def decode_source(source: ImageSource, name: str) -> Raster:
    """The raster of an image or mask. `name` stands in messages for a source without a path."""
    if isinstance(source, str | Path):
        return decode_file(Path(source))
    with report_decoding_errors(name):
        if isinstance(source, Image.Image):
            return decode_pil_image(source)
        if not isinstance(source, np.ndarray):
            raise DrusenError(f"expected a path, a PIL image or an array, got {type(source)}")
        if source.ndim >= 2:
            check_size(source.shape[1], source.shape[0])
        return Raster(source)


def encode_png(pixels: np.ndarray, image_orientation: int = 1) -> bytes:
    """Encode upright uint8 grey or RGB pixels that belong to an image of this EXIF orientation.

    Beside a rotated image it gets orientation 1, which tells `load_mask` that it is upright.
    """
    if image_orientation == 1:
        bgr = pixels[..., ::-1] if pixels.ndim == 3 else pixels
        return cv2.imencode(".png", bgr)[1].tobytes()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 1
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", exif=exif, compress_level=1)
    return buffer.getvalue()
