"""Resampling and reduction of images."""

import cv2
import numpy as np


def scale_shape(shape: tuple[int, ...], factor: float | np.ndarray) -> tuple[int, ...]:
    """Return a height and width times `factor` (one number, or one for x and y), at least 1."""
    factor_x, factor_y = np.broadcast_to(factor, 2).tolist()
    return max(round(shape[0] * factor_y), 1), max(round(shape[1] * factor_x), 1)


def resize(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample to `shape` (height, width), without aliasing."""
    height, width = pixels.shape[:2]
    if (shape[0] - height) * (shape[1] - width) < 0:
        # OpenCV averages by area only when neither axis grows, so shrink the other axis first.
        reduced_size = min(shape[1], width), min(shape[0], height)
        pixels = cv2.resize(pixels, reduced_size, interpolation=cv2.INTER_AREA)
    interpolation = cv2.INTER_AREA if shape[0] < len(pixels) else cv2.INTER_LINEAR
    return cv2.resize(pixels, (shape[1], shape[0]), interpolation=interpolation)


def get_channel_max(image: np.ndarray) -> np.ndarray:
    """Return `image.max(axis=2)` for three channels, which NumPy's reduction computes slowly."""
    red, green, blue = image[..., 0], image[..., 1], image[..., 2]
    red_green_max = np.maximum(red, green)
    channel_max = np.maximum(red_green_max, blue)
    return np.asarray(channel_max)
