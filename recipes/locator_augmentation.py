"""The locator's augmentation: random framing, simulated lesions and photometric distortion."""

from typing import NamedTuple

import cv2
import numpy as np

from drusen.models.locator import INPUT_SIZE

DISC_RADIUS = 0.19  # As a fraction of the disc-to-fovea distance.
_SHADING, _HAEMORRHAGE, _PLAQUE, _DEPOSITS, _ATROPHY = range(5)
_OUTPUT_SIZE = (INPUT_SIZE, INPUT_SIZE)


def _normalise_coordinates(pixels):
    """Map pixel coordinates of the output to [-1, 1]."""
    return (pixels - (INPUT_SIZE - 1) / 2) / (INPUT_SIZE / 2)


_Y, _X = _normalise_coordinates(np.indices(_OUTPUT_SIZE, np.float32))
_RADIUS = np.hypot(_X, _Y)


class LandmarkExample(NamedTuple):
    pixels: np.ndarray  # RGB, and the field of view as a fourth channel.
    points: np.ndarray  # The fovea and the disc, as x and y.


def augment_example(example, rng):
    """Draw one augmented view of `example`.

    Returns:
        The uint8 image, its field of view, the two points, and the distance of each point outside
        the field of view, in disc radii.
    """
    fovea, disc = example.points
    distance = np.linalg.norm(disc - fovea)
    height, width = example.pixels.shape[:2]
    if rng.random() < 0.35:  # Close to the original framing.
        diameter = max(height, width) * rng.uniform(0.94, 1.06)
        centre = np.array([width, height]) / 2 + rng.normal(0, 0.02 * diameter, 2)
    else:  # From 24° to 60°, centred anywhere from beyond the fovea to beyond the disc.
        diameter = distance * (
            rng.uniform(1.5, 2.7) if rng.random() < 0.85 else rng.uniform(2.7, 3.7)
        )
        axis_position = rng.normal(0, 0.2) if rng.random() < 0.65 else rng.uniform(-0.6, 1.6)
        centre = fovea + axis_position * (disc - fovea) + rng.normal(0, 0.13 * distance, 2)
    angle = rng.normal(0, 0.14)
    stretch = np.exp(rng.normal(0, 0.05))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    scale = INPUT_SIZE / diameter
    linear = np.diag([rng.choice([-1, 1]) * stretch, 1 / stretch]) @ rotation * scale
    shift = (INPUT_SIZE - 1) / 2 - linear @ centre
    warped = cv2.warpAffine(example.pixels, np.c_[linear, shift], _OUTPUT_SIZE)
    points = example.points @ linear.T + shift
    distance *= scale

    fov_mask = (warped[..., 3] > 250) & (_RADIUS < 1) & (np.abs(_Y) < rng.uniform(0.78, 1.3))
    image = warped[..., :3].astype(np.float32) / 255
    if rng.random() < 0.5:
        image = _add_lesions(image, points, distance, rng)
    background = np.pad(~fov_mask, INPUT_SIZE, constant_values=1).view(np.uint8)
    distance_map = cv2.distanceTransform(background, cv2.DIST_L2, cv2.DIST_MASK_3)
    columns, rows = (points + INPUT_SIZE).round().clip(0, 3 * INPUT_SIZE - 1).astype(int).T
    distances_outside = distance_map[rows, columns] / (DISC_RADIUS * distance)
    return _distort_photometry(image, rng), fov_mask, points, distances_outside


def _draw_smooth_noise(rng, grid_size):
    coarse = rng.standard_normal((grid_size, grid_size), np.float32)
    return cv2.resize(coarse, _OUTPUT_SIZE, interpolation=cv2.INTER_CUBIC)


def _compute_distance_map(point):
    """Compute each pixel's distance from `point`, in pixels."""
    x, y = _normalise_coordinates(point).tolist()
    return np.hypot(_X - x, _Y - y) * (INPUT_SIZE / 2)


def _add_lesions(image, points, disc_fovea_distance, rng):
    """Add lesions, so that the fovea need not be dark, nor the disc the brightest region."""
    fovea, disc = points
    median_colour = np.median(image[64:192:8, 64:192:8], axis=(0, 1))
    for index in range(rng.integers(1, 5)):
        centre = fovea + rng.normal(0, (0.35 if index else 0.1) * disc_fovea_distance, 2)
        radius = disc_fovea_distance * rng.uniform(0.1, 0.5)
        kind = rng.integers(_ATROPHY)
        if rng.random() < 0.15:  # Peripapillary atrophy.
            centre = disc + rng.normal(0, 0.08 * disc_fovea_distance, 2)
            radius = 0.3 * disc_fovea_distance
            kind = _ATROPHY
        distances = _compute_distance_map(centre) / float(radius)
        distances += 0.2 * _draw_smooth_noise(rng, 16)
        opacity = np.clip((1 - distances) * rng.uniform(1.5, 8), 0, 1) * rng.uniform(0.5, 1)
        if kind == _DEPOSITS:
            opacity *= np.clip(2 * _draw_smooth_noise(rng, rng.integers(40, 110)), 0, 1)
        if kind == _ATROPHY:
            opacity *= 0.6 * (_compute_distance_map(disc) > DISC_RADIUS * disc_fovea_distance)
        bright_gain = 1 + rng.uniform(0.2, 1) * np.array([0.6, 1.2, rng.uniform(0.3, 2)])
        gains = {
            _SHADING: rng.uniform(0.9, 1.15),
            _HAEMORRHAGE: rng.uniform(0.5, 0.9) ** np.array([1, 2, 1]),
        }
        colour = (median_colour * gains.get(kind, bright_gain)).astype(np.float32)
        image += opacity[..., None] * (colour - image)
    return image


def _distort_photometry(image, rng):
    """Apply random vignetting, glare, colour mixing, blur and gamma; return uint8."""
    shading = 0.15 * _draw_smooth_noise(rng, 3)
    vignetting = rng.uniform(-0.2, 0.9) * _RADIUS ** rng.uniform(2, 5)
    image = image * np.exp(shading - vignetting)[..., None]
    if rng.random() < 0.25:  # Glare from the pupil's edge.
        glare = np.clip(np.hypot(_X - rng.normal(0, 0.15), _Y - rng.normal(0, 0.1)) - 0.8, 0, 1)
        image += glare[..., None] * rng.uniform(0.5, 2.5, 3).astype(np.float32)
    gains = np.exp(rng.normal((0.1, 0, 0), (0.25, 0.2, 0.4)))
    mixing = np.diag(gains) + rng.normal(0, 0.06, (3, 3))
    image = cv2.transform(image, np.c_[mixing, rng.uniform(0, 0.15, 3)])
    if rng.random() < 0.4:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.8))
    gamma_table = 255 * np.linspace(0, 1, 256) ** np.exp(rng.normal(0, 0.25))
    return cv2.LUT((255 * image).clip(0, 255).astype(np.uint8), gamma_table.astype(np.uint8))
