"""The smart brush: a stroke seeds a random walk, and whole lesions or false marks follow.

In a window around the stroke, a small perceptron turns each pixel's features into the walk's seed,
from -1 to 1. The stroke, and a distinct lesion's core or an evenly bright mark under it, are 1. The
walk spreads the seed along edges that are weak where the image's contrast or the model's
probability changes. Each positive region within the stroke's reach is selected whole.
"""

import functools
import json
import math
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

from drusen.ops import random_walk
from drusen.review.features import (
    FEATURE_COUNT,
    Window,
    compute_contrast,
    compute_features,
    estimate_background,
    select_components,
)
from drusen.review.strokes import (
    Box,
    Region,
    compute_stroke_distance,
    get_bounding_box,
    get_origin,
    get_shape,
)

WEIGHTS_PATH = Path(__file__).with_name("smart_brush.json")  # recipes/smart_brush.py writes it.
HIDDEN_UNITS = 24
MAX_WINDOW_PIXELS = 400_000  # The window of a longer stroke is downsampled to this.
_CHUNK_PIXELS = 4096  # The perceptron's activations then stay in the processor's cache.

# Lengths, as fractions of the field of view's diameter.
DEFAULT_RADIUS = 0.002
DEFAULT_REACH = 0.04
WALK_LENGTH = 0.0012
# The second margin is used if the first's border cuts `_MAX_BORDER_LENGTH` of the selection.
WINDOW_MARGINS = 0.03, 0.15
_MAX_BORDER_LENGTH = 0.01
_EDGE_LENGTH = 0.004  # A unit change of contrast or probability over this length has weight 1/e.
_MIN_LESION_WIDTH = 0.003
_MAX_MARK_WIDTH = 0.08  # A wider mask is a confluent mass, and is left to the perceptron.

_MAX_EDGE_EXPONENT = 3.0
_WALK_TOLERANCE = 0.05
_SEED_CONTRAST_RANGE = 0.03  # Stroked pixels this close to the brightest are always seeds.
_MIN_CORE_CONTRAST = 0.08
_CORE_LEVEL = 0.65  # As a fraction of the stroke's contrast.
_WHOLE_MARK_FRACTION = 0.75  # A mark that loses more than this fraction is erased whole.


def build_seed_networks() -> nn.ModuleDict:
    """The perceptrons `add` and `erase`, from a pixel's features to the logit that it changes."""

    def build_network() -> nn.Module:
        return nn.Sequential(
            nn.Linear(FEATURE_COUNT, HIDDEN_UNITS),
            nn.ReLU(inplace=True),
            nn.Linear(HIDDEN_UNITS, HIDDEN_UNITS // 2),
            nn.ReLU(inplace=True),
            nn.Linear(HIDDEN_UNITS // 2, 1),
        )

    return nn.ModuleDict({"add": build_network(), "erase": build_network()})


@functools.cache
def load_seed_networks() -> nn.ModuleDict:
    """The perceptrons with their bundled weights."""
    networks = build_seed_networks()
    weights = json.loads(WEIGHTS_PATH.read_bytes())
    networks.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return networks


class SmartBrush:
    """The smart brush of one image. Masks and points are in the coordinates of `rgb`.

    Args:
        rgb: The image, cropped to the box of its field of view.
        fov_mask: The field of view in that crop.
        diameter: The field of view's diameter in pixels.
        initial_mask: Lesions to leave out of the estimate of the background.
        probability: The model's probability over the crop, as uint8 at any resolution. Without
            it, the current mask stands in.
    """

    def __init__(
        self,
        rgb: np.ndarray,
        fov_mask: np.ndarray,
        diameter: float,
        initial_mask: np.ndarray,
        probability: np.ndarray | None,
    ) -> None:
        self.green = cv2.extractChannel(rgb, 1)
        self.fov_mask = fov_mask
        self.diameter = diameter
        self.probability = None if probability is None else probability / np.float32(255)
        self.background = estimate_background(self.green, fov_mask & ~initial_mask, diameter)

    def select(
        self, mask: np.ndarray, points: np.ndarray, radius: float, reach: float, is_adding: bool
    ) -> Region:
        """The pixels to add to `mask`, or to erase from it.

        Args:
            mask: The current mask.
            points: The stroke's centre line, `(N, 2)` as x, y.
            radius: The stroke's, in pixels. What it covers shows what to look for.
            reach: Similar regions within this many pixels of the line are selected too.
            is_adding: Whether the stroke marks a missed lesion, or else a false mark.
        """
        for margin in WINDOW_MARGINS:
            box = get_bounding_box(points, max(radius, reach) + margin * self.diameter, mask.shape)
            window = self.extract_window(mask, points, radius, is_adding, box)
            selected = self._select_in_window(window, reach / self.diameter, is_adding)
            border = np.concatenate([*selected[[0, -1]], *selected.T[[0, -1]]])
            if np.count_nonzero(border) < _MAX_BORDER_LENGTH * window.diameter:
                break
        return Region(box, _resize_mask(selected, get_shape(box)) & self.fov_mask[box])

    def extract_window(
        self, mask: np.ndarray, points: np.ndarray, radius: float, is_adding: bool, box: Box
    ) -> Window:
        """The arrays of `box` that `compute_features` needs."""
        scale = min(math.sqrt(MAX_WINDOW_PIXELS / math.prod(get_shape(box))), 1)
        height, width = (math.ceil(size * scale) for size in get_shape(box))
        diameter = self.diameter * scale
        green = cv2.resize(self.green[box], (width, height), interpolation=cv2.INTER_AREA)
        green = cv2.GaussianBlur(green.astype(np.float32), (0, 0), max(diameter / 2800, 0.5))
        fov_mask = _resize_mask(self.fov_mask[box], green.shape)
        contrast = compute_contrast(green, self._sample(self.background, box, green.shape))
        contrast *= fov_mask
        mask = _resize_mask(mask[box], green.shape)
        if self.probability is None:
            probability = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), diameter / 1000)
        else:
            probability = self._sample(self.probability, box, green.shape)

        window_points = (points - get_origin(box) + 0.5) * scale - 0.5
        distance = compute_stroke_distance(window_points, (slice(0, height), slice(0, width)))
        seeds = (distance <= radius * scale) & (mask != is_adding) & fov_mask
        if is_adding and seeds.any():
            # A stroke may cross the retina between lesions.
            peak = contrast[seeds].max()
            seeds &= contrast >= peak - max(abs(peak) / 2, _SEED_CONTRAST_RANGE)
        # Only the parts of the line that are beside a seed count as the stroke.
        to_seeds = cv2.distanceTransform((~seeds).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_3)
        line = (distance == 0) & (to_seeds <= radius * scale)
        if line.any() and not line[distance == 0].all():
            distance = cv2.distanceTransform((~line).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
        return Window(contrast, probability, mask, distance, seeds, radius * scale, diameter)

    def _select_in_window(self, window: Window, reach: float, is_adding: bool) -> np.ndarray:
        if not window.seeds.any():
            return window.seeds
        is_certain = window.seeds | (_find_core(window) if is_adding else _find_marks(window))
        features = torch.from_numpy(compute_features(window))
        with torch.inference_mode():
            network = load_seed_networks()["add" if is_adding else "erase"]
            chunks = features.flatten(1).T.split(_CHUNK_PIXELS)
            logits = torch.cat([network(chunk) for chunk in chunks]).view(features.shape[1:])
            seed = (logits / 2).tanh().masked_fill_(torch.from_numpy(is_certain), 1)
            spread = self._walk(window, seed, features[0])
        candidates = ((spread > 0) | is_certain) & (window.mask != is_adding)
        # A region includes the mask's lesions that it touches, so it can run all round one.
        _, labels, stats, _ = cv2.connectedComponentsWithStats(
            (candidates | window.mask).view(np.uint8)
        )
        labels = np.asarray(labels, np.int32)  # No copy; the stubs allow any numeric dtype.
        areas = stats[:, cv2.CC_STAT_AREA]
        is_reached = window.distance <= reach * window.diameter
        # Specks and remnants would each be counted as a druse.
        if is_adding:
            is_reached &= (areas >= (_MIN_LESION_WIDTH * window.diameter) ** 2)[labels]
        else:
            erased_areas = np.bincount(labels[candidates], minlength=len(areas))
            candidates |= (erased_areas > _WHOLE_MARK_FRACTION * areas)[labels]
        return np.asarray(select_components(labels, is_reached | window.seeds) & candidates)

    def _sample(self, coarse: np.ndarray, box: Box, shape: tuple[int, ...]) -> np.ndarray:
        """The part `box` of `coarse`, which covers the image, interpolated to `shape`."""
        coarse_scale = np.divide(coarse.shape, self.green.shape)[::-1]
        step = np.divide(get_shape(box), shape)[::-1] * coarse_scale
        matrix = np.c_[np.diag(step), get_origin(box) * coarse_scale + step / 2 - 0.5]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        size = shape[1], shape[0]
        return cv2.warpAffine(coarse, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)

    def _walk(self, window: Window, seed: torch.Tensor, contrast: torch.Tensor) -> np.ndarray:
        guide = torch.stack([contrast, torch.from_numpy(window.probability)])
        exponents = torch.zeros(1, 2, *seed.shape)
        exponents[0, 0, :, :-1] = guide.diff(dim=2).abs().sum(0)
        exponents[0, 1, :-1] = guide.diff(dim=1).abs().sum(0)
        exponents = (exponents * (_EDGE_LENGTH * window.diameter)).clamp_(max=_MAX_EDGE_EXPONENT)
        # A walk of n steps covers about √n pixels.
        step_count = (WALK_LENGTH * window.diameter) ** 2
        alpha = step_count / (step_count + 1)
        degree_ratio = 2 * math.exp(_MAX_EDGE_EXPONENT)
        weights = (-exponents).exp_()
        spread = random_walk(seed[None, None], weights, alpha, _WALK_TOLERANCE, degree_ratio)
        return spread[0, 0].numpy()


def _find_core(window: Window) -> np.ndarray:
    """The bright region under a stroke that is on a distinct lesion, mostly outside the mask."""
    level = window.contrast[window.seeds].mean()
    _, labels = cv2.connectedComponents((window.contrast > _CORE_LEVEL * level).view(np.uint8))
    core = select_components(labels, window.seeds)
    is_closed = not (core[[0, -1]].any() or core[:, [0, -1]].any())
    is_missed = np.count_nonzero(core & window.mask) < np.count_nonzero(core) / 2
    return np.asarray(core & (level > _MIN_CORE_CONTRAST and is_closed and is_missed))


def _find_marks(window: Window) -> np.ndarray:
    """The marks that are stroked where they are as bright as on average, so not on a dim rim."""
    _, labels = cv2.connectedComponents(window.mask.view(np.uint8))
    marks = np.zeros_like(window.mask)
    for label in np.unique(labels[window.seeds]):
        mark = labels == label
        level = window.contrast[mark].mean()
        is_typical = window.contrast[mark & window.seeds].mean() >= level - 0.2 * abs(level)
        if is_typical and np.count_nonzero(mark) < (_MAX_MARK_WIDTH * window.diameter) ** 2:
            marks |= mark
    return marks


def _resize_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    size = shape[1], shape[0]
    return cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
