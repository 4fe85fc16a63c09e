"""Rendering simulated drusen into a fundus image. Sizes are in micrometres."""

import math

import cv2
import numpy as np

from drusen.data.simulation.lesions import DrusenGroup
from drusen.preprocessing.illumination import BRIGHTNESS
from drusen.preprocessing.resample import resize, scale_shape

# Pixels whose contrast is below this after blurring are invisible, and are not in the mask.
_MIN_VISIBLE_CONTRAST = 0.045


def render_drusen(
    rgb: np.ndarray,
    fov_mask: np.ndarray,
    groups: list[DrusenGroup],
    um_per_px: float,
    rng: np.random.Generator,
    median_brightness: float | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The image with `groups` drawn around its centre, and their soft mask, from 0 to 255."""
    pixels = rgb.astype(np.float32)
    brightness = pixels @ np.array(BRIGHTNESS, np.float32)
    green = _blur(pixels[..., 1], 15 / um_per_px)
    median_brightness = median_brightness or float(np.median(brightness[fov_mask]))
    visible = _compute_visibility(brightness, median_brightness, um_per_px) * fov_mask
    visible *= 1 - _compute_vessel_opacity(green, um_per_px)
    # Nobody could segment drusen that are fainter than the fundus's own texture.
    texture_contrast = np.abs(green - _blur(green, 110 / um_per_px)) / (brightness + 1)
    median_texture = float(np.median(texture_contrast[fov_mask])) if fov_mask.any() else 0
    min_contrast = min(7 * median_texture, 0.3)
    blur_sigma = _estimate_blur_sigma(green, fov_mask, um_per_px)

    soft_mask, thickness, whiteness = _render_groups(
        groups, brightness.shape, um_per_px, min_contrast, blur_sigma, rng
    )
    soft_mask *= thickness > _MIN_VISIBLE_CONTRAST
    thickness = _add_texture(thickness, um_per_px, rng)
    # Film and many sensors saturate in red, where drusen then add nothing.
    red = rng.uniform(0.5, 1.6) if rng.random() < 0.75 else rng.uniform(-0.1, 0.5)
    yellow = np.array([red, 1, rng.triangular(-0.25, 0.2, 0.9)], np.float32)
    # Scaling by the pixel's own brightness keeps the image's shading, fine vessels and noise.
    gain = brightness * visible
    pixels += (thickness * gain)[..., None] * yellow
    pixels[..., 2] += whiteness * gain
    soft_mask *= visible > 0.55
    return pixels.round().clip(0, 255).astype(np.uint8), soft_mask.astype(np.uint8)


def _render_groups(
    groups: list[DrusenGroup],
    shape: tuple[int, ...],
    um_per_px: float,
    min_contrast: float,
    blur_sigma: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The soft mask (0 to 255), and each pixel's yellow and white contrast."""
    # Supersampled, and warped by smooth noise that makes every contour irregular.
    supersampling = 2 if um_per_px > 10 else 1
    canvas_shape = scale_shape(shape, supersampling)
    canvas_um_per_px = um_per_px / supersampling
    warp_amplitude = rng.uniform(4, 24) / canvas_um_per_px
    map_x, map_y = [
        axis + warp_amplitude * _sample_smooth_noise(rng, canvas_shape, 110 / canvas_um_per_px)
        for axis in np.indices(canvas_shape, np.float32)[::-1]
    ]
    soft_mask, thickness, whiteness = np.zeros((3, *shape), np.float32)
    for group in groups:
        ellipses = _draw_ellipses(group, canvas_shape, canvas_um_per_px, rng)
        drawn = cv2.remap(ellipses, map_x, map_y, cv2.INTER_NEAREST)
        group_mask = resize((drawn > 0).view(np.uint8) * np.uint8(255), shape).astype(np.float32)
        soft_mask = np.maximum(soft_mask, group_mask)
        level = resize(drawn, shape).astype(np.float32) * (max(group.contrast, min_contrast) / 170)
        if not group.is_confluent:  # Thicker at the centre than at the rim.
            profile_sigma = 0.25 * float(np.median(group.widths)) / um_per_px
            level *= 0.6 + 0.5 * _blur(group_mask / 255, profile_sigma)
        level = _blur(level, math.hypot(group.edge_sigma / um_per_px, blur_sigma))
        thickness = np.maximum(thickness, level)
        whiteness = whiteness + group.whiteness * level
    return soft_mask, thickness, whiteness


def _add_texture(thickness: np.ndarray, um_per_px: float, rng: np.random.Generator) -> np.ndarray:
    shape = thickness.shape
    thickness *= 1 + rng.uniform(0.03, 0.25) * _sample_smooth_noise(
        rng, shape, rng.uniform(50, 200) / um_per_px
    )
    # The pigment layer is often darker between drusen, and clumps on top of them.
    local_mean = resize(_blur(resize(thickness, _get_coarse_shape(shape, um_per_px)), 1.5), shape)
    thickness -= rng.uniform(0, 0.45) * np.maximum(local_mean - thickness, 0)
    if rng.random() < 0.15:
        thickness -= (
            3
            * local_mean
            * np.clip(_sample_smooth_noise(rng, shape, 130 / um_per_px) - 1.3, 0, 0.7)
        )
    return thickness


def _draw_ellipses(
    group: DrusenGroup, shape: tuple[int, ...], canvas_um_per_px: float, rng: np.random.Generator
) -> np.ndarray:
    """Each druse as an ellipse whose level, about 170, encodes its relative thickness."""
    canvas = np.zeros(shape, np.uint8)
    count = len(group.widths)
    centers = 16 * (group.centers / canvas_um_per_px + np.array(shape[::-1]) / 2)
    elongation = rng.uniform(1, 1.22, count)
    axes = 8 * np.maximum(
        np.c_[group.widths * elongation, group.widths / elongation] / canvas_um_per_px - 1, 0.5
    )
    levels = np.sort(170 * rng.lognormal(0, 0.1 if group.is_confluent else 0.3, count)).clip(
        105, 255
    )
    table = np.column_stack([centers, axes, rng.uniform(0, 180, count), levels]).astype(int)
    for x, y, a, b, angle, level in table.tolist():
        cv2.ellipse(canvas, (x, y), (a, b), angle, 0, 360, (level,), -1, cv2.LINE_8, 4)
        if group.seam_depth:
            rim = (level * (1 - group.seam_depth),), max(round(40 / canvas_um_per_px), 1)
            cv2.ellipse(canvas, (x, y), (a, b), angle, 0, 360, *rim, cv2.LINE_8, 4)
    return canvas


def _compute_visibility(
    brightness: np.ndarray, median_brightness: float, um_per_px: float
) -> np.ndarray:
    """1 where a druse would be visible; 0 on the optic disc, in glare and in deep shadow."""
    coarse_brightness = _blur(resize(brightness, _get_coarse_shape(brightness.shape, um_per_px)), 1)
    margin = np.minimum(
        min(1.75 * median_brightness, 235) - coarse_brightness,
        coarse_brightness - 0.35 * median_brightness,
    )
    return resize(np.clip(margin / (0.12 * median_brightness + 1), 0, 1), brightness.shape)


def _compute_vessel_opacity(green: np.ndarray, um_per_px: float) -> np.ndarray:
    """The opacity of the vessel at each pixel, from 0 to 1."""
    background = cv2.morphologyEx(
        green, cv2.MORPH_CLOSE, np.ones((int(90 / um_per_px) * 2 + 3,) * 2)
    )
    return np.asarray(np.clip((1 - green / (background + 1) - 0.1) / 0.14, 0, 1))


def _estimate_blur_sigma(green: np.ndarray, fov_mask: np.ndarray, um_per_px: float) -> float:
    """The image's blur sigma in pixels, from how much a known blur reduces its gradients."""
    probe_sigma = 35 / um_per_px
    eroded_fov_mask = (
        cv2.erode(fov_mask.view(np.uint8), np.ones((int(4 * probe_sigma) + 3,) * 2))[::2, ::2] > 0
    )
    gradients = [
        cv2.magnitude(cv2.Sobel(p, -1, 1, 0), cv2.Sobel(p, -1, 0, 1))[::2, ::2][eroded_fov_mask]
        for p in (green, _blur(green, probe_sigma))
    ]
    sharp, blurred = (
        float(np.mean(gradient**4)) + 1e-9 if eroded_fov_mask.any() else 1 for gradient in gradients
    )
    # Halved, because a vessel's round profile accounts for the rest.
    blur = 0.5 * probe_sigma / math.sqrt(max(math.sqrt(sharp / blurred) - 1, 0.1))
    return max(blur, 0.55)


def _sample_smooth_noise(
    rng: np.random.Generator, shape: tuple[int, ...], feature_size: float
) -> np.ndarray:
    """Smooth noise of about unit variance, with features `feature_size` pixels wide."""
    cells = rng.standard_normal([int(n / max(feature_size, 1)) + 2 for n in shape], np.float32)
    return cv2.resize(cells, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def _get_coarse_shape(shape: tuple[int, ...], um_per_px: float) -> tuple[int, ...]:
    return scale_shape(shape, um_per_px / 100)


def _blur(channel: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(channel, (0, 0), sigma)
