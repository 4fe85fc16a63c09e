"""Weighted samples of labelled pixels, for the models that are fitted without gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drusen.errors import require
from drusen.models.base import Example
from drusen.ops.filters import compute_local_contrast

_MIN_CLASS_PIXELS = 50


class PixelSamples(NamedTuple):
    """One row per sampled pixel. Its `weight` is the inverse of its sampling probability."""

    features: Tensor
    label: Tensor
    weight: Tensor

    @classmethod
    def concatenate(cls, parts: Sequence[PixelSamples]) -> PixelSamples:
        """Join the samples of several images."""
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def select(self, indices: Tensor) -> PixelSamples:
        """Select rows by indices or by a boolean mask."""
        return PixelSamples(*(column[indices] for column in self))

    def shuffle(self, rng: np.random.Generator) -> PixelSamples:
        """Return the rows in random order, so that any prefix is an unbiased sample."""
        return self.select(torch.from_numpy(rng.permutation(len(self.label))).to(self.label.device))

    def get_first_indices(self, positive_count: int, negative_count: int) -> Tensor:
        """Return the indices of the first rows of each class."""
        positives = self.label.nonzero()[:positive_count, 0]
        negatives = (~self.label).nonzero()[:negative_count, 0]
        return torch.cat([positives, negatives])

    def swap_in_hard_negatives(self, indices: Tensor, scores: Tensor) -> Tensor:
        """Replace half of the negatives in `indices` by negatives with high `scores`.

        They are drawn from three times as many candidates, because the very highest scores are
        mostly unannotated lesions.
        """
        positives = indices[self.label[indices]]
        negatives = indices[~self.label[indices]]
        kept = negatives[: len(negatives) // 2]
        hard_count = len(negatives) - len(kept)
        is_eligible = torch.ones_like(self.label).index_fill_(0, kept, False) & ~self.label
        candidate_count = min(3 * hard_count, int(is_eligible.sum()))
        candidates = scores.masked_fill(~is_eligible, -torch.inf).topk(candidate_count).indices
        return torch.cat([positives, kept, candidates.sort().values[:hard_count]])


def sample_pixels(
    examples: Sequence[Example],
    extract_features: Callable[[Example, Tensor, Tensor], Tensor],
    positive_count: int,
    negative_count: int,
    rng: np.random.Generator,
    bright_fraction: float = 0.0,
) -> PixelSamples:
    """Sample pixels of both classes within the fields of view, in random order.

    Args:
        examples: The images.
        extract_features: Maps `(example, y, x)` to one row per pixel.
        positive_count: The expected number of lesion pixels, at most. An image's quota is
            proportional to the square root of its lesion area, so that no image dominates.
        negative_count: The expected number of background pixels, at most.
        rng: The source of randomness.
        bright_fraction: The fraction of the background that is sampled by its squared contrast,
            which is where false positives occur.
    """
    areas = np.array([int((example.target & example.fov_mask).sum()) for example in examples])
    require(
        areas.sum() >= _MIN_CLASS_PIXELS,
        f"the masks hold {areas.sum()} lesion pixels at the working scale, and this model needs "
        f"{_MIN_CLASS_PIXELS}: add images, or raise model.preprocessing.field_px",
    )
    quotas = np.ceil(positive_count * np.sqrt(areas) / np.sqrt(areas).sum())
    parts = []
    for example, quota in zip(examples, quotas, strict=True):
        image, fov_mask, target = example
        negative_density = (fov_mask & ~target).float()
        negative_density /= negative_density.sum().clamp(min=1)
        if bright_fraction:
            contrast = compute_local_contrast(image, 8)[0, 1].clamp(0, 0.2)
            saliency = contrast.square() * negative_density
            saliency = saliency / saliency.sum().clamp(min=1e-20)
            negative_density = negative_density.lerp(saliency, bright_fraction)
        positives = fov_mask & target
        probability = negative_density * negative_count / len(areas)
        probability = (probability + positives * quota / positives.sum().clamp(min=1)).clamp(max=1)
        uniform = torch.from_numpy(rng.random(target.shape, np.float32)).to(target.device)
        y, x = (uniform < probability).nonzero(as_tuple=True)
        features = extract_features(example, y, x)
        parts.append(PixelSamples(features, target[y, x], 1 / probability[y, x]))
    samples = PixelSamples.concatenate(parts)
    del parts  # Shuffling makes another copy.
    require(
        int((~samples.label).sum()) >= _MIN_CLASS_PIXELS,
        "the masks hold one class only: check dataset.invert_masks and dataset.mask_value",
    )
    return samples.shuffle(rng)
