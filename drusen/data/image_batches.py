"""Training batches of whole images, with whatever masks and image labels they have."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from drusen.data.simulation import paint_dust, paint_patch
from drusen.grading.scale import UM_PER_DEGREE
from drusen.preprocessing.illumination import BRIGHTNESS, FUNDUS_COLOUR

# The fractions of a batch by drusen label; None is an image without one.
_LABEL_FRACTIONS = {True: 0.27, False: 0.58, None: 0.15}
# Fractions of the drusen-free images.
_SIMULATED_FRACTION = 0.17
_TRANSPLANT_FRACTION = 0.22
_ONLY_SIMULATED_FRACTION = 0.55
_DUST_FRACTION = 0.2
_FIELD_DEGREES = 35, 60


class LabelledImage(NamedTuple):
    """A training image.

    Attributes:
        load_pixels: Returns its RGB image, soft mask (0 to 255) and field of view.
        labels: One for each of `IMAGE_LABELS`; None is unknown.
        has_mask: Whether the soft mask is known. That of a drusen-free image is: it is empty.
        camera: Equal for images of one camera.
    """

    load_pixels: Callable[[], tuple[np.ndarray, np.ndarray, np.ndarray]]
    labels: tuple[bool | None, ...]
    has_mask: bool
    camera: Hashable


class ImageBatchDataset(Dataset[dict[str, Tensor]]):
    """Item n is batch n, which depends on `seed` and n alone.

    A batch has `image` (uint8, `(B, size, size, 3)`), `mask` (uint8), `fov_mask`, `labels`
    (`(B, 3)`, NaN where unknown), `has_mask`, `is_simulated` (drusen were painted on it) and
    `is_host` (drusen-free, and chosen to receive another image's drusen).
    """

    def __init__(
        self, images: Sequence[LabelledImage], size: int, batch_size: int, seed: Sequence[int]
    ) -> None:
        self.images = images
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        # Without real masks there is nothing to transplant, and only simulation teaches outlines.
        has_donors = any(image.has_mask and image.labels[0] for image in images)
        self.simulated_fraction = _SIMULATED_FRACTION if has_donors else _ONLY_SIMULATED_FRACTION
        self.order = np.argsort([str(image.labels[0]) for image in images], kind="stable")
        self.cumulative_weights = compute_sampling_weights(images)[self.order].cumsum()

    def __getitem__(self, batch_index: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([*self.seed, batch_index])
        # Stratified, so that each batch has about the stated fraction of each label.
        quantiles = (np.arange(self.batch_size) + rng.random(self.batch_size)) / self.batch_size
        indices = self.order[np.searchsorted(self.cumulative_weights[:-1], quantiles)]
        batch: dict[str, Tensor] = default_collate(
            [self._load_example(self.images[index], rng) for index in indices]
        )
        return batch

    def _load_example(self, source: LabelledImage, rng: np.random.Generator) -> dict[str, object]:
        image, mask, fov_mask = source.load_pixels()
        image = fit_to_square(image, self.size, FUNDUS_COLOUR)
        mask = fit_to_square(mask, self.size, 0)
        fov_mask = fit_to_square(fov_mask, self.size, False)
        draw = rng.random() if source.labels[0] is False else math.inf
        is_simulated = draw < self.simulated_fraction
        um_per_px = UM_PER_DEGREE * rng.uniform(*_FIELD_DEGREES) / self.size
        if is_simulated:
            window = _draw_window(self.size, self.size * 2 // 5, rng)
            brightness = float(np.dot(FUNDUS_COLOUR, BRIGHTNESS))
            image[window], mask[window] = paint_patch(
                image[window], fov_mask[window], um_per_px, brightness, rng
            )
        if rng.random() < _DUST_FRACTION:
            window = _draw_window(self.size, self.size // 4, rng)
            image[window] = paint_dust(image[window], um_per_px, rng)
        return {
            "image": image,
            "mask": mask,
            "fov_mask": fov_mask,
            "labels": torch.tensor([math.nan if x is None else float(x) for x in source.labels]),
            "has_mask": source.has_mask,
            "is_simulated": is_simulated,
            "is_host": not is_simulated and draw < _SIMULATED_FRACTION + _TRANSPLANT_FRACTION,
        }


def compute_sampling_weights(images: Sequence[LabelledImage]) -> np.ndarray:
    """Each image's probability. Within a label, a camera's weight is the root of its count."""
    counts = Counter((image.labels[0], image.camera) for image in images)
    weights = np.array([counts[image.labels[0], image.camera] ** -0.5 for image in images])
    for label, fraction in _LABEL_FRACTIONS.items():
        has_label = np.array([image.labels[0] is label for image in images])
        weights[has_label] *= fraction / max(weights[has_label].sum(), 1e-9)
    return np.asarray(weights / weights.sum())


def fit_to_square(pixels: np.ndarray, size: int, fill: object) -> np.ndarray:
    """Centre `pixels` on a square of `size`, padding or cropping each axis."""
    square = np.full((size, size, *pixels.shape[2:]), fill, pixels.dtype)
    height, width = (min(length, size) for length in pixels.shape[:2])

    def get_centre(array: np.ndarray) -> np.ndarray:
        top = (array.shape[0] - height) // 2
        left = (array.shape[1] - width) // 2
        return array[top : top + height, left : left + width]

    get_centre(square)[:] = get_centre(pixels)
    return square


def _draw_window(size: int, window_size: int, rng: np.random.Generator) -> tuple[slice, ...]:
    """A square window near the centre of an image."""
    margin = size - window_size
    starts = (margin * rng.beta(4, 4, 2)).astype(int).tolist()
    return tuple(slice(start, start + window_size) for start in starts)
