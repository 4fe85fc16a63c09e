"""Random drusen: their kinds, positions, widths and contrast. Sizes are in micrometres."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MAX_PLAQUE_WIDTH = 3400
_PACKED_PROBABILITY = 0.14


class DrusenGroup(NamedTuple):
    """Drusen that share an appearance.

    Attributes:
        centers: (N, 2), relative to the image's centre.
        widths: (N,).
        edge_sigma: The Gaussian blur of their edges.
        contrast: The brightness that they add, as a fraction of the fundus's own.
        whiteness: From 0 for yellow, towards 1 for calcified white.
        is_confluent: They have merged into one flat level.
        seam_depth: The fraction of that level that is lost where two of them meet.
    """

    centers: np.ndarray
    widths: np.ndarray
    edge_sigma: float
    contrast: float
    whiteness: float = 0.0
    is_confluent: bool = False
    seam_depth: float = 0.0


def sample_contrast(rng: np.random.Generator) -> float:
    """A `DrusenGroup.contrast`, log-normal around 0.21."""
    return float(np.clip(rng.lognormal(math.log(0.21), 0.5), 0.085, 0.7))


def sample_drusen(
    rng: np.random.Generator,
    cluster_spread: float,
    max_plaque_width: float = MAX_PLAQUE_WIDTH,
    allow_packed: bool = True,
) -> Iterator[DrusenGroup]:
    """One to three kinds of drusen, in clusters whose centres have s.d. `cluster_spread`."""
    contrast = sample_contrast(rng)
    softness = rng.uniform(0.05, 0.25)
    clusters = rng.normal(0, cluster_spread, (rng.integers(1, 5), 2))
    spread = rng.uniform(250, 1300)
    is_sparse = rng.random() < 0.35
    if is_sparse:  # Graders report isolated drusen only if they have high contrast.
        contrast = min(1.35 * contrast, 0.7)
        spread = min(spread, cluster_spread / 2)

    def scatter(
        median_width: float, log_sigma: float, max_coverage: float
    ) -> tuple[np.ndarray, np.ndarray]:
        coverage = max_coverage * math.exp(-rng.uniform(0, 3.5))
        count = min(math.ceil(coverage * len(clusters) * 8 * (spread / median_width) ** 2), 500)
        count = min(count, int(rng.integers(1, 6))) if is_sparse else count
        centers = rng.choice(clusters, count) + rng.normal(0, spread, (count, 2))
        return centers, np.clip(rng.lognormal(math.log(median_width), log_sigma, count), 35, 650)

    probabilities = 0.5, 0.65, 0.3 * (max_plaque_width / MAX_PLAQUE_WIDTH)
    has_hard, has_soft, has_plaque = rng.random(3) < probabilities
    if allow_packed and not is_sparse and rng.random() < _PACKED_PROBABILITY:
        yield _sample_packed_field(rng, clusters[0], contrast)
        has_plaque = has_soft = False
    if has_hard or not (has_soft or has_plaque):
        yield DrusenGroup(*scatter(rng.uniform(50, 85), 0.22, 0.2), 8, min(1.25 * contrast, 0.55))
    if has_soft:
        median_width = math.exp(rng.uniform(math.log(90), math.log(320)))
        centers, widths = scatter(median_width, rng.uniform(0.2, 0.4), 0.9)
        for subset in widths < median_width, widths >= median_width:
            if subset.any():
                edge_sigma = softness * float(np.median(widths[subset]))
                subset_contrast = contrast * rng.uniform(0.9, 1.4)
                yield DrusenGroup(centers[subset], widths[subset], edge_sigma, subset_contrast)
        yield from _sample_substructure(rng, centers, widths, contrast)
    if has_plaque:
        yield sample_plaque(rng, clusters[0] / 2, max_plaque_width * rng.uniform(0.2, 1), contrast)


def sample_plaque(
    rng: np.random.Generator, center: np.ndarray, width: float, contrast: float
) -> DrusenGroup:
    """Confluent soft drusen: from a cluster of lobes to one smooth mound."""
    lobe_width = min(rng.uniform(250, 600), 0.6 * width) if rng.random() < 0.7 else 0.85 * width
    count = math.ceil(rng.uniform(1.5, 4) * (width / lobe_width) ** 2)
    offsets = np.sqrt(rng.random(count)) * np.exp(2j * np.pi * rng.random(count))
    centers = center + np.c_[offsets.real, offsets.imag] * (width - lobe_width) / 2
    widths = lobe_width * rng.uniform(0.75, 1.15, count)
    return DrusenGroup(centers, widths, rng.uniform(15, 70), max(contrast, 0.17), is_confluent=True)


def _sample_substructure(
    rng: np.random.Generator, centers: np.ndarray, widths: np.ndarray, contrast: float
) -> Iterator[DrusenGroup]:
    """Granules and calcified specks inside soft drusen."""
    if rng.random() < 0.3:
        parents = rng.integers(len(widths), size=min(4 * len(widths), 400))
        granules = centers[parents] + rng.normal(0, 0.3, (len(parents), 2)) * widths[parents, None]
        yield DrusenGroup(granules, (0.45 * widths[parents]).clip(45), 12, 1.15 * contrast)
    if rng.random() < 0.15:
        parents = rng.integers(len(widths), size=min(len(widths), 12))
        specks = centers[parents] + rng.normal(0, 0.12, (len(parents), 2)) * widths[parents, None]
        yield DrusenGroup(specks, widths[parents] * 0.45, 0, 1.8 * contrast, rng.uniform(0.1, 0.5))


def _sample_packed_field(
    rng: np.random.Generator, center: np.ndarray, contrast: float
) -> DrusenGroup:
    """Large soft drusen on a jittered lattice, touching, with darker seams between them."""
    lobe_width = rng.uniform(220, 520)
    radius = rng.uniform(700, 2600)
    steps = np.arange(-radius, radius, lobe_width * rng.uniform(0.75, 1))
    offsets = (steps[:, None] + 1j * steps).ravel()
    jitter = rng.normal(size=len(offsets)) + 1j * rng.normal(size=len(offsets))
    offsets += 0.22 * lobe_width * jitter
    offsets = offsets[abs(offsets) < radius * rng.uniform(0.65, 1.05, len(offsets))]
    offsets = rng.permutation(np.append(offsets, 0)) * np.exp(2j * np.pi * rng.random())
    return DrusenGroup(
        centers=center + np.c_[offsets.real, offsets.imag],
        widths=lobe_width * rng.lognormal(0.05, 0.2, len(offsets)),
        edge_sigma=rng.uniform(15, 45),
        contrast=max(contrast, 0.2),
        is_confluent=True,
        seam_depth=rng.uniform(0.4, 0.9),
    )
