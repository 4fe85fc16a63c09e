import numpy as np
import pytest

from drusen.metrics.clinical import compare_masks, compute_clinical_metrics, compute_icc
from drusen.preprocessing.field_of_view import make_full_frame_fov
from drusen.preprocessing.landmarks import Landmarks


def test_icc_equals_shrout_and_fleiss_example():
    ratings = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]
    assert compute_icc(np.array(ratings, float)) == pytest.approx(0.29, abs=0.001)


def test_sensitivity_by_size_and_the_limits_of_agreement():
    target = np.zeros((100, 100), bool)
    target[5:9, 5:9] = target[20:24, 5:9] = target[40:60, 40:60] = True  # 40, 40 and 200 µm.
    partial = target.copy()
    partial[:10] = partial[50:] = False
    landmarks = Landmarks((0, 0), (476, 0))  # 10 µm per pixel.
    comparisons = [
        compare_masks(target, mask, make_full_frame_fov(target.shape), landmarks)
        for mask in (target, partial)
    ]
    metrics = compute_clinical_metrics(comparisons)
    assert (metrics["sensitivity_small"], metrics["sensitivity_large"]) == (0.75, 1)
    assert np.isnan(metrics["sensitivity_medium"]) and metrics["scales_assumed"] == 0
    differences = [0, -216e-4]
    assert metrics["area_bias_mm2"] == pytest.approx(np.mean(differences))
    half_width = metrics["area_limit_high_mm2"] - metrics["area_bias_mm2"]
    assert half_width == pytest.approx(1.96 * np.std(differences, ddof=1))
