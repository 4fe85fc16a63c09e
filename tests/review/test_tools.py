"""The tools' geometry, the threshold's handling of edits, and the smart brush."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from drusen.review.mask_state import MaskState
from drusen.review.smart_brush import DEFAULT_RADIUS, DEFAULT_REACH, SmartBrush
from drusen.review.strokes import rasterize_polygon, rasterize_stroke, select_lesion

SHAPE = 40, 50
points = st.tuples(st.integers(0, SHAPE[1] - 1), st.integers(0, SHAPE[0] - 1))


def to_mask(region, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[region.box] = region.pixels
    return mask


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@given(points, points, st.floats(0.5, 12))
def test_stroke_covers_the_pixels_within_its_radius(start, end, radius):
    offsets = np.dstack(np.indices(SHAPE)[::-1]) - start
    direction = np.subtract(end, start)
    along = np.clip(offsets @ direction / max(direction @ direction, 1), 0, 1)
    distance = np.linalg.norm(offsets - along[..., None] * direction, axis=2)
    mask = to_mask(rasterize_stroke(np.array([start, end], float), radius, SHAPE))
    assert mask[distance < radius - 0.75].all()
    assert not mask[distance > radius + 0.75].any()


def test_gestures_outside_the_image_select_nothing():
    outside = np.array([(-90.0, -70), (-40, -70), (-40, 300)])
    assert not rasterize_stroke(outside, 5, SHAPE).pixels.any()
    assert not rasterize_polygon(outside, SHAPE).pixels.any()
    assert select_lesion(np.ones(SHAPE, bool), outside[0], 5) is None


@given(st.integers(0, 99), points)
def test_click_selects_the_nearest_connected_component(seed, point):
    mask = np.random.default_rng(seed).random(SHAPE) < 0.2
    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    distance = np.linalg.norm(np.dstack(np.indices(SHAPE)[::-1]) - point, axis=2)
    region = select_lesion(mask, np.array(point, float), 1.5)
    if distance[mask].min() > 1.5:
        assert region is None
        return
    selected = to_mask(region)
    assert np.array_equal(selected, labels == labels[selected][0])
    assert distance[selected].min() == distance[mask].min()


@given(st.lists(st.sampled_from([0.1, 0.3, 0.7, 0.95]), min_size=1, max_size=4))
def test_threshold_keeps_edits_and_does_not_revive_a_deleted_lesion(thresholds):
    y, x = np.indices(SHAPE)
    kept, deleted = (0.9 * np.exp(-((x - cx) ** 2 + (y - 15) ** 2) / 30) for cx in (12, 37))
    probability = np.maximum(kept, deleted)
    state = MaskState(probability >= 0.5, np.zeros(SHAPE, bool), 0.5)
    added = rasterize_stroke(np.array([(25.0, 33)]), 3, SHAPE)
    assert state.paint(added, True)
    assert state.paint(select_lesion(state.mask, np.array([37, 15]), 1), False)
    for threshold in thresholds:
        state = MaskState.decode(state.mask, state.encode())
        state.apply_threshold(threshold, probability >= threshold)
        assert np.array_equal(state.mask, (kept >= threshold) | to_mask(added))
    assert MaskState.decode(state.mask, state.encode()).threshold == thresholds[-1]


def make_lesions(size):
    """A shaded, noisy retina with a lobed druse, a round one beside it, and a distant one."""
    y, x = np.indices((size, size), np.float32) / size

    def make_disc(cx, cy, radius):
        return np.hypot(x - cx, y - cy) < radius

    lobed = make_disc(0.5, 0.5, 0.012) | make_disc(0.485, 0.51, 0.01)
    lesions = lobed, make_disc(0.53, 0.485, 0.008), make_disc(0.7, 0.3, 0.012)
    glow = cv2.GaussianBlur(np.any(lesions, axis=0).astype(np.float32), (0, 0), size / 800)
    noise = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    green = (70 + 40 * x) * (1 + 0.25 * glow) + noise
    return np.dstack([1.8 * green, green, 0.4 * green]).clip(0, 255).astype(np.uint8), lesions


@pytest.mark.parametrize("size", [500, 1500])
def test_smart_brush_takes_whole_lesions_within_its_reach(size):
    rgb, (lobed, near, distant) = make_lesions(size)
    empty = np.zeros((size, size), bool)
    brush = SmartBrush(rgb, ~empty, size, empty, None)

    def select(mask, stroke, reach, is_adding):
        region = brush.select(
            mask, np.array(stroke) * size, DEFAULT_RADIUS * size, reach * size, is_adding
        )
        return to_mask(region, mask.shape)

    alone = select(empty, [(0.503, 0.497)], 0, True)
    assert compute_dice(alone, lobed) > 0.8
    assert not (alone & near).any()
    cluster = select(empty, [(0.503, 0.497)], DEFAULT_REACH, True)
    assert compute_dice(cluster, lobed | near) > 0.8
    assert cluster[near].mean() > 0.7
    # This stroke crosses bare retina, and at the larger size its window is downsampled.
    swept = select(empty, [(0.45, 0.55), (0.75, 0.25)], 0, True)
    assert min(swept[lobed].mean(), swept[distant].mean()) > 0.7
    assert compute_dice(swept & ~near, lobed | distant) > 0.7

    false_mark = np.roll(lobed, round(0.1 * size), axis=0)
    erased = select(lobed | false_mark, [(0.5, 0.6)], DEFAULT_REACH, False)
    assert compute_dice(erased, false_mark) > 0.95
    assert not select(lobed, [(0.2, 0.2)], DEFAULT_REACH, False).any()
