"""`drusen.measure`: what `drusen-predict` does for each image, from Python."""

import functools
from typing import Literal

import torch

from drusen.errors import DrusenError
from drusen.grading.scale import check_laterality
from drusen.inference.segmenter import Segmenter
from drusen.io.images import ImageSource, load_image
from drusen.io.masks import MaskFormat, MaskValue, load_mask
from drusen.preprocessing.landmarks import Point, to_point
from drusen.study.analyzer import ImageAnalyzer
from drusen.study.measurement import Measurement, measure
from drusen.study.metadata import ImageMetadata, validate_scale


def measure_image(
    source: ImageSource,
    *,
    model: Segmenter | None = None,
    mask: ImageSource | None = None,
    mask_value: MaskValue | None = None,
    invert_masks: bool = False,
    mask_orientation: Literal["auto", "upright", "stored"] = "auto",
    um_per_px: float | None = None,
    fovea: Point | None = None,
    disc: Point | None = None,
    eye: str | None = None,
) -> Measurement:
    """See `drusen.measure`."""
    check_laterality(eye)
    scale = None if um_per_px is None else validate_scale(um_per_px, "um_per_px")
    points = _validate_point(fovea, "fovea"), _validate_point(disc, "disc")
    metadata = ImageMetadata(*points, eye, scale, scale_source="argument")
    image = load_image(source)
    if mask is None:
        analysis, prediction = get_analyzer(model or load_bundled_model()).analyze(image)
    else:
        mask_format = MaskFormat(mask_value, invert_masks, mask_orientation)
        user_mask = load_mask(mask, image, mask_format)
        analysis, prediction = get_analyzer(None).analyze_mask(image, user_mask)
    return measure(analysis, prediction.mask, metadata)


@functools.cache
def load_bundled_model() -> Segmenter:
    """Load the bundled model, once."""
    return Segmenter.load(None)


@functools.lru_cache(2)
def get_analyzer(model: Segmenter | None) -> ImageAnalyzer:
    """Return an analyzer for `model`, without loading the locator again for each image."""
    return ImageAnalyzer(model, model.device if model else torch.device("cpu"))


def _validate_point(point: Point | None, name: str) -> Point | None:
    try:
        return to_point(point)
    except TypeError, ValueError:
        raise DrusenError(f"{name} must be two numbers (x, y), got {point!r}") from None
