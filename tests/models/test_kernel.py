from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics.pairwise import rbf_kernel

from drusen.errors import DrusenError
from drusen.models.base import Example, to_model_input
from drusen.models.checkpoint import load_checkpoint
from drusen.models.components.kernel import KernelClassifier
from drusen.models.components.platt import fit_platt_scaling
from drusen.models.components.sampling import PixelSamples, sample_pixels
from drusen.models.sfl import SupervisedFeatures
from drusen.ops.sfl import project_image

STORED_DIRECTORY = Path(__file__).with_name("stored")


def make_population(count, seed, positive_fraction):
    rng = np.random.default_rng(seed)
    label = rng.random(count) < positive_fraction
    features = rng.normal(size=(count, 4)) + 40 + label[:, None]
    return torch.tensor(features).float(), torch.tensor(label)


def make_examples(lesion_row_count):
    target = torch.arange(100)[:, None].expand(100, 100) < lesion_row_count
    return [Example(torch.rand(1, 3, 100, 100), torch.ones_like(target), target)]


def test_decision_equals_libsvm_and_the_posterior_is_calibrated():
    x, label = make_population(40000, 0, positive_fraction=0.5)
    classifier = KernelClassifier()
    indices = torch.arange(1200)
    svm = classifier.fit_svm(x[indices], label[indices], c=1, gamma=0.5, whiten=1)
    classifier.calibrate(PixelSamples(x, label, torch.where(label, 1.0, 19.0)), indices)

    x, label = make_population(20000, 1, positive_fraction=0.05)
    expected = svm.decision_function(x * classifier.scale)
    decision = classifier.compute_decision(x).numpy()
    np.testing.assert_allclose(decision, expected, atol=1e-3)
    assert np.mean((decision > 0) == (expected > 0)) >= 0.9999
    assert float(classifier(x).mean()) == pytest.approx(float(label.float().mean()), rel=0.1)


def test_platt_scaling_recovers_the_log_odds():
    rng = np.random.default_rng(0)
    scores = rng.normal(2, 3, 5000)
    labels = rng.random(5000) < expit(0.7 * scores - 1.4)
    assert fit_platt_scaling(scores, labels) == pytest.approx((0.7, -1.4), abs=0.1)
    weighted = fit_platt_scaling(scores, labels, np.where(labels, 1, np.e))
    assert weighted == pytest.approx((0.7, -2.4), abs=0.15)
    assert fit_platt_scaling(-scores, labels)[0] > 0


def test_coarse_to_fine_classification_changes_no_pixels_class():
    model, _ = load_checkpoint(STORED_DIRECTORY / "sfl.ckpt")
    stored = np.load(STORED_DIRECTORY / "drw_labels_output.npz")
    image = to_model_input(torch.from_numpy(stored["image"])[None])
    fov_mask = torch.from_numpy(stored["fov_mask"])
    features = project_image(model.compute_channels(image), model.u, model.v)[0]
    exhaustive = model.classifier.compute_decision(features[fov_mask])
    decision = model.compute_decision(image, fov_mask)[fov_mask]
    assert (decision - exhaustive).abs().max() > 0.01, "no pixel was skipped"
    assert (exhaustive > 0).any() and torch.equal(decision > 0, exhaustive > 0)


def test_least_squares_svm_solves_its_linear_system():
    x, label = make_population(50, 0, positive_fraction=0.4)
    classifier = KernelClassifier()
    classifier.fit_least_squares(x, label, c=2, gamma=1)
    kernel = rbf_kernel((x * classifier.scale).double(), gamma=1)
    system = np.block(
        [[np.zeros((1, 1)), np.ones((1, 50))], [np.ones((50, 1)), kernel + np.eye(50) / 2]]
    )
    bias, *weights = np.linalg.solve(system, np.r_[0, 2 * label.numpy() - 1])
    np.testing.assert_allclose(classifier.compute_decision(x), kernel @ weights + bias, atol=1e-4)


def test_sample_weights_sum_to_the_class_areas():
    rng = np.random.default_rng(0)
    samples = sample_pixels(make_examples(5), lambda example, y, x: y, 300, 3000, rng, 0.5)
    assert torch.equal(samples.label, samples.features < 5)
    assert samples.weight[samples.label].sum() == pytest.approx(500, rel=0.1)
    assert samples.weight[~samples.label].sum() == pytest.approx(9500, rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "lesion_row_count", "message"),
    [
        ({"ranks": [16, 5]}, 5, r"model\.ranks.*model\.patch=15, got \[16, 5\]"),
        ({"patch": 8}, 5, r"model\.patch.*got 8"),
        ({"lesion_share": 1}, 5, r"model\.lesion_share"),
        ({}, 0, r"0 lesion pixels.*field_px"),
        ({}, 100, r"one class only.*dataset\.invert_masks"),
        ({"neighbours": 150}, 1, r"model\.neighbours"),
    ],
)
def test_sfl_error_names_the_setting(arguments, lesion_row_count, message):
    with pytest.raises(DrusenError, match=message):
        model = SupervisedFeatures(**arguments)
        samples = model.sample_patches(make_examples(lesion_row_count), np.random.default_rng(0))
        model.compute_moments(samples)
