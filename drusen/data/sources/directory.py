"""A user's data set as directories of images and masks."""

from dataclasses import dataclass
from pathlib import Path

from drusen.data.sample import SPLIT_ALIASES, Sample, Source
from drusen.data.sources.pairing import check_masks_paired, index_by_key, list_images
from drusen.errors import require
from drusen.io.discovery import get_stem

_LAYOUT = "dataset=folder expects images/ and masks/, or those under train/, val/ and test/"


@dataclass(frozen=True)
class DirectorySource(Source):
    """`images/` and `masks/` paired by name, under the root or under `train/`, `val/`, `test/`."""

    def samples(self, scratch: Path) -> list[Sample]:
        root = self.folder()
        splits = {root: ""} if (root / "images").is_dir() else {}
        for child in sorted(root.iterdir()):
            if child.is_dir() and (split := SPLIT_ALIASES.get(child.name.lower())):
                splits[child] = split
            else:
                require(not (child / "images").is_dir(), f"{child} is not named train, val or test")
        splits = splits or {root: ""}  # Listing the root then reports the expected layout.
        return [
            Sample(image.relative_to(root).as_posix(), image, mask, split=split)
            for directory, split in splits.items()
            for image, mask in _pair_files(directory)
        ]


def _pair_files(directory: Path) -> list[tuple[Path, Path | None]]:
    def get_key(path: Path) -> str:
        return "/".join([*path.relative_to(directory).parts[1:-1], get_stem(path)])

    images = index_by_key(list_images(directory / "images", _LAYOUT), get_key)
    masks = index_by_key(list_images(directory / "masks", _LAYOUT), get_key)
    check_masks_paired(masks, images)
    return [(image, masks.get(key)) for key, image in images.items()]
