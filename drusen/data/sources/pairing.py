"""Listing a data set's directories, and pairing images with masks by a key."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from drusen.errors import format_list, require
from drusen.io.discovery import get_stem, scan_paths

log = logging.getLogger(__name__)


def list_images(directory: Path, expected_layout: str) -> list[Path]:
    """The images below `directory`. `expected_layout` explains the error if it is missing."""
    require(directory.is_dir(), f"there is no directory {directory}: {expected_layout}")
    result = scan_paths([directory])
    if result.skipped:
        log.info("%s: %s", directory, result.format_skipped())
    return result.images


def index_by_key(
    paths: Iterable[Path], get_key: Callable[[Path], str] = get_stem
) -> dict[str, Path]:
    """Map each key to its path, and raise if two paths share a key."""
    index: dict[str, Path] = {}
    for path in paths:
        first = index.setdefault(get_key(path), path)
        require(first == path, f"{first} and {path} stand for the same image: keep one")
    return index


def check_masks_paired(masks: dict[str, Path], image_keys: Iterable[str]) -> None:
    """Raise for a mask without an image: its image could otherwise be trained on as negative."""
    unpaired = [masks[key] for key in sorted(masks.keys() - image_keys)]
    require(not unpaired, f"no image has the name of the mask {format_list(unpaired)}")
