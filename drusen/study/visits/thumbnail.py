"""A reduced copy of an image's retina, which is all of its pixels that a comparison reads."""

import cv2
import numpy as np

from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.registration import get_fov_box
from drusen.preprocessing.resample import resize, scale_shape

_MAX_FIELD_PX = 1024
_JPEG_QUALITY = 92


def get_thumbnail_key(content_hash: str, fov: FieldOfView) -> str:
    """Return the cache key of `encode_thumbnail` for an image with this content."""
    return f"thumbnail:{content_hash}:{get_fov_box(fov)}"


def encode_thumbnail(rgb: np.ndarray, fov: FieldOfView) -> bytes:
    """Return a JPEG of `rgb[fov.box]` in which the background is blank."""
    crop = cv2.copyTo(rgb[fov.box], fov.get_box_mask().view(np.uint8))
    if fov.diameter > _MAX_FIELD_PX:
        crop = resize(crop, scale_shape(crop.shape, _MAX_FIELD_PX / fov.diameter))
    bgr = cv2.cvtColor(crop, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def decode_thumbnail(content: bytes) -> np.ndarray:
    """Return the RGB pixels of `encode_thumbnail`."""
    return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB))
