"""Crops and augments training patches. This is the only module that imports albumentations.

Its stock transforms each take a pass over the patch, and warp the whole image before cropping.
These fuse the geometry into one warp that reads only the patch, and the colour into one matrix.
"""

import math
import os
import random
from dataclasses import dataclass
from typing import Any
from unittest import mock

import cv2
import numpy as np

from drusen.errors import require
from drusen.preprocessing.illumination import FUNDUS_COLOUR

# On import, albumentations asks a server for its latest version.
with mock.patch.dict(os.environ, NO_ALBUMENTATIONS_UPDATE="1"):
    import albumentations as A

# The weights of `colour` and `contrast` in the deviations of contrast, brightness and gamma.
_COLOUR_WEIGHTS = np.array([1.5, 0.7, 1])
_CONTRAST_WEIGHTS = np.array([1, 0, 1])


@dataclass(frozen=True)
class AugmentationConfig:
    """The strength of each augmentation; 0 turns it off.

    Attributes:
        rotation: The largest rotation in degrees. Any value over 0 also enables mirroring.
        scale: Patches are scaled by a factor between 1 / (1 + scale) and 1 + scale.
        stretch: The same for the aspect ratio.
        bias_field: The log standard deviation of a smooth multiplicative illumination field.
        colour: The log standard deviation of brightness, contrast, colour balance and gamma.
        contrast: An additional log standard deviation of contrast and gamma.
        sharpness: The probability of blurring or sharpening.
        noise: The probability of adding sensor noise.
    """

    rotation: float = 0.0
    scale: float = 0.0
    stretch: float = 0.0
    bias_field: float = 0.0
    colour: float = 0.0
    contrast: float = 0.0
    sharpness: float = 0.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(value >= 0, f"model.augmentation.{name} must be at least 0, got {value}")
        for name in "sharpness", "noise":
            value = getattr(self, name)
            require(value <= 1, f"model.augmentation.{name} must be in [0, 1], got {value}")


def build_patch_transform(patch_size: int, config: AugmentationConfig) -> A.Compose:
    """Return a transform that crops one patch from `image` and `mask`, at `centre` and `zoom`."""
    transforms = [
        _AffineCrop(patch_size, config),
        _PhotometricJitter(config),
        _BlurOrSharpen(p=config.sharpness),
        _SensorNoise(patch_size, p=config.noise),
    ]
    return A.Compose(transforms, is_check_shapes=False)


def seed_transform(transform: A.Compose, rng: np.random.Generator) -> None:
    """Set the random state directly: albumentations would derive it from the worker's seed."""
    transform.set_random_state(rng, random.Random(int(rng.integers(2**63))))


class _AffineCrop(A.DualTransform):
    def __init__(self, size: int, config: AugmentationConfig) -> None:
        super().__init__(p=1)
        self.size = size
        self.config = config

    @property
    def targets_as_params(self) -> list[str]:
        return ["centre", "zoom"]

    def get_params_dependent_on_data(
        self, params: dict[str, Any], data: dict[str, Any]
    ) -> dict[str, Any]:
        config = self.config
        draw = self.py_random.uniform
        angle = math.radians(config.rotation) * draw(-1, 1)
        scale = (1 + config.scale) ** draw(-1, 1) / data["zoom"]
        stretch = (1 + config.stretch) ** draw(-0.5, 0.5)
        mirror = -1 if config.rotation and draw(0, 1) < 0.5 else 1
        scale_x, scale_y = scale * stretch * mirror, scale / stretch
        cos, sin = math.cos(angle), math.sin(angle)
        half = (self.size - 1) / 2
        rows = (scale_x * cos, -scale_y * sin), (scale_x * sin, scale_y * cos)
        matrix = [
            (a, b, c - (a + b) * half) for (a, b), c in zip(rows, data["centre"], strict=True)
        ]
        return {"matrix": np.array(matrix)}

    def apply(self, img: np.ndarray, matrix: np.ndarray, **params: Any) -> np.ndarray:
        return self._warp_pixels(img, matrix, FUNDUS_COLOUR)

    def apply_to_mask(self, mask: np.ndarray, matrix: np.ndarray, **params: Any) -> np.ndarray:
        return self._warp_pixels(mask, matrix, (0,))

    def _warp_pixels(
        self, pixels: np.ndarray, matrix: np.ndarray, fill: tuple[int, ...]
    ) -> np.ndarray:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(pixels, matrix, (self.size, self.size), flags=flags, borderValue=fill)


class _PhotometricJitter(A.ImageOnlyTransform):
    """Applies a bias field, a colour matrix and a gamma curve."""

    _MEDIAN = np.array(FUNDUS_COLOUR, float)
    _LEVELS = np.linspace(0, 1, 256, dtype=np.float32)

    def __init__(self, config: AugmentationConfig) -> None:
        super().__init__(p=float(bool(config.bias_field or config.colour or config.contrast)))
        self.config = config

    def apply(self, img: np.ndarray, **params: Any) -> np.ndarray:
        sigma = self.config.colour
        draw = self.random_generator.standard_normal
        if self.config.bias_field:
            corners = np.clip(128 * np.exp(self.config.bias_field * draw((2, 2, 1))), 0, 255)
            bias = cv2.resize(corners.astype(np.uint8).repeat(3, axis=2), img.shape[:2])
            img = cv2.multiply(img, bias, scale=1 / 128)
        if sigma or self.config.contrast:
            sigmas = np.hypot(sigma * _COLOUR_WEIGHTS, self.config.contrast * _CONTRAST_WEIGHTS)
            contrast, brightness, gamma = np.exp(draw(3) * sigmas)
            mixing = contrast * (np.diag(np.exp(sigma * draw(3))) + sigma / 2 * draw((3, 3)))
            median = self._MEDIAN * brightness + 40 * sigma * draw(3)
            img = cv2.transform(img, np.column_stack([mixing, median - mixing @ self._MEDIAN]))
            fixed_point = FUNDUS_COLOUR[1] / 255  # Gamma changes the contrast, not the exposure.
            curve = 255 * fixed_point ** (1 - gamma) * self._LEVELS ** np.float32(gamma)
            img = cv2.LUT(img, np.minimum(curve + 0.5, 255).astype(np.uint8))
        return img


class _BlurOrSharpen(A.ImageOnlyTransform):
    def apply(self, img: np.ndarray, **params: Any) -> np.ndarray:
        blurred = cv2.GaussianBlur(img, (7, 7), self.py_random.uniform(0.5, 1.6))
        if self.py_random.random() < 0.6:
            return blurred
        amount = self.py_random.uniform(0.3, 1.5)
        return cv2.addWeighted(img, 1 + amount, blurred, -amount, 0)


class _SensorNoise(A.ImageOnlyTransform):
    def __init__(self, size: int, p: float) -> None:
        super().__init__(p=p)
        # Sampling noise for each patch would cost more than all the other transforms together.
        noise = np.random.default_rng(0).standard_normal((2 * size, 2 * size, 4))
        self.noise_texture = (
            (128 + 20 * (noise[..., :3] + noise[..., 3:])).clip(0, 255).astype(np.uint8)
        )

    def apply(self, img: np.ndarray, **params: Any) -> np.ndarray:
        size = len(img)
        y, x = self.py_random.randrange(size), self.py_random.randrange(size)
        amount = self.py_random.uniform(0.02, 0.16)
        return cv2.addWeighted(
            img, 1, self.noise_texture[y : y + size, x : x + size], amount, -128 * amount
        )
