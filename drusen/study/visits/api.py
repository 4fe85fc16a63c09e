"""`drusen.compare`: what `predict` does for two visits of one eye, from Python."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drusen.errors import UngradableError
from drusen.grading.scale import check_laterality
from drusen.inference.segmenter import Segmenter
from drusen.io.images import ImageSource, load_image
from drusen.io.masks import MaskFormat, load_mask
from drusen.preprocessing.landmarks import Point, to_point
from drusen.preprocessing.registration import (
    Registration,
    RegistrationError,
    extract_features,
    register_images,
)
from drusen.study.measurement import validate_landmarks
from drusen.study.metadata import ImageMetadata, validate_scale
from drusen.study.single import get_analyzer, load_bundled_model
from drusen.study.visits.comparison import (
    ComparisonInput,
    compare_pair,
    get_exclusion_reason,
    get_eye,
    judge_repeatability,
    make_unregistered_row,
)
from drusen.study.visits.thumbnail import decode_thumbnail, encode_thumbnail


@dataclass(frozen=True)
class Comparison:
    """The change between two images of one eye. Only `row` is set for an unregistered pair.

    Attributes:
        row: The pair's row of changes.csv, without the columns that come from a manifest.
        new_mask: The new drusen, as booleans of the baseline's size.
        regressed_mask: The regressed drusen, likewise.
        registration: Maps points and arrays between the baseline (fixed) and the later image.
    """

    row: dict[str, Any]
    new_mask: np.ndarray | None = None
    regressed_mask: np.ndarray | None = None
    registration: Registration | None = None


def compare_images(
    baseline: ImageSource,
    later: ImageSource,
    *,
    model: Segmenter | None = None,
    baseline_mask: ImageSource | None = None,
    later_mask: ImageSource | None = None,
    um_per_px: float | None = None,
    fovea: Point | None = None,
    disc: Point | None = None,
    eye: str | None = None,
) -> Comparison:
    """See `drusen.compare`."""
    check_laterality(eye)
    scale = None if um_per_px is None else validate_scale(um_per_px, "um_per_px")
    baseline_metadata = ImageMetadata(to_point(fovea), to_point(disc), eye, scale, "argument")
    inputs = []
    for name, source, mask, metadata in (
        ("baseline", baseline, baseline_mask, baseline_metadata),
        ("later", later, later_mask, ImageMetadata()),
    ):
        try:
            inputs.append(analyze_visit(source, metadata, model, mask))
        except UngradableError as error:
            reason: str | None = f"could not be graded ({error})"
        else:
            reason = get_exclusion_reason(inputs[-1].analysis)
        if reason:
            return Comparison({"eye": eye} | make_unregistered_row(f"the {name} image {reason}"))
    return compare_inputs(*inputs)


def analyze_visit(
    source: ImageSource,
    metadata: ImageMetadata,
    model: Segmenter | None = None,
    mask: ImageSource | None = None,
) -> ComparisonInput:
    """Analyse one image of a pair with `model`, or with the user's `mask`."""
    image = load_image(source)
    if mask is None:
        analysis, prediction = get_analyzer(model or load_bundled_model()).analyze(image)
    else:
        user_mask = load_mask(mask, image, MaskFormat())
        analysis, prediction = get_analyzer(None).analyze_mask(image, user_mask)
    validate_landmarks(analysis, metadata)
    # Through the stored JPEG, so that the numbers equal those of changes.csv.
    thumbnail = decode_thumbnail(encode_thumbnail(image.rgb, analysis.fov))
    return ComparisonInput(analysis, metadata, thumbnail, prediction.mask)


def compare_inputs(baseline: ComparisonInput, later: ComparisonInput) -> Comparison:
    """Register and compare two images that have been analysed."""
    row = {"eye": get_eye(baseline.analysis, baseline.metadata)}
    fixed, moving = (
        extract_features(image.thumbnail, image.analysis.fov, is_cropped=True)
        for image in (baseline, later)
    )
    try:
        registration = register_images(fixed, moving)
    except RegistrationError as error:
        return Comparison(row | make_unregistered_row(str(error)))
    result = compare_pair(baseline, later, registration)
    height, width = baseline.mask.shape
    masks = result.render_masks((0, 0, width, height), (height, width))
    return Comparison(row | judge_repeatability(result.row), *masks, registration)
