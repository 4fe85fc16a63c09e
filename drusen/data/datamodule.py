"""The LightningDataModules: patches for training, and whole images for everything else."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities import suggested_max_num_workers
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from drusen.config import build_dataclass, compose_config
from drusen.data.datasets import (
    LazyExamples,
    PatchBatchDataset,
    PatchSamplingConfig,
    WholeImageDataset,
)
from drusen.data.index import CachedSample, DatasetIndex, select_split
from drusen.data.loading import StepSampler, build_loader
from drusen.data.transforms import AugmentationConfig
from drusen.errors import require
from drusen.models.base import to_model_input
from drusen.preprocessing.pipeline import Preprocessing

_MAX_TRAINING_WORKERS = 16
_MAX_EVALUATION_WORKERS = 4


class FundusDataModule(LightningDataModule):
    """Caches and splits a data set, and serves its whole images.

    Validation, test and prediction batches are the items of `WholeImageDataset`. The only training
    batch is `{"examples": ...}`, the whole training split, for models that are fitted in one step.

    Args:
        index: The data set.
        preprocessing: By default the task's, which it passes to `configure`.
        seed: Seeds the sampling and augmentation of training batches.
        workers: DataLoader workers. `auto` is 0 on a CPU, and the rank's share of the cores on a
            GPU.
        test_samples: Draw no splits, and test on these.
    """

    def __init__(
        self,
        index: DatasetIndex,
        preprocessing: Preprocessing | None = None,
        *,
        seed: int = 0,
        workers: int | Literal["auto"] = "auto",
        test_samples: Sequence[CachedSample] | None = None,
    ) -> None:
        super().__init__()
        self.index = index
        self.preprocessing = preprocessing
        self.seed = seed
        self.workers = workers
        self.use_labels = False
        self.full_batch = False
        self.seen_hashes: Sequence[str] = ()
        self.test_samples: list[CachedSample] = []
        self._fixed_preprocessing = preprocessing
        self._fixed_test_samples = test_samples

    def configure(
        self,
        preprocessing: Preprocessing,
        *,
        use_labels: bool = False,
        full_batch: bool = False,
        seen_hashes: Sequence[str] = (),
    ) -> None:
        """Set what depends on the model. Tasks call this before `prepare_data`.

        Args:
            preprocessing: What the model needs done to an image.
            use_labels: Also train and validate on samples that have a label and no mask.
            full_batch: Serve the whole training split as one batch.
            seen_hashes: Perceptual hashes of images to exclude from the test split.
        """
        require(
            self._fixed_preprocessing in (None, preprocessing),
            f"the data module has {self._fixed_preprocessing}, but the task has {preprocessing}: "
            "pass preprocessing to the task only",
        )
        if (preprocessing, use_labels) != (self.preprocessing, self.use_labels):
            vars(self).pop("samples", None)
        self.preprocessing = preprocessing
        self.use_labels = use_labels
        self.full_batch = full_batch
        self.seen_hashes = seen_hashes

    @cached_property
    def samples(self) -> list[CachedSample]:
        """Every sample, with its split. The first access fills the cache."""
        if self._fixed_test_samples is not None:
            return [
                cached._replace(sample=replace(cached.sample, split="test"))
                for cached in self._fixed_test_samples
            ]
        preprocessing = self.preprocessing or build_dataclass(
            Preprocessing, compose_config()["model"]["preprocessing"], "model.preprocessing"
        )
        return self.index.prepare_splits(preprocessing, self.use_labels)

    @property
    def train_samples(self) -> list[CachedSample]:
        """The training split."""
        return select_split(self.samples, "train")

    @property
    def val_samples(self) -> list[CachedSample]:
        """The validation split."""
        return select_split(self.samples, "val")

    @cached_property
    def steps_per_epoch(self) -> int:
        """Optimiser steps between validations. Assign to it to override the default."""
        return 1

    @property
    def rank_seed(self) -> tuple[int, int]:
        """A seed sequence that differs between ranks."""
        return self.seed, self.trainer.global_rank if self.trainer else 0

    def prepare_data(self) -> None:
        """Preprocess every image into the on-disk cache."""
        _ = self.samples

    def setup(self, stage: str) -> None:
        """Build the datasets that `stage` needs."""
        world_size = self.trainer.world_size if self.trainer else 1
        if stage in ("fit", "validate"):
            self.val_dataset = WholeImageDataset(self.val_samples, world_size)
        else:
            samples = select_split(self.samples, "test")
            self.test_samples = self.index.exclude_seen(samples, self.seen_hashes)
            self.test_dataset = WholeImageDataset(self.test_samples, world_size)

    def train_dataloader(self) -> DataLoader[Any]:
        batches: Any = [{"examples": LazyExamples(self.train_samples, torch.device("cpu"))}]
        # The default collate_fn would load every example.
        return DataLoader(batches, None, sampler=StepSampler(1, None), collate_fn=dict)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._make_image_loader(self.val_dataset)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._make_image_loader(self.test_dataset)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()

    def transfer_batch_to_device(
        self, batch: dict[str, Any], device: torch.device, dataloader_idx: int
    ) -> dict[str, Any]:
        """Move tensors and examples. Lightning's default rejects a frozen dataclass in a batch."""
        return {
            key: value.to(device, non_blocking=True) if hasattr(value, "to") else value
            for key, value in batch.items()
        }

    def make_step_loader(self, dataset: Dataset[Any]) -> DataLoader[Any]:
        """Return a training loader that yields item n of `dataset` as the run's batch n."""
        sampler = StepSampler(self.steps_per_epoch, self.trainer)
        return build_loader(dataset, sampler, self._count_workers(), self._is_on_gpu())

    def _make_image_loader(self, dataset: WholeImageDataset) -> DataLoader[Any]:
        rank = self.trainer.global_rank if self.trainer else 0
        sampler = DistributedSampler[int](dataset, dataset.world_size, rank, shuffle=False)
        worker_count = min(self._count_workers(), _MAX_EVALUATION_WORKERS, len(sampler))
        return build_loader(dataset, sampler, worker_count, self._is_on_gpu())

    def _is_on_gpu(self) -> bool:
        return self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"

    def _count_workers(self) -> int:
        if self.workers != "auto":
            return self.workers
        if self.trainer is None or not self._is_on_gpu():  # The model needs every core.
            return 0
        return min(suggested_max_num_workers(self.trainer.num_devices), _MAX_TRAINING_WORKERS)


class PatchDataModule(FundusDataModule):
    """Tiles the training images with sliding windows, and serves augmented patches of them.

    A task receives `{"image": (B, 3, h, w), "mask": (B, 1, h, w)}`, as floats in [0, 1], where h
    and w are `index.tiling.window + 2 * sampling.margin`. Batches are uint8 until they reach the
    device. Arguments that are None take the defaults of `conf/network_base.yaml`.

    Args:
        index: The data set, and the windows that tile it.
        preprocessing: By default the task's.
        sampling: The batch size, the margin, and the mix of lesion and background patches.
        augmentation: The strength of each augmentation.
        patches_per_image: Patches in an epoch for each training image.
        max_epoch_steps: The most optimiser steps in an epoch.
        **kwargs: The other arguments of `FundusDataModule`.
    """

    def __init__(
        self,
        index: DatasetIndex,
        preprocessing: Preprocessing | None = None,
        *,
        sampling: PatchSamplingConfig | None = None,
        augmentation: AugmentationConfig | None = None,
        patches_per_image: int | None = None,
        max_epoch_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(index, preprocessing, **kwargs)

        def get_default(key: str) -> Any:
            return compose_config()["model"][key]

        self.sampling = sampling or PatchSamplingConfig(**get_default("patches"))
        self.augmentation = augmentation or AugmentationConfig(**get_default("augmentation"))
        self.patches_per_image: int = (
            patches_per_image or get_default("training")["patches_per_photograph"]
        )
        self.max_epoch_steps: int = max_epoch_steps or get_default("training")["epoch_steps"]

    @classmethod
    def from_directory(cls, root: str | Path, **kwargs: Any) -> Self:
        """Return a data module for a directory in the layout of `dataset=folder`.

        Args:
            root: Contains `images/` and `masks/`, or `train/`, `val/` and `test/` that do.
            **kwargs: Any `dataset` key, such as `window`, `stride` or `val_fraction`; any
                `model.patches` key, such as `batch_size`; or an argument of the constructor.
        """
        config = compose_config(["dataset=folder"])
        dataset, patches = config["dataset"], config["model"]["patches"]
        dataset["root"] = os.fspath(root)
        kwargs.setdefault("stride", kwargs.get("window", dataset["window"]))
        for values in dataset, patches:
            values.update({key: kwargs.pop(key) for key in values.keys() & kwargs.keys()})
        kwargs.setdefault("sampling", build_dataclass(PatchSamplingConfig, patches, "patches"))
        return cls(DatasetIndex.from_config(dataset), workers=dataset["workers"], **kwargs)

    @property
    def patch_size(self) -> int:
        """The height and width of a training patch."""
        return self.index.tiling.window + 2 * self.sampling.margin

    @cached_property
    def steps_per_epoch(self) -> int:
        """Optimiser steps between validations. Assign to it to override the default."""
        patch_count = len(self.train_samples) * self.patches_per_image
        return min(math.ceil(patch_count / self.sampling.batch_size), self.max_epoch_steps)

    def setup(self, stage: str) -> None:
        """Build the datasets that `stage` needs."""
        super().setup(stage)
        if stage == "fit" and not self.full_batch:
            self.train_dataset = PatchBatchDataset(
                [cached.entry for cached in self.train_samples if cached.has_mask],
                self.index.tiling,
                self.sampling,
                self.augmentation,
                self.rank_seed,
            )

    def train_dataloader(self) -> DataLoader[Any]:
        if self.full_batch:
            return super().train_dataloader()
        return self.make_step_loader(self.train_dataset)

    def on_after_batch_transfer(self, batch: dict[str, Any], dataloader_idx: int) -> dict[str, Any]:
        """Convert a batch of patches from uint8 to float, on the device."""
        if "image" not in batch:
            return batch
        return {"image": to_model_input(batch["image"]), "mask": batch["mask"][:, None] / 255}
