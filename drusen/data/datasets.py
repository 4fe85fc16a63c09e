"""Torch datasets: batches of training patches, and whole images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from drusen.data.cache import CacheEntry
from drusen.data.index import CachedSample
from drusen.data.tiling import TilingConfig
from drusen.data.transforms import AugmentationConfig, build_patch_transform, seed_transform
from drusen.errors import require
from drusen.models.base import Example

# At a lower zoom, no patch lies inside a plaque, and small lesions resemble cotton-wool spots.
_PLAQUE_ZOOM_RANGE = 3, 12
_PLAQUE_STRATUM = 0


@dataclass(frozen=True)
class PatchSamplingConfig:
    """How patches are sampled from the windows. The remaining fraction is plain background.

    Attributes:
        batch_size: Patches in a batch, on each device.
        margin: Pixels of context on each side of the window.
        lesion_share: The fraction of patches whose window contains a lesion.
        bright_share: The fraction of background weighted by local contrast. The optic disc and
            reflections are rare, and cause most false positives.
        plaque_share: The fraction of large lesions magnified 3 to 12 times. Plaques are rare, and
            a model trained without any confuses them with the optic disc.
    """

    batch_size: int
    margin: int
    lesion_share: float
    bright_share: float = 0.0
    plaque_share: float = 0.0

    def __post_init__(self) -> None:
        require(
            self.batch_size > 0,
            f"model.patches.batch_size must be at least 1, got {self.batch_size}",
        )
        require(self.margin >= 0, f"model.patches.margin must be at least 0, got {self.margin}")
        fractions = self.lesion_share, self.bright_share, self.plaque_share
        require(
            self.lesion_share > 0 and min(fractions) >= 0 and sum(fractions) <= 1,
            "model.patches.lesion_share must be over 0, and with bright_share and plaque_share "
            f"sum to at most 1, got {fractions}",
        )


class PatchBatchDataset(Dataset[dict[str, Tensor]]):
    """Item n is batch n: uint8 `image` `(B, h, w, 3)` and uint8 soft `mask` `(B, h, w)`.

    A batch depends only on `seed` and n. Workers and epochs therefore never repeat a batch, and a
    resumed run gets the batches of an uninterrupted one.
    """

    def __init__(
        self,
        entries: Sequence[CacheEntry],
        tiling: TilingConfig,
        sampling: PatchSamplingConfig,
        augmentation: AugmentationConfig,
        seed: Sequence[int],
    ) -> None:
        self.entries = entries
        self.seed = seed
        self.batch_size = sampling.batch_size
        self.jitter = tiling.stride / 2
        self.transform = build_patch_transform(tiling.window + 2 * sampling.margin, augmentation)

        tables = [entry.load_windows() for entry in entries]
        self.image_indices = np.repeat(np.arange(len(entries)), [len(table) for table in tables])
        windows = np.concatenate(tables)
        self.centres = windows[:, :2]
        lesion_px, contrast = windows[:, 2:].astype(float).T
        require(
            lesion_px.any(),
            "every lesion is under a pixel at the working scale: raise "
            "model.preprocessing.field_px",
        )
        background_share = 1 - sampling.lesion_share - sampling.bright_share - sampling.plaque_share
        strata = (
            (sampling.plaque_share, lesion_px**2),  # At index _PLAQUE_STRATUM.
            (sampling.lesion_share, lesion_px > 0),
            (sampling.bright_share, (lesion_px == 0) * contrast**2),
            (background_share, lesion_px == 0),
        )
        # One distribution over all (stratum, window) pairs, so that one draw selects both.
        probabilities = [share * weights / max(weights.sum(), 1) for share, weights in strata]
        self.cdf = np.concatenate(probabilities).cumsum()

    def __getitem__(self, batch_index: int) -> dict[str, Tensor]:
        count = self.batch_size
        rng = np.random.default_rng([*self.seed, batch_index])
        seed_transform(self.transform, rng)
        # Stratified sampling keeps every batch near the configured fractions.
        quantiles = (np.arange(count) + rng.random(count)) / count
        pair_indices = np.searchsorted(self.cdf, quantiles * self.cdf[-1], side="right")
        strata, window_indices = np.divmod(pair_indices, len(self.centres))
        min_log_zoom, max_log_zoom = np.log(_PLAQUE_ZOOM_RANGE)
        plaque_zooms = np.exp(rng.uniform(min_log_zoom, max_log_zoom, count))
        zooms = np.where(strata == _PLAQUE_STRATUM, plaque_zooms, 1)
        centres = self.centres[window_indices] + rng.uniform(-self.jitter, self.jitter, (count, 2))

        patches = []
        for image_index, centre, zoom in zip(
            self.image_indices[window_indices], centres.tolist(), zooms.tolist(), strict=True
        ):
            image, soft_mask = self.entries[image_index].map_pixels()
            patches.append(self.transform(image=image, mask=soft_mask, centre=centre, zoom=zoom))
        return {
            key: torch.from_numpy(np.stack([patch[key] for patch in patches]))
            for key in ("image", "mask")
        }


class WholeImageDataset(Dataset[dict[str, Any]]):
    """Whole images for validation, testing and prediction, one to a batch.

    An item has its `index` in `samples`, the `preprocessed` image, `has_mask`, the `label`, and
    boolean `mask` and `fov_mask` tensors of the field of view's box at the image's own scale.

    The length is padded to a multiple of `world_size` with items whose `index` is None. A
    `DistributedSampler` would pad with repeats, which would be counted twice.
    """

    def __init__(self, samples: Sequence[CachedSample], world_size: int = 1) -> None:
        self.samples = samples
        self.world_size = world_size

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.world_size) * self.world_size

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index >= len(self.samples):
            return {"index": None}
        sample, entry, has_mask = self.samples[index]
        preprocessed = entry.load_preprocessed()
        return {
            "index": index,
            "preprocessed": preprocessed,
            "has_mask": has_mask,
            "label": sample.label,
            "mask": torch.tensor(entry.load_mask()[preprocessed.fov.box]),
            "fov_mask": torch.tensor(preprocessed.fov.get_box_mask()),
        }


class LazyExamples(Sequence[Example]):
    """Whole training images, each loaded onto `device` when it is accessed."""

    def __init__(self, samples: Sequence[CachedSample], device: torch.device) -> None:
        self.samples = samples
        self.device = device

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[index].load_example(self.device)

    def to(self, device: torch.device, **_: Any) -> LazyExamples:
        """Return the same examples for another device. Lightning calls this on a batch."""
        return LazyExamples(self.samples, device)
