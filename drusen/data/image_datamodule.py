"""The LightningDataModule for weak supervision: whole images with masks, image labels or both."""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from drusen.data.batch_augmentation import augment_batch
from drusen.data.cache import CacheEntry
from drusen.data.datamodule import FundusDataModule
from drusen.data.image_batches import ImageBatchDataset, LabelledImage
from drusen.data.index import CachedSample, DatasetIndex
from drusen.data.sample import AUXILIARY_LABELS
from drusen.errors import require
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.pipeline import Preprocessing

_SIZE_MULTIPLE = 32


class ImageDataModule(FundusDataModule):
    """Serves batches of whole images, and augments them on the device.

    A task receives the result of `augment_batch`.

    Args:
        index: The data set.
        preprocessing: By default the task's.
        batch_size: Images in a batch, on each device.
        passes_per_epoch: How often an epoch shows each training image, on average.
        **kwargs: The other arguments of `FundusDataModule`.
    """

    def __init__(
        self,
        index: DatasetIndex,
        preprocessing: Preprocessing | None = None,
        *,
        batch_size: int = 4,
        passes_per_epoch: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(index, preprocessing, **kwargs)
        for name, value in ("batch_size", batch_size), ("passes_per_epoch", passes_per_epoch):
            require(value > 0, f"datamodule.{name} must be over 0, got {value}")
        self.batch_size = batch_size
        self.passes_per_epoch = passes_per_epoch

    @cached_property
    def steps_per_epoch(self) -> int:
        """Optimiser steps between validations. Assign to it to override the default."""
        return math.ceil(len(self.train_samples) * self.passes_per_epoch / self.batch_size)

    def setup(self, stage: str) -> None:
        """Build the datasets that `stage` needs."""
        super().setup(stage)
        if stage == "fit":
            assert self.preprocessing
            size = _SIZE_MULTIPLE * math.ceil(self.preprocessing.field_px / _SIZE_MULTIPLE)
            images = [_to_labelled_image(cached) for cached in self.train_samples]
            self.train_dataset = ImageBatchDataset(images, size, self.batch_size, self.rank_seed)

    def train_dataloader(self) -> DataLoader[Any]:
        return self.make_step_loader(self.train_dataset)

    def on_after_batch_transfer(self, batch: dict[str, Any], dataloader_idx: int) -> dict[str, Any]:
        """Augment a training batch."""
        return augment_batch(batch) if "labels" in batch else batch


def get_image_labels(cached: CachedSample) -> tuple[bool | None, ...]:
    """Return a sample's value of each of `IMAGE_LABELS`; None is unknown."""
    label = cached.sample.label
    drusen = cached.has_lesion if label is None else label
    return drusen, *(cached.sample.auxiliary_labels.get(name) for name in AUXILIARY_LABELS)


def _to_labelled_image(cached: CachedSample) -> LabelledImage:
    fov = cached.entry.load_fov()
    labels = get_image_labels(cached)
    # An empty mask beside drusen=1 says that the drusen were not found, not that there are none.
    has_mask = cached.entry.lesion_px > 0 or labels[0] is False
    return LabelledImage(partial(_load_pixels, cached.entry, fov), labels, has_mask, fov.shape)


def _load_pixels(entry: CacheEntry, fov: FieldOfView) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return *entry.map_pixels(), fov.get_box_mask(entry.shape)
