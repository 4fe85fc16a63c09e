"""Which pixels of an exported mask are lesions. Messages continue a sentence about the mask.

The pixels are first reduced to their contrast against the background, which is black, white or
transparent. A mask with hard edges is then a label image, whose values number either lesions or
classes. A mask with soft edges, from antialiasing, JPEG or a model, is cut at half its range.
"""

from typing import Literal, NoReturn

import cv2
import numpy as np

from drusen.errors import DrusenError, require
from drusen.io.regions import Regions, find_regions, get_channel_max, is_grey

MaskValue = int | list[int] | Literal["any"]

# With fewer values than this, one region for each could as well be one for each class.
_MIN_INSTANCE_COUNT = 4
# A lesion may be in several parts, but a class is in many.
_MAX_REGIONS_PER_INSTANCE = 1.5
# No annotation scheme has more classes: these are a cycling palette of instance colours.
_MAX_CLASS_COUNT = 16
# Values under this are labels however thin their regions are, never a soft edge.
_MAX_LABEL_VALUE = 32
# Colours whose directions in RGB are this close are one hue. JPEG desaturates small regions.
_MIN_HUE_COSINE = 0.95
_MIN_SMALL_REGION_HUE_COSINE = 0.75
_SMALL_REGION_AREA = 50
# With this many hues, soft-edged regions are coloured by instance.
_MIN_INSTANCE_HUE_COUNT = 8
_VALUE_OPTION = "--mask-value (dataset.mask_value in training)"
_LOSSLESS_ADVICE = "export it as PNG without antialiasing"


def extract_foreground(pixels: np.ndarray, value: MaskValue | None, invert: bool) -> np.ndarray:
    """The boolean mask of grey, RGB, or either with alpha. `MaskFormat` explains the options."""
    colors = np.atleast_3d(pixels)
    if colors.dtype == bool:
        colors = colors.astype(np.uint8)
    require(np.isfinite(colors.max()), "holds values that are not finite")
    colors, opacity = _split_alpha(colors)
    has_class = value is not None and not isinstance(value, str)
    if opacity is not None:
        painted = _cut_at_half_peak(opacity, min_peak_fraction=1 / 10)
        if value is None:
            _check_layer(colors, opacity, painted)
        return painted & _select_class(colors, value) if has_class else painted

    white_level = 255 if colors.dtype == np.uint8 else 65535 if colors.dtype == np.uint16 else None
    # Black on white is left to `invert`: it could as well be a mask that covers the eye.
    is_on_white = white_level is not None and _is_color_on_white(colors, white_level)
    contrast = white_level - colors if white_level and is_on_white else colors
    if has_class:
        _check_hard_edges(contrast)
        return _select_class(colors, value)
    mask = _find_lesions(colors, contrast, takes_any=value == "any")
    return ~mask if invert and not is_on_white else mask


def check_filled(mask: np.ndarray) -> None:
    """Raise if most of the mask is thin closed contours, which would measure as the wrong area."""
    contours, hierarchy = cv2.findContours(
        np.ascontiguousarray(mask).view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
    )
    if hierarchy is None or (parents := hierarchy[0, :, 3].astype(int)).max() < 0:
        return
    areas = np.array([cv2.contourArea(contour) for contour in contours])
    lengths = np.array([cv2.arcLength(contour, closed=True) for contour in contours])
    is_hole = parents >= 0
    hole_areas = np.bincount(parents[is_hole], areas[is_hole], len(areas))
    hole_lengths = np.bincount(parents[is_hole], lengths[is_hole], len(areas))
    stroke_widths = 2 * (areas - hole_areas) / np.maximum(lengths + hole_lengths, 1) + 1
    is_unfilled = hole_areas > areas * np.where(stroke_widths <= 4.5, 0.1, 0.5)
    require(
        areas[is_unfilled & ~is_hole].sum() <= areas[~is_hole].sum() / 2,
        "holds unfilled contours: export the lesions as filled regions",
    )


def _split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The colour channels and, if alpha is what marks the lesions, the opacity."""
    if pixels.shape[2] not in (2, 4):
        return pixels, None
    colors, alpha = pixels[..., :-1], pixels[..., -1]
    if alpha.min() == alpha.max():
        return (colors if alpha.max() else np.zeros_like(colors)), None
    is_opaque = alpha > alpha.max() / 2
    is_black = get_channel_max(colors) == 0
    has_black_background = is_opaque.mean() > 0.25 and is_black[is_opaque].mean() > 0.5
    if has_black_background or is_opaque.mean() > 0.5:  # An opaque mask with transparent corners.
        return colors * is_opaque[..., None], None
    return colors, alpha - alpha.min()


def _is_color_on_white(colors: np.ndarray, white_level: int) -> bool:
    border = np.concatenate([colors[0], colors[-1], colors[:, 0], colors[:, -1]])
    if (border.min(axis=1) > 0.95 * white_level).mean() < 0.5:
        return False
    contrast = get_channel_max(white_level - colors)
    is_drawn = contrast > contrast.max() / 2
    if not is_drawn.any() or (is_grey(colors) and contrast.max() > 0.8 * white_level):
        return False
    return bool(np.quantile(get_channel_max(colors)[is_drawn], 0.25) > white_level / 5)


def _select_class(colors: np.ndarray, value: MaskValue | None) -> np.ndarray:
    values = np.atleast_1d(np.asarray(value))
    selected = np.asarray((colors == values).all(axis=2))
    # A palette index, given for a mask that is read by its colours, would select nothing.
    if (
        len(values) == 1
        and values[0] not in (0, 255)
        and not selected.any()
        and not is_grey(colors)
    ):
        found = _format_colors(colors[get_channel_max(colors) > 0])
        raise DrusenError(f"is in colour, so the mask value must be [r,g,b], one of: {found}")
    return selected


def _check_hard_edges(contrast: np.ndarray) -> None:
    """Raise if selecting one exact value would miss part of each lesion."""
    strength = get_channel_max(contrast)
    if _has_one_color(contrast, strength) or _is_photograph(strength):
        return
    regions = find_regions(contrast, strength > 0)
    require(
        regions.color_count <= _MAX_CLASS_COUNT or not _has_soft_edges(regions),
        f"has soft edges, so a mask value cannot select a class: {_LOSSLESS_ADVICE}",
    )


def _find_lesions(colors: np.ndarray, contrast: np.ndarray, takes_any: bool) -> np.ndarray:
    """`contrast` is each channel's distance from the background; `colors` are for messages."""
    strength = get_channel_max(contrast)
    low, high = float(strength.min()), float(strength.max())
    if contrast.dtype.kind == "f" and (high <= 1 or (contrast % 1).any()):  # Probabilities.
        return np.asarray(strength > max(high, 1) / 2)
    is_drawn = strength > 0
    if _has_one_color(contrast, strength):
        return is_drawn

    regions = find_regions(colors, is_drawn)
    # Consecutive numbers, each used about once, are instances even if they are thin and touch.
    is_numbered = max(high, len(regions.colors)) <= _MAX_REGIONS_PER_INSTANCE * regions.color_count
    if is_numbered or not _has_soft_edges(regions):
        if not takes_any:
            _check_instances(regions.colors)
        return is_drawn
    if high < _MAX_LABEL_VALUE:
        if not takes_any:
            _raise_several_classes(regions.colors)
        return is_drawn

    require(
        not _is_photograph(strength),
        "looks like paint flattened onto the photograph: export the painted layer alone",
    )
    if not takes_any:
        hue_count = _count_hues(contrast, strength)
        has_classes = hue_count > 1 or _has_midtone_plateau(strength, regions)
        if has_classes and hue_count < _MIN_INSTANCE_HUE_COUNT:
            found = _format_colors(colors[strength > high / 4], limit=5)
            raise DrusenError(
                f"holds several classes with soft edges: {found}. "
                f"If all are drusen, set {_VALUE_OPTION} to any; else {_LOSSLESS_ADVICE}"
            )
        if is_grey(contrast):  # It may be a model's probabilities, where a faint spot is no lesion.
            return np.asarray(strength > (low + high) / 2)
    return _cut_at_half_peak(strength, min_peak_fraction=1 / 4)


def _has_one_color(contrast: np.ndarray, strength: np.ndarray) -> bool:
    drawn = contrast[strength > 0]
    return bool((drawn == drawn[:1]).all())


def _has_soft_edges(regions: Regions) -> bool:
    """Whether the regions are steps of gradients, and not each a lesion."""
    is_fringe = regions.touches_region & ~regions.contains_square(3)
    # Enlarging a soft mask makes its steps solid, but leaves them many and enclosed by each other.
    has_many_steps = (
        len(regions.colors) / _MAX_REGIONS_PER_INSTANCE > regions.color_count > _MAX_CLASS_COUNT
    )
    return bool(is_fringe.mean() >= 0.5 or (has_many_steps and regions.touches_region.mean() > 0.9))


def _is_photograph(strength: np.ndarray) -> bool:
    """Whether much of it has continuous tones, as no mask has."""
    low, high = float(strength.min()), float(strength.max())
    is_midtone = (strength > low + (high - low) / 8) & (strength < high - (high - low) / 8)
    return bool(is_midtone.mean() > 0.15)


def _has_midtone_plateau(strength: np.ndarray, regions: Regions) -> bool:
    """Whether one level, well under the strongest, fills solid areas: a second class."""
    is_midtone = (strength > strength.max() / 8) & (strength < 0.75 * strength.max())
    region_indices = regions.labels[is_midtone] - 1
    is_solid = regions.contains_square(5)[region_indices]
    level_areas = np.unique(strength[is_midtone][is_solid], return_counts=True)[1]
    return bool(level_areas.max(initial=0) > 0.1 * is_midtone.sum())


def _check_layer(colors: np.ndarray, opacity: np.ndarray, painted: np.ndarray) -> None:
    """Raise if a transparent layer is painted with several classes."""
    # Where the opacity varies, compositing rounds or scales a brush's colour, but keeps its hue.
    if opacity[painted].min() < opacity.max():
        hues = (colors.astype(np.float32) + 1) * painted[..., None]
        if _count_hues(hues, get_channel_max(hues)) == 1:
            return
    regions = find_regions(colors, painted)
    _check_instances(regions.colors[regions.contains_square(3)])


def _check_instances(region_colors: np.ndarray) -> None:
    """Raise unless there is one colour, or about one for each region."""
    color_count = len(np.unique(region_colors, axis=0))
    has_color_per_region = len(region_colors) <= _MAX_REGIONS_PER_INSTANCE * color_count
    is_instance_map = color_count >= _MIN_INSTANCE_COUNT and has_color_per_region
    if 1 < color_count <= _MAX_CLASS_COUNT and not is_instance_map:
        _raise_several_classes(region_colors)


def _raise_several_classes(colors: np.ndarray) -> NoReturn:
    raise DrusenError(
        f"holds several classes: {_format_colors(colors)}. Choose one with {_VALUE_OPTION}, "
        "or set that to any if all are drusen"
    )


def _format_colors(colors: np.ndarray, limit: int = _MAX_CLASS_COUNT) -> str:
    """The most frequent of the colours (N, C), in ascending order."""
    values, counts = np.unique(colors.astype(np.int64), axis=0, return_counts=True)
    frequent = values[np.sort(np.argsort(-counts, kind="stable")[:limit])].tolist()
    return ", ".join(str(color[0] if len(set(color)) == 1 else color) for color in frequent)


def _cut_at_half_peak(strength: np.ndarray, min_peak_fraction: float) -> np.ndarray:
    """Threshold each lesion at half its own peak, so that faint strokes count like strong ones."""
    is_drawn = strength > 0
    if strength[is_drawn].min() == strength.max():
        return is_drawn

    from skimage.segmentation import watershed

    levels = strength.astype(np.float32)
    is_peak = levels == cv2.dilate(levels, np.ones((3, 3), np.uint8))
    is_peak &= levels >= min_peak_fraction * levels.max()
    markers = np.asarray(cv2.connectedComponents(is_peak.view(np.uint8))[1], np.int32)
    peaks = np.full(markers.max() + 1, np.inf, np.float32)
    peaks[markers[is_peak]] = levels[is_peak]
    return np.asarray(levels > peaks[watershed(-levels, markers, mask=is_drawn)] / 2)


def _count_hues(contrast: np.ndarray, strength: np.ndarray) -> int:
    """The number of distinct hues among the mean colours of the drawn components."""
    is_drawn = strength > strength.max() / 4
    if is_grey(contrast):
        return 1
    components = cv2.connectedComponents(is_drawn.view(np.uint8))[1][is_drawn] - 1
    sums = np.column_stack([np.bincount(components, channel) for channel in contrast[is_drawn].T])
    directions = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    areas = np.bincount(components)
    limits = np.where(areas < _SMALL_REGION_AREA, _MIN_SMALL_REGION_HUE_COSINE, _MIN_HUE_COSINE)
    remaining = np.argsort(-areas)
    hue_count = 0
    while len(remaining):
        cosines = directions[remaining] @ directions[remaining[0]]
        remaining = remaining[cosines < limits[remaining]]
        hue_count += 1
    return hue_count
