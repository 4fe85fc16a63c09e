import itertools

import numpy as np
import torch
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.restoration import denoise_tv_chambolle

from drusen.models.baselines.halt import compute_otsu_thresholds
from drusen.ops import filters
from drusen.ops.growcut import run_growcut

IMAGE = torch.rand(1, 1, 20, 25, generator=torch.Generator().manual_seed(0))
ARRAY = IMAGE[0, 0].numpy()


def test_gaussian_blur_equals_scipy():
    expected = ndimage.gaussian_filter(ARRAY, 2, mode="nearest", truncate=3)
    np.testing.assert_allclose(filters.gaussian_blur(IMAGE, 2)[0, 0], expected, atol=1e-6)


def test_median_blur_equals_scipy():
    expected = ndimage.median_filter(ARRAY, 5, mode="nearest")
    np.testing.assert_array_equal(filters.median_blur(IMAGE, 5)[0, 0], expected)


def test_hessian_of_a_quadratic():
    y, x = torch.meshgrid(torch.arange(9.0), torch.arange(9.0), indexing="ij")
    actual = filters.compute_hessian_eigenvalues((x**2 + 3 * x * y - 2 * y**2)[None, None])[
        0, :, 4, 4
    ]
    np.testing.assert_allclose(actual, np.linalg.eigvalsh([[2, 3], [3, -4]]), atol=1e-5)


def test_total_variation_equals_scikit_image():
    expected = denoise_tv_chambolle(ARRAY, 0.2, eps=0, max_num_iter=21)
    actual = filters.denoise_total_variation(IMAGE, torch.tensor([0.2]), steps=20)
    np.testing.assert_allclose(actual[0, 0], expected, atol=1e-5)


def test_local_contrast_removes_illumination_and_keeps_a_blob():
    image = torch.linspace(0.3, 0.7, 200).expand(1, 3, 200, 200).clone()
    image[..., 98:102, 98:102] += 0.12
    contrast = filters.compute_local_contrast(image, cell_size=8)[0, 1]
    assert contrast[20:80, 30:170].abs().max() < 0.01
    assert abs(contrast[100, 100] - 0.12 / 0.6) < 0.01


def test_otsu_threshold_equals_scikit_image():
    levels = np.random.default_rng(0).normal([60, 140], [15, 25], (999, 2))
    levels = levels.clip(0, 255).astype(np.uint8)
    histogram = torch.tensor(np.bincount(levels.ravel(), minlength=256)).double()
    assert compute_otsu_thresholds(histogram[None]) == threshold_otsu(levels)


def test_growcut_equals_a_per_pixel_loop():
    labels, strength = np.zeros((20, 25), "f4"), np.zeros((20, 25), "f4")
    for label, point in enumerate([(3, 4), (10, 20), (17, 8)], 1):
        labels[point], strength[point] = label, 1
    actual = run_growcut(IMAGE[0], torch.tensor(labels), torch.tensor(strength), 1.5, 6)
    for _ in range(6):
        old_labels, old_strength = labels.copy(), strength.copy()
        for p, step in itertools.product(np.ndindex(20, 25), np.ndindex(3, 3)):
            q = p[0] + step[0] - 1, p[1] + step[1] - 1
            if 0 <= q[0] < 20 and 0 <= q[1] < 25:
                attack = (1 - abs(ARRAY[p] - ARRAY[q]) / 1.5) * old_strength[q]
                if attack > strength[p]:
                    labels[p], strength[p] = old_labels[q], attack
    np.testing.assert_array_equal(actual, labels)
