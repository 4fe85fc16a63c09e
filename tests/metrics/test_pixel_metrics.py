import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn import metrics as reference

from drusen.metrics.bootstrap import bootstrap_statistic, compute_interval, draw_resample_counts
from drusen.metrics.histogram import (
    ThresholdCurves,
    coarsen_histogram,
    compute_histogram,
    compute_weighted_histogram,
)
from drusen.metrics.per_image import PerImageStatistics
from drusen.metrics.pixel import PixelMetrics
from tests.support import DEVICES


def make_pixels(seed, logit_scale=3.0, logit_offset=-4.0, count=20000):
    """Return probabilities, targets and a field-of-view mask."""
    rng = np.random.default_rng(seed)
    target = rng.random(count) < 0.03
    logits = logit_scale * (rng.normal(size=count) + 2 * target) + logit_offset
    return expit(logits).astype("f4"), target, rng.random(count) < 0.8


def concatenate_fov_pixels(seeds):
    probability, target, fov_mask = np.concatenate([make_pixels(seed) for seed in seeds], axis=1)
    return probability[fov_mask > 0], target[fov_mask > 0] > 0


def make_histogram(*arrays):
    return compute_histogram(*map(torch.from_numpy, arrays))


def make_statistics(patients):
    histograms = [make_histogram(*make_pixels(seed)) for seed in range(len(patients))]
    return PerImageStatistics(
        np.arange(len(patients)).astype(str),
        np.array(patients),
        np.array([ThresholdCurves(histogram).get_confusion(0.5) for histogram in histograms]),
        np.stack([coarsen_histogram(histogram).numpy() for histogram in histograms]),
    )


@given(st.integers(0, 99), st.floats(0.05, 3), st.floats(-12, 0))
def test_metrics_equal_scikit_learn_within_the_fov(seed, logit_scale, logit_offset):
    probability, target, fov_mask = make_pixels(seed, logit_scale, logit_offset)
    curves = ThresholdCurves(make_histogram(probability, target, fov_mask))
    p, y = probability[fov_mask], target[fov_mask]
    threshold = curves.find_best_threshold()
    metrics = curves.compute_metrics(threshold)
    mask = p >= threshold
    assert metrics["aupr"] == pytest.approx(reference.average_precision_score(y, p), abs=1e-3)
    assert metrics["auroc"] == pytest.approx(reference.roc_auc_score(y, p), abs=1e-3)
    assert metrics["dice"] == pytest.approx(reference.f1_score(y, mask))
    assert metrics["sensitivity"] == pytest.approx(mask[y].mean())
    assert metrics["specificity"] == pytest.approx(1 - mask[~y].mean())
    assert metrics["accuracy"] == pytest.approx(np.mean(y == mask))
    precision, recall, _ = reference.precision_recall_curve(y, p)
    best_dice = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
    assert metrics["dice"] == pytest.approx(best_dice, abs=3e-3)


def test_binary_probabilities():
    probability, target, _ = make_pixels(0)
    binary = (probability > 0.5).astype("f4")
    aupr = ThresholdCurves(make_histogram(binary, target)).compute_areas()["aupr"]
    assert aupr == pytest.approx(reference.average_precision_score(target, binary))


def test_weighted_sample():
    probability, target, _ = make_pixels(0)
    weight = np.where(target, 1.0, 7.0)
    histogram = compute_weighted_histogram(*map(torch.from_numpy, (probability, target, weight)))
    expected = reference.average_precision_score(target, probability, sample_weight=weight)
    assert ThresholdCurves(histogram).compute_areas()["aupr"] == pytest.approx(expected, abs=1e-3)


def test_dice_is_nan_without_positives():
    histogram = make_histogram(np.zeros(9, "f4"), np.zeros(9, bool))
    metrics = ThresholdCurves(histogram).compute_metrics(0.5)
    assert math.isnan(metrics["dice"]) and math.isnan(metrics["aupr"])
    assert metrics["specificity"] == 1


@pytest.mark.parametrize("device", DEVICES)
def test_metric_object_pools_updates_on_its_device(device):
    metric = PixelMetrics().to(device)
    for seed in 0, 1:
        metric.update(*(torch.from_numpy(array).to(device) for array in make_pixels(seed)))
    probability, target = concatenate_fov_pixels([0, 1])
    best = metric.compute()
    assert best["aupr"].device.type == metric.compute_curves().thresholds.device.type == device
    expected_aupr = reference.average_precision_score(target, probability)
    assert best["aupr"].item() == pytest.approx(expected_aupr, abs=1e-3)
    expected_dice = reference.f1_score(target, probability >= best["threshold"].item())
    assert best["dice"].item() == pytest.approx(expected_dice)

    metric.threshold = 0.125
    expected_dice = reference.f1_score(target, probability >= 0.125)
    assert metric.compute()["dice"].item() == pytest.approx(expected_dice)
    assert not metric.state_dict()


def test_metric_object_without_updates_is_nan_and_does_not_warn():
    metric = PixelMetrics()
    with warnings.catch_warnings(action="error"):
        assert metric.compute()["aupr"].isnan()
        metric.update(torch.tensor([0.9, 0.1]), torch.tensor([1, 0]))
        assert metric.compute()["aupr"] == 1
        metric.reset()
        assert metric.compute()["aupr"].isnan()


def test_each_resample_pools_the_images_that_it_draws():
    statistics = make_statistics(["a", "b", "a", "c"])
    counts = draw_resample_counts(statistics.patient)
    assert (counts[:, 0] == counts[:, 2]).all() and (counts[:, 1:].sum(axis=1) == 3).all()
    resamples = statistics.bootstrap_metrics()
    index = np.flatnonzero(counts[:, 0] == 2)[0]
    probability, target = concatenate_fov_pixels(np.arange(4).repeat(counts[index]))
    expected_aupr = reference.average_precision_score(target, probability)
    assert resamples["aupr"][index] == pytest.approx(expected_aupr, abs=1e-3)
    assert resamples["dice"][index] == pytest.approx(reference.f1_score(target, probability >= 0.5))
    low, high = compute_interval(resamples["dice"])
    assert low < statistics.compute_pooled_metrics()["dice"] < high


def test_bootstrap_interval_equals_scipy():
    values = np.random.default_rng(1).normal(size=200)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    interval = bootstrap_statistic(lambda indices: values[indices].mean(), np.arange(200))
    assert interval == pytest.approx(tuple(expected), abs=0.02)


def test_empty_mask_statistics():
    metrics = make_statistics(["a"]).with_empty_masks().compute_pooled_metrics()
    prevalence = concatenate_fov_pixels([0])[1].mean()
    expected = {"dice": 0, "aupr": prevalence, "auroc": 0.5, "sensitivity": 0, "specificity": 1}
    assert metrics == pytest.approx(expected | {"accuracy": 1 - prevalence})
