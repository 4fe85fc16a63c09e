"""Resampling and normalisation of an image for a model, and the inverse mapping of its output."""

from dataclasses import dataclass

import cv2
import numpy as np

from drusen.errors import UngradableError, require
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.illumination import FUNDUS_COLOUR, balance_colour, stretch_contrast
from drusen.preprocessing.resample import resize, scale_shape


@dataclass(frozen=True)
class Preprocessing:
    """The preprocessing that a model expects.

    Attributes:
        field_px: The field of view's diameter at the working scale.
        balance: The fraction of the exposure and colour cast to remove, in [0, 1].
        needs_colour: Refuse greyscale and red-free images.
        contrast: If over 0, this replaces `balance`: details are stretched until the vessels
            have this contrast, and half of the shading is removed.
    """

    field_px: int
    balance: float = 1.0
    needs_colour: bool = True
    contrast: float = 0.0

    def __post_init__(self) -> None:
        for name, low, high in ("field_px", 32, 8192), ("balance", 0, 1), ("contrast", 0, 1):
            value = getattr(self, name)
            message = f"model.preprocessing.{name} must be in [{low}, {high}], got {value}"
            require(low <= value <= high, message)


@dataclass(frozen=True)
class PreprocessedImage:
    """The bounding box of `fov` as normalised 8-bit RGB, in square pixels at the working scale."""

    image: np.ndarray
    fov: FieldOfView

    @property
    def fov_mask(self) -> np.ndarray:
        """The field of view at the working scale."""
        return self.fov.get_box_mask(self.image.shape)

    @property
    def eroded_fov_mask(self) -> np.ndarray:
        """The pixels of `fov_mask` that a model sees and may mark."""
        return _erode_fov_mask(self.fov, self.image.shape)

    def downsample_mask(self, mask: np.ndarray) -> np.ndarray:
        """Return the fraction of each working pixel that a full-size `mask` covers, in [0, 255]."""
        box_mask = mask[self.fov.box] & self.fov.get_box_mask()
        return resize(box_mask.view(np.uint8) * np.uint8(255), self.image.shape)

    def upsample_probability(self, probability: np.ndarray) -> np.ndarray:
        """Return a working-scale map at the original image's size, with 0 outside `fov`."""
        return upsample_probability(self.fov, probability * self.eroded_fov_mask)


def upsample_probability(fov: FieldOfView, working_probability: np.ndarray) -> np.ndarray:
    """Resize a map over the bounding box of `fov` to the image's size, with 0 outside `fov`."""
    fov_mask = fov.get_box_mask()
    full_size = np.zeros(fov.shape, np.float32)
    np.multiply(resize(working_probability, fov_mask.shape), fov_mask, out=full_size[fov.box])
    return full_size


def preprocess_image(
    rgb: np.ndarray, preprocessing: Preprocessing, fov: FieldOfView | None = None
) -> PreprocessedImage:
    """Crop to `fov`, resample it to square pixels, and normalise exposure and colour cast.

    Raises:
        UngradableError: There is no field of view, or `needs_colour` is set and there is no colour.
    """
    fov = fov or find_fov(rgb)
    crop = rgb[fov.box]
    factor = fov.pixel_size * (preprocessing.field_px / fov.diameter)
    image = resize(crop, scale_shape(crop.shape, factor))
    fov_mask = fov.get_box_mask(image.shape)
    samples = image[::4, ::4][fov_mask[::4, ::4]]
    require(len(samples), "the image is too narrow to hold a field of view")
    median = np.median(samples, axis=0)
    is_red_free = median[0] <= median[1] / 8 and median[2] <= median[1]
    if preprocessing.needs_colour and (is_red_free or _is_greyscale(samples)):
        raise UngradableError("the image is greyscale or red-free; this model needs colour")
    if is_red_free:  # Cameras export red-free images as grey or as green: treat both as grey.
        image = image[..., 1:2].repeat(3, axis=2)
        median = median[1:2].repeat(3)
    if preprocessing.contrast:
        image = stretch_contrast(
            image, fov_mask, median, preprocessing.field_px, preprocessing.contrast
        )
    else:
        image = balance_colour(image, median, preprocessing.balance)
    image[~_erode_fov_mask(fov, image.shape)] = FUNDUS_COLOUR
    return PreprocessedImage(image, fov)


def _is_greyscale(samples: np.ndarray) -> bool:
    return bool(np.percentile(np.ptp(samples, axis=1), 90) <= 3)


def _erode_fov_mask(fov: FieldOfView, shape: tuple[int, ...]) -> np.ndarray:
    """Return the field of view at `shape`, less the border pixels that mix with the background.

    On a white background these would resemble lesions, so a model neither sees nor marks them.
    """
    radius = round(2 * max(shape[0] / fov.box_size[1], 1))
    # There is background beyond each side of the box, unless the image's frame cuts it there.
    padding = [
        (int(span.start > 0), int(span.stop < length))
        for span, length in zip(fov.box, fov.shape, strict=True)
    ]
    fov_mask = np.pad(fov.get_box_mask(shape).view(np.uint8), padding)
    eroded = cv2.erode(fov_mask, np.ones((2 * radius + 1,) * 2)) > 0
    return eroded[padding[0][0] :, padding[1][0] :][: shape[0], : shape[1]]
