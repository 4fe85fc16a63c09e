"""The smart brush's features: how each pixel of a window compares with the stroke.

Contrasts are relative to the stroke's own, and lengths are fractions of the field of view's
diameter, so the features hold for any camera and resolution.
"""

from dataclasses import dataclass

import cv2
import numpy as np

FEATURE_COUNT = 29
_BACKGROUND_PX = 256
_BACKGROUND_SIGMAS = (0.05, 0.05, 0.025, 0.015)
_DARK_LEVEL = 10  # Added to both terms of a ratio, to bound the noise of dark retina.
_MIN_CONTRAST = 0.03


@dataclass(frozen=True)
class Window:
    """Arrays of one shape, around a stroke.

    Attributes:
        contrast: The green channel over the lesion-free background, less 1.
        probability: The model's lesion probability.
        mask: The current mask.
        distance: From the stroke's centre line, in pixels.
        seeds: The pixels of the stroke that are taken as certain.
        radius: The stroke's, in the window's pixels.
        diameter: The field of view's diameter, in the window's pixels.
    """

    contrast: np.ndarray
    probability: np.ndarray
    mask: np.ndarray
    distance: np.ndarray
    seeds: np.ndarray
    radius: float
    diameter: float


def estimate_background(green: np.ndarray, usable: np.ndarray, diameter: float) -> np.ndarray:
    """The level of lesion-free retina at low resolution, from the pixels where `usable` is true.

    It is a local mean in which each round gives less weight to the previous round's outliers.
    """
    step = max(int(diameter / _BACKGROUND_PX / 2), 1)
    width, height = (max(round(n * _BACKGROUND_PX / diameter), 1) for n in green.shape[::-1])
    levels, coverage = (
        cv2.resize(
            x[::step, ::step].astype(np.float32), (width, height), None, 0, 0, cv2.INTER_AREA
        )
        for x in (green, usable)
    )
    weights = prior = (coverage > 0.95).astype(np.float32) + np.float32(1e-6)
    for sigma in _BACKGROUND_SIGMAS:
        sums = np.dstack([levels * weights, weights])
        # The wider means take over inside a large lesion, where the local weights vanish.
        means = cv2.GaussianBlur(sums, (0, 0), sigma * _BACKGROUND_PX)
        means += 0.02 * cv2.blur(sums, (81, 81)) + 1e-4 * sums.mean((0, 1))
        background: np.ndarray = means[..., 0] / means[..., 1]
        residual = compute_contrast(levels, background)
        weights = prior / (1 + (residual / np.where(residual > 0, 0.03, 0.08).astype("f4")) ** 4)
    return background


def compute_contrast(green: np.ndarray, background: np.ndarray) -> np.ndarray:
    """The fraction by which `green` is brighter than `background`."""
    return np.asarray((green + _DARK_LEVEL) / (background + _DARK_LEVEL) - 1)


def compute_features(window: Window) -> np.ndarray:
    """`(FEATURE_COUNT, H, W)`. The first is the contrast in units of the stroked lesion's."""
    contrast, probability, seeds = window.contrast, window.probability, window.seeds

    def get_kernel_size(radius: float) -> tuple[int, int]:
        size = 2 * max(round(radius * window.diameter), 1) + 1
        return size, size

    def blur(plane: np.ndarray, radius: float) -> np.ndarray:
        return cv2.blur(cv2.blur(plane, get_kernel_size(radius)), get_kernel_size(radius))

    def dilate(plane: np.ndarray, radius: float) -> np.ndarray:
        return blur(cv2.dilate(plane, np.ones(get_kernel_size(radius), np.uint8)), radius / 3)

    near_peak = dilate(contrast, 0.002)
    peak = dilate(contrast, 0.006)
    trough = -dilate(-np.maximum(contrast, -_MIN_CONTRAST), 0.006)
    unit = max(float(peak[seeds].mean()), 0) + _MIN_CONTRAST
    mask = window.mask.astype(np.float32)
    mask_density = blur(mask, 0.003)
    _, labels = cv2.connectedComponents(window.mask.view(np.uint8))
    touched = select_components(labels, window.distance <= window.radius + 1)
    touched_density = mask_density[touched].max(initial=0.01)
    detail = contrast - blur(contrast, 0.003)
    planes = [
        np.clip(contrast / unit, -1, 2),
        np.clip((contrast - contrast[seeds].mean()) / unit, -1.5, 1.5),
        np.clip(near_peak / unit, -1, 2),
        np.clip(peak / unit, -1, 2),
        np.clip(contrast / (np.maximum(peak, 0) + _MIN_CONTRAST), -0.5, 1),
        (contrast - trough) / (np.maximum(peak - trough, 0) + _MIN_CONTRAST),
        np.clip(4 * detail / unit, -2, 2),
        np.clip(2 * (contrast - blur(contrast, 0.008)) / unit, -2, 2),
        np.clip(8 * contrast, -1, 3),
        probability,
        np.abs(probability - probability[seeds].mean()),
        blur(probability, 0.008),
        np.log(np.minimum(window.distance * np.float32(100 / window.diameter), 10) + 0.2),
        np.minimum(window.distance / np.float32(window.radius + 0.25), 5) / 2,
        window.distance <= window.radius,
        mask_density,
        blur(mask, 0.001),
        touched,
        np.clip(8 * blur(np.abs(detail), 0.002) / unit, 0, 2),
        np.clip(16 * (near_peak - trough), 0, 4),
    ]
    constants = [
        np.clip(contrast[seeds].mean() / unit, -1, 1),
        np.log(unit / _MIN_CONTRAST) / 2,
        probability[seeds].mean(),
        mask_density[seeds].mean(),
        min(mask_density[seeds].mean() / touched_density, 1),
        touched.any(),
        min(np.log(window.radius * 300 / window.diameter + 0.1), 2),
        min(30 * np.median(np.abs(detail[::3, ::3])) / unit, 3),
        min(np.log(np.count_nonzero(window.distance == 0) * 100 / window.diameter + 0.3), 1.5),
    ]
    features = np.empty((FEATURE_COUNT, *contrast.shape), np.float32)
    for index, values in enumerate([*planes, *constants]):
        features[index] = values
    return features


def select_components(labels: np.ndarray, where: np.ndarray) -> np.ndarray:
    """The pixels of each non-zero label that occurs in the boolean array `where`."""
    is_selected = np.zeros(labels.max() + 1, bool)
    is_selected[labels[where]] = True
    is_selected[0] = False
    return np.asarray(is_selected[labels])
