"""Public data sets in their published layouts."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from drusen.data.sample import Sample, Source, resolve_directory
from drusen.data.sources.pairing import check_masks_paired, index_by_key, list_images
from drusen.errors import require
from drusen.io.discovery import find_images, get_stem

log = logging.getLogger(__name__)

_IDRID_LESIONS = {"hard_exudates": "3. Hard Exudates", "soft_exudates": "4. Soft Exudates"}
_IDRID_SPLITS = {"train": "a. Training Set", "test": "b. Testing Set"}
_VESSEL_DIRECTORIES = ("1st_manual", "2nd_manual", "mask", "labels-ah", "labels-vk")


@dataclass(frozen=True)
class IdridSource(Source):
    """IDRiD's part A. `lesion` is `hard_exudates` or `soft_exudates`."""

    lesion: str = "hard_exudates"

    def samples(self, scratch: Path) -> list[Sample]:
        require(
            self.lesion in _IDRID_LESIONS,
            f"dataset.lesion must be {' or '.join(_IDRID_LESIONS)}, got {self.lesion!r}",
        )
        root = self.folder() / "A. Segmentation"
        layout = "dataset.root must hold A. Segmentation"
        samples = []
        for split, subdirectory in _IDRID_SPLITS.items():
            images = list_images(root / "1. Original Images" / subdirectory, layout)
            mask_directory = root / "2. All Segmentation Groundtruths" / subdirectory
            masks = index_by_key(
                list_images(mask_directory / _IDRID_LESIONS[self.lesion], layout),
                lambda path: get_stem(path).rpartition("_")[0],
            )
            samples += [Sample(p.name, p, masks.get(get_stem(p)), split=split) for p in images]
        return samples


@dataclass(frozen=True)
class _UserMasksSource(Source):
    """Published images with the user's masks in `masks`, paired by the number in their names."""

    masks: str | None = None

    def find_published_images(self, root: Path) -> Iterable[Path]:
        raise NotImplementedError

    def samples(self, scratch: Path) -> list[Sample]:
        root = self.folder()
        mask_directory = resolve_directory(self.masks, "dataset.masks")
        require(
            mask_directory.name not in _VESSEL_DIRECTORIES,
            f"dataset.masks: {mask_directory} holds vessels or the field of view, not drusen",
        )
        paths = [
            path
            for path in self.find_published_images(root)
            if not path.resolve().is_relative_to(mask_directory.resolve())
        ]
        images = index_by_key(paths, _parse_number)
        masks = index_by_key(find_images(mask_directory), _parse_number)
        require(images, f"dataset.root: {root} holds none of this data set's images")
        check_masks_paired(masks, images)
        log.info("Left out %d of %d images: no mask", len(images) - len(masks), len(images))
        return [Sample(path.name, path, masks[key]) for key, path in images.items() if key in masks]


@dataclass(frozen=True)
class StareSource(_UserMasksSource):
    """STARE's `im0001.ppm` and so on, anywhere under the root."""

    def find_published_images(self, root: Path) -> Iterable[Path]:
        # The original PPM sorts last, and so replaces a converted copy.
        paths = sorted(find_images(root), key=lambda path: ".ppm" in path.name.lower())
        return {get_stem(p): p for p in paths if re.fullmatch(r"im\d{4}", get_stem(p))}.values()

    def samples(self, scratch: Path) -> list[Sample]:
        samples = super().samples(scratch)
        if self.patient_pattern:
            return samples
        blocks = [f"block {get_stare_block(sample.image)}" for sample in samples]
        if len(set(blocks)) < 3:
            log.info("Too few blocks of 12 numbers for three splits: images are split singly")
            return samples
        return [replace(s, patient=block) for s, block in zip(samples, blocks, strict=True)]


@dataclass(frozen=True)
class DriveSource(_UserMasksSource):
    """DRIVE's `training/images` and `test/images`. Its split, made for vessels, is unused."""

    def find_published_images(self, root: Path) -> Iterable[Path]:
        return (path for path in find_images(root) if path.parent.name == "images")


@dataclass(frozen=True)
class AdamSource(Source):
    """The ADAM challenge's training set."""

    def samples(self, scratch: Path) -> list[Sample]:
        root = self.folder()
        layout = "dataset.root must hold Training400 and Training400-Lesion"
        images = index_by_key(list_images(root / "Training400", layout))
        masks = index_by_key(list_images(root / "Training400-Lesion/Lesion_Masks/drusen", layout))
        check_masks_paired(masks, images)
        return [Sample(path.name, path, masks.get(key)) for key, path in images.items()]


def get_stare_block(image: Path) -> int:
    """The image's block of 12 numbers. STARE names no patients, but repeats an eye within one."""
    return int(_parse_number(image)) // 12


def _parse_number(path: Path) -> str:
    digits = re.search(r"\d+", path.name)
    return str(int(digits[0])) if digits else path.name
