"""Training, validation and test splits that keep each patient, and each file, in one split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from drusen.data.sample import Sample
from drusen.errors import format_list, require
from drusen.io.files import hash_values

UNUSED = "unused"


@dataclass(frozen=True)
class _Group:
    """The samples that must share a split: one patient's, and any copies of their files."""

    indices: tuple[int, ...]
    has_lesion: bool


@dataclass(frozen=True)
class SplitConfig:
    """How the splits that the data does not name are drawn.

    Attributes:
        split_seed: Separate from the run's seed, so that a sweep over seeds keeps one test set.
        test_fraction: The fraction of images to test on.
        val_fraction: The fraction of the training images to validate on.
        train_count: Take this many images for training and validation, as the papers do.
            The rest are tested on, or unused where the data names a test split.
        fold: Test on this fold of a cross-validation. A named test split then stays unused.
        folds: The number of folds.
    """

    split_seed: int = 0
    test_fraction: float = 0.2
    val_fraction: float = 0.15
    train_count: int | None = None
    fold: int | None = None
    folds: int = 5

    def __post_init__(self) -> None:
        require(
            0 <= self.test_fraction < 1,
            f"dataset.test_fraction must be in [0, 1), got {self.test_fraction}",
        )
        require(
            0 < self.val_fraction < 1,
            f"dataset.val_fraction must be in (0, 1), got {self.val_fraction}",
        )
        require(self.folds >= 2, f"dataset.folds must be at least 2, got {self.folds}")
        require(
            self.train_count is None or self.train_count >= 2,
            f"dataset.train_count must be at least 2, got {self.train_count}",
        )
        require(
            self.fold is None or 0 <= self.fold < self.folds,
            f"dataset.fold must be from 0 to {self.folds - 1}, as dataset.folds is {self.folds}, "
            f"got {self.fold}",
        )


def draw_splits(
    samples: Sequence[Sample],
    image_digests: Sequence[str],
    has_lesion: Sequence[bool],
    config: SplitConfig,
) -> list[Sample]:
    """Assign a split to every sample, stratified by `has_lesion`.

    Args:
        samples: With whatever splits the data names.
        image_digests: Each image's content hash: copies of one file stay together.
        has_lesion: Whether each is positive: training and validation both need positives.
        config: The fractions, counts and seed.
    """
    index_groups = _group_indices(samples, image_digests)
    # An order by content does not change when files are renamed or listed differently.
    index_groups.sort(
        key=lambda indices: hash_values(config.split_seed, min(image_digests[i] for i in indices))
    )
    splits: dict[str, list[_Group]] = {"train": [], "val": [], "test": [], "": [], UNUSED: []}
    for indices in index_groups:
        group = _Group(tuple(indices), any(has_lesion[i] for i in indices))
        splits[_get_named_split([samples[i] for i in indices])].append(group)

    unassigned = splits.pop("")
    has_test = bool(splits["test"]) or config.fold is not None
    if config.fold is not None:
        pool = splits["train"] + splits["val"] + unassigned
        rest, held_out = _hold_out_fold(pool, config.fold, config.folds)
        splits = {"train": rest, "val": [], "test": held_out, UNUSED: splits["test"]}
    elif has_test or config.train_count:
        splits["train"] += unassigned
    else:
        pool = unassigned or splits["train"]
        splits["test"] = _pop_groups(pool, config.test_fraction * _count_images(pool), reserved=2)
        splits["train"] += unassigned

    if config.train_count and _count_images(splits["train"]) > config.train_count:
        kept = _pop_groups(splits["train"], config.train_count, reserved=0, minimum=2)
        splits[UNUSED if has_test else "test"] += splits["train"]
        splits["train"] = kept
    elif config.train_count:
        require(has_test, f"dataset.train_count={config.train_count} leaves no image to test on")

    if not splits["val"]:
        val_count = config.val_fraction * _count_images(splits["train"])
        splits["val"] = _pop_groups(splits["train"], val_count, reserved=1)
    require(
        splits["train"] and splits["val"],
        f"too few patients ({len(index_groups)}): training and validation need one each, "
        "apart from those tested on",
    )
    names = {i: name for name, groups in splits.items() for group in groups for i in group.indices}
    return [replace(sample, split=names[i]) for i, sample in enumerate(samples)]


def _group_indices(samples: Sequence[Sample], image_digests: Sequence[str]) -> list[list[int]]:
    """The connected components of samples that share a patient or a file's content."""
    first_indices: dict[tuple[str, str], int] = {}
    edges = [
        (i, first_indices.setdefault(key, i))
        for i, (sample, digest) in enumerate(zip(samples, image_digests, strict=True))
        for key in (("patient", sample.patient.casefold()), ("content", digest))
        if key[1]
    ]
    graph = coo_array((np.ones(len(edges)), tuple(np.array(edges).T)), shape=(len(samples),) * 2)
    groups: dict[int, list[int]] = {}
    for i, component in enumerate(connected_components(graph, directed=False)[1]):
        groups.setdefault(component, []).append(i)
    return list(groups.values())


def _get_named_split(samples: list[Sample]) -> str:
    """The split that the data names for a group, or ""."""
    names = {sample.split for sample in samples} - {""}
    listing = format_list([f"{sample.name} ({sample.split})" for sample in samples if sample.split])
    patient = f" (patient {samples[0].patient})" if samples[0].patient else ""
    require(len(names) < 2, f"one patient, or one file, is in two splits: {listing}{patient}")
    return names.pop() if names else ""


def _count_images(groups: list[_Group]) -> int:
    return sum(len(group.indices) for group in groups)


def _hold_out_fold(
    groups: list[_Group], fold: int, fold_count: int
) -> tuple[list[_Group], list[_Group]]:
    """The groups outside a stratified fold, and those in it."""
    require(
        len(groups) >= fold_count,
        f"dataset.folds={fold_count} needs as many patients, got {len(groups)}",
    )
    ordered = sorted(groups, key=lambda group: group.has_lesion)
    rest = [group for index, group in enumerate(ordered) if index % fold_count != fold]
    return rest, ordered[fold::fold_count]


def _pop_groups(
    groups: list[_Group], image_count: float, reserved: int, minimum: int = 1
) -> list[_Group]:
    """Remove and return a stratified selection of about `image_count` images.

    At least `minimum` groups are selected, positives first, and `reserved` positives never are.
    """
    ordered = _interleave_classes(groups)
    positives = [group for group in ordered if group.has_lesion]
    leading = positives[:minimum]
    excluded = positives[-reserved:] if reserved and positives else ordered[-1:]
    selected: list[_Group] = []
    selected_count = 0
    for group in leading + [group for group in ordered if group not in leading]:
        is_needed = image_count > 0 and len(selected) < minimum
        fits = selected_count + len(group.indices) / 2 < image_count
        if group not in excluded and (is_needed or fits):
            selected.append(group)
            selected_count += len(group.indices)
    removed = set(selected)
    groups[:] = [group for group in groups if group not in removed]
    return selected


def _interleave_classes(groups: list[_Group]) -> list[_Group]:
    """Spread the positive groups evenly through the negative ones, with a positive first."""
    totals = Counter(group.has_lesion for group in groups)
    ranks = {True: 0.0, False: 0.5}
    positions = []
    for group in groups:
        positions.append(ranks[group.has_lesion] / totals[group.has_lesion])
        ranks[group.has_lesion] += 1
    return [groups[i] for i in np.argsort(positions, kind="stable")]
