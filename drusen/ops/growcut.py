"""GrowCut (Vezhnevets and Konouchine 2005), a cellular automaton for seeded segmentation."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad


def run_growcut(image: Tensor, labels: Tensor, strength: Tensor, span: float, steps: int) -> Tensor:
    """Propagate the seeds' labels over the 8-connected grid, and return the final labels.

    Args:
        image: `(C, H, W)`.
        labels: `(H, W)`, of any values.
        strength: `(H, W)`: 1 at seeds, 0 elsewhere.
        span: The colour distance at which a neighbour's attack strength falls to 0.
        steps: The number of iterations: the maximum growth of a seed, in pixels.
    """
    height, width = labels.shape
    shifts = [
        (..., slice(y, y + height), slice(x, x + width))
        for y, x in itertools.product(range(3), repeat=2)
        if (y, x) != (1, 1)
    ]
    padded = pad(image, (1, 1, 1, 1))
    similarities = [
        (1 - (padded[s] - image).square().sum(0).sqrt() / span).clamp(min=0) for s in shifts
    ]
    for _ in range(steps):
        old_labels, old_strength = pad(labels, (1, 1, 1, 1)), pad(strength, (1, 1, 1, 1))
        for shift, similarity in zip(shifts, similarities, strict=True):
            attack = similarity * old_strength[shift]
            labels = torch.where(attack > strength, old_labels[shift], labels)
            strength = torch.maximum(attack, strength)
    return labels
