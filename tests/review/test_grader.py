"""The benchmarks' own arithmetic."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from benchmarks.review_grader import ErrorComponents, select_with_plain_brush, simulate_grader
from benchmarks.review_queue import compute_recall


@given(st.integers(0, 999))
def test_local_relabelling_equals_labelling_the_whole_mask(seed):
    rng = np.random.default_rng(seed)
    mask, target = ndimage.gaussian_filter(rng.normal(size=(2, 30, 40)), (0, 1.5, 1.5)) > 0.05
    errors = ErrorComponents(mask, target)
    for top, left in rng.integers(0, 24, (4, 2)):
        box = slice(top, top + 6), slice(left, left + 6)
        mask[box] = rng.random() < 0.5
        errors.update(box)
    expected = [
        (area, is_missed)
        for is_missed, pixels in ((True, target & ~mask), (False, mask & ~target))
        for area in np.bincount(ndimage.label(pixels, np.ones((3, 3)))[0].ravel())[1:]
    ]
    assert sorted(component[:2] for component in errors.components.values()) == sorted(expected)


def test_grader_acts_on_the_largest_error_first():
    target = np.zeros((20, 40), bool)
    target[5:8, 5:8] = target[15, 20] = target[15, 30] = True
    case = SimpleNamespace(mask=np.zeros_like(target), target=target)
    grading = simulate_grader(case, select_with_plain_brush, drag=False, min_actions=3)
    assert grading.dice == pytest.approx([0, 18 / 20, 20 / 21, 1])
    assert grading.actions_to_halve == 1


def test_queue_recall_shares_ties():
    priorities = np.array([0.9, 0.5, 0.5, 0.1, 0.1])
    contradictions = np.array([True, True, False, False, True])
    assert compute_recall(priorities, contradictions, 0.4) == pytest.approx(1.5 / 3)
