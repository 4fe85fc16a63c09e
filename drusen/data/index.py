"""Lists, validates, caches and splits a data set, so that bad data fails before training."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from hydra.utils import get_class
from tqdm import tqdm

from drusen.config import build_dataclass, convert_arguments
from drusen.data.cache import CacheEntry, ImageCache
from drusen.data.sample import Sample, Source, check_labels
from drusen.data.splits import UNUSED, SplitConfig, draw_splits
from drusen.data.tiling import TilingConfig
from drusen.errors import DrusenError, format_list, require
from drusen.inference.segmenter import make_model_inputs
from drusen.io.masks import MaskFormat
from drusen.models.base import Example
from drusen.preprocessing.perceptual_hash import find_near_duplicates
from drusen.preprocessing.pipeline import Preprocessing

log = logging.getLogger(__name__)

_MAX_REPORTED_ERRORS = 10


class CachedSample(NamedTuple):
    """A sample and its cache entry. `has_mask` is true for an empty mask too."""

    sample: Sample
    entry: CacheEntry
    has_mask: bool

    @property
    def has_lesion(self) -> bool | None:
        """By the mask if there is one, else by the label."""
        return self.entry.lesion_px > 0 if self.has_mask else self.sample.label

    def load_example(self, device: torch.device) -> Example:
        """Load the image, its field of view and its mask at the working scale."""
        target = torch.from_numpy(self.entry.map_pixels()[1] > 127).to(device)
        return Example(*make_model_inputs(self.entry.load_preprocessed(), device), target)


@dataclass(frozen=True)
class DatasetIndex:
    """A source, and the settings that all sources share.

    Attributes:
        cache_dir: The directory of the `ImageCache`.
        target: The lesion type that the masks show.
        missing_mask_is_empty: Whether an image without a mask has no lesions.
        config_key: The config group that error messages name.
    """

    source: Source
    mask_format: MaskFormat
    split_config: SplitConfig
    tiling: TilingConfig
    cache_dir: Path
    target: str
    missing_mask_is_empty: bool
    config_key: str = "dataset"

    @classmethod
    def from_config(cls, config: Mapping[str, Any], key: str = "dataset") -> DatasetIndex:
        """Build an index from the `dataset` group. Keys that no part shares go to the source."""
        remaining = {name: value for name, value in config.items() if name != "workers"}

        def build_part(part: Any) -> Any:
            return build_dataclass(part, {f.name: remaining.pop(f.name) for f in fields(part)}, key)

        with _name_config_key(key):
            mask_format, split_config, tiling = map(
                build_part, (MaskFormat, SplitConfig, TilingConfig)
            )
            own_keys = "cache_dir", "target", "missing_mask_is_empty"
            arguments = convert_arguments(cls, {k: remaining.pop(k) for k in own_keys}, key)
            source: Source = build_dataclass(get_class(remaining.pop("_target_")), remaining, key)
        return cls(source, mask_format, split_config, tiling, **arguments, config_key=key)

    @cached_property
    def samples(self) -> list[Sample]:
        """The source's samples, each of which has a mask or a label."""
        with _name_config_key(self.config_key):
            samples = self.source.load_samples(self.cache_dir)
        unannotated = [
            sample.image
            for sample in samples
            if sample.mask is None and sample.label is None and not sample.auxiliary_labels
        ]
        require(
            not unannotated or self.missing_mask_is_empty,
            f"there is no mask for {format_list(unannotated)}. If that means no lesions, set "
            f"{self.config_key}.missing_mask_is_empty=true",
        )
        return samples

    def count_label_only_samples(self) -> int:
        """Count the samples outside the test split that have a label and no mask."""
        return sum(s.label is not None and not s.mask and s.split != "test" for s in self.samples)

    def prepare_splits(
        self, preprocessing: Preprocessing, use_labels: bool = False
    ) -> list[CachedSample]:
        """Cache every sample and assign its split.

        Samples without a mask are used for training and validation only if `use_labels`.
        """
        samples = self._assign_splits(self.cache_samples(self.samples, preprocessing), use_labels)
        if unused_count := len(select_split(samples, UNUSED)):
            log.info("%d images are not used: see splits.csv", unused_count)
        _require_targets(select_split(samples, "train"), "training", use_labels, {False})
        _require_targets(select_split(samples, "val"), "validation", use_labels, {False, True})
        return samples

    def prepare_test_samples(self, preprocessing: Preprocessing) -> list[CachedSample]:
        """Cache the test split if the source names one, else every sample."""
        test_samples = [sample for sample in self.samples if sample.split == "test"]
        return self.cache_samples(test_samples or self.samples, preprocessing)

    def exclude_seen(
        self, samples: Sequence[CachedSample], seen_hashes: Sequence[str]
    ) -> list[CachedSample]:
        """Return `samples` without duplicates, or images near the perceptual `seen_hashes`."""
        if self.source.demonstration:  # All its images derive from one.
            return list(samples)
        return _drop_duplicates(_drop_seen(samples, seen_hashes))

    def cache_samples(
        self, samples: Sequence[Sample], preprocessing: Preprocessing
    ) -> list[CachedSample]:
        """Preprocess `samples` into the cache, and report all unreadable ones in one error."""
        cache = ImageCache(self.cache_dir, preprocessing, self.mask_format, self.tiling)

        def get_entry_or_error(sample: Sample) -> CacheEntry | str:
            try:
                with _name_config_key(self.config_key):
                    return cache.get_entry(sample)
            except DrusenError as error:
                return str(error)

        # Each thread holds one decoded image, so the thread count bounds the memory.
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            pending = pool.map(get_entry_or_error, samples)
            results = list(tqdm(pending, "Preprocessing", len(samples), delay=1, leave=False))
        errors = [result for result in results if isinstance(result, str)]
        if len(errors) > _MAX_REPORTED_ERRORS:
            errors[_MAX_REPORTED_ERRORS:] = [f"and {len(errors) - _MAX_REPORTED_ERRORS} more"]
        require(not errors, "\n  ".join(errors))

        entries = [result for result in results if isinstance(result, CacheEntry)]
        check_labels(samples, [e.image_digest for e in entries], [e.lesion_px for e in entries])
        return [
            CachedSample(s, entry, bool(s.mask) or (self.missing_mask_is_empty and not s.label))
            for s, entry in zip(samples, entries, strict=True)
        ]

    def _assign_splits(self, samples: list[CachedSample], use_labels: bool) -> list[CachedSample]:
        positive_by_mask = [cached.entry.lesion_px > 0 for cached in samples]
        positive = [bool(cached.has_lesion) for cached in samples]
        stratify_by_label = use_labels and sum(positive_by_mask) < sum(positive) / 2
        drawn_samples = draw_splits(
            [cached.sample for cached in samples],
            [cached.entry.image_digest for cached in samples],
            positive if stratify_by_label else positive_by_mask,
            self.split_config,
        )
        assigned = []
        for cached, sample in zip(samples, drawn_samples, strict=True):
            is_used = use_labels or cached.has_mask or sample.split == "test"
            split = sample.split if is_used else UNUSED
            assigned.append(cached._replace(sample=replace(sample, split=split)))
        return assigned


def select_split(samples: Sequence[CachedSample], *splits: str) -> list[CachedSample]:
    """Return the samples that are in one of `splits`."""
    return [cached for cached in samples if cached.sample.split in splits]


@contextmanager
def _name_config_key(config_key: str) -> Iterator[None]:
    """Make errors about `dataset.KEY` name `config_key.KEY`."""
    try:
        yield
    except DrusenError as error:
        if config_key == "dataset":
            raise
        raise DrusenError(re.sub(r"(?<![^\s(])dataset\.", f"{config_key}.", str(error))) from None


def _require_targets(
    samples: Sequence[CachedSample], split: str, use_labels: bool, required_labels: set[bool]
) -> None:
    """Require a mask with a lesion or, if `use_labels`, each of `required_labels`."""
    if any(cached.entry.lesion_px for cached in samples):
        return
    require(
        use_labels,
        f"every {split} mask is empty or missing: there is no lesion to learn from. "
        "Training and validation each need a patient with lesions; check the masks, "
        "and dataset.mask_value if it is set. Only model=drw learns from labels",
    )
    require(
        required_labels <= {cached.has_lesion for cached in samples},
        f"without masks, {split} needs images labelled "
        + " and ".join(f"drusen={int(label)}" for label in sorted(required_labels)),
    )


def _drop_seen(samples: Sequence[CachedSample], seen_hashes: Sequence[str]) -> list[CachedSample]:
    is_seen = find_near_duplicates([s.entry.perceptual_hash for s in samples], seen_hashes)
    if names := [s.sample.name for s, seen in zip(samples, is_seen, strict=True) if seen]:
        log.info(
            "Left out %d of %d test images that the model was fitted or validated on: %s",
            len(names),
            len(samples),
            format_list(names),
        )
    return [cached for cached, seen in zip(samples, is_seen, strict=True) if not seen]


def _drop_duplicates(samples: Sequence[CachedSample]) -> list[CachedSample]:
    sample_by_digest: dict[str, CachedSample] = {}
    for cached in samples:
        sample_by_digest.setdefault(cached.entry.image_digest, cached)
    if duplicate_count := len(samples) - len(sample_by_digest):
        log.info("Left out %d duplicate test images", duplicate_count)
    return list(sample_by_digest.values())
