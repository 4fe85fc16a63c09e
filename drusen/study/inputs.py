"""The image files of a batch, the user's masks for them, and the names of their outputs."""

import functools
import glob
import os
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from drusen.errors import format_list, require
from drusen.io.discovery import OUTPUT_MARKER, find_images, get_stem, is_system_file, scan_paths
from drusen.io.files import hash_values
from drusen.study.parallel import print_notice

# The longest file name is 255 bytes, and ".png" or a suffix is appended to a stem.
_MAX_STEM_BYTES = 230


class PathResolver:
    """Gives the location that identifies a path, with one system call for each directory.

    Links among the directories are resolved. A link to a file keeps its own name.
    """

    def __init__(self) -> None:
        self._resolve_directory = functools.cache(os.path.realpath)

    def get_location(self, path: str | Path) -> str:
        """The absolute path of a file."""
        directory, name = os.path.split(path)
        return os.path.join(self._resolve_directory(directory), name)  # noqa: PTH118 - speed


def find_input_images(inputs: Sequence[str], outputs: Sequence[Path]) -> dict[str, str]:
    """By location, the path as found of each file, image in a directory, and match of a pattern.

    Args:
        inputs: The command's arguments.
        outputs: The study's own files and directories, which are passed over in silence.
    """
    paths: list[Path] = []
    for text in inputs:
        matches = [text] if Path(text).exists() else glob.glob(text, recursive=True)  # noqa: PTH207
        paths += map(Path, sorted(matches) or [text])
    require(any(path.exists() for path in paths), f"there is no file or directory {paths[0]}")
    scan = scan_paths([path for path in paths if path.is_dir() or not is_system_file(path)])
    resolver = PathResolver()
    output_locations = set(map(resolver.get_location, outputs))

    @functools.cache
    def is_output_directory(directory: str) -> bool:
        parents = Path(directory), *Path(directory).parents
        return any(
            str(one) in output_locations or (one / OUTPUT_MARKER).exists() for one in parents
        )

    for path in list(scan.skipped):
        resolved = Path(resolver.get_location(path))
        if str(resolved) in output_locations or is_output_directory(str(resolved.parent)):
            del scan.skipped[path]
    if skipped := scan.format_skipped():
        print_notice(skipped)
    labels: dict[str, str] = {}
    for label in map(str, scan.images):
        location = resolver.get_location(label)
        if not is_output_directory(os.path.dirname(location)):  # noqa: PTH120 - speed
            labels.setdefault(location, label)
    require(labels, f"found no images in {', '.join(inputs)}")
    return labels


def choose_output_names(
    paths: Sequence[Path], batch_locations: Sequence[str], taken_names: Iterable[str]
) -> list[str]:
    """For each path, its part below the batch's common directory, made distinct even in case."""
    if not paths:
        return []
    directories = defaultdict(list)
    for directory in map(Path, set(map(os.path.dirname, batch_locations))):
        directories[directory.anchor].append(directory)
    # Paths on two drives have no common directory, so each drive has its own.
    roots = {anchor: _find_common_directory(group) for anchor, group in directories.items()}
    relative_paths = [path.relative_to(roots[path.anchor]) for path in paths]
    counts = Counter(_fold_name(_strip_extension(path)) for path in relative_paths)
    taken = set(map(_fold_name, taken_names))
    names = []
    for path, relative in zip(paths, relative_paths, strict=True):
        is_shared = counts[_fold_name(_strip_extension(relative))] > 1
        candidates = _generate_names(path, relative, is_shared)
        names.append(next(name for name in candidates if _fold_name(name) not in taken))
        taken.add(_fold_name(names[-1]))
    return names


class SuffixIndex:
    """Finds paths by their last components. Extension and letter case only break ties."""

    def __init__(self, locations: Iterable[str]) -> None:
        self._paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._indexes: dict[str, dict[tuple[str, ...], list[Path]]] = {}
        for path in map(Path, locations):
            self._paths_by_stem[_fold_name(get_stem(path))].append(path)

    def find_paths(self, suffix: Path) -> list[Path]:
        """The paths that end in all of the suffix's directories and its name."""
        parts = _fold_parts(suffix)
        if parts[-1] not in self._indexes:
            index = self._indexes[parts[-1]] = defaultdict(list)
            for path in self._paths_by_stem.get(parts[-1], []):
                path_parts = _fold_parts(path)
                for start in range(len(path_parts)):
                    index[path_parts[start:]].append(path)
        found = self._indexes[parts[-1]].get(parts, [])
        return [path for path in found if path.name == suffix.name] or found


class _MaskCandidate(NamedTuple):
    depth: int  # A mask that names more of an image's directories takes precedence.
    mask: Path
    images: list[Path]


class UserMasks:
    """The masks in a directory. Each belongs to the image whose path ends as its own does.

    Attributes:
        unused_masks: Those that match no image of the batch.
    """

    def __init__(self, directory: Path, output_names: Mapping[str, str]) -> None:
        """`output_names` has, by location, the name of each image's exported mask."""
        self.directory = directory
        self.unused_masks = []
        self._candidates: dict[str, list[_MaskCandidate]] = defaultdict(list)
        index = SuffixIndex(output_names)
        locations_by_name = {name: location for location, name in output_names.items()}
        masks = {mask: Path(self.get_name(mask)) for mask in find_images(directory)}
        owners = {mask: locations_by_name.get(stem.as_posix()) for mask, stem in masks.items()}
        named_locations = set(owners.values())
        for mask, stem in masks.items():
            # a.png is the mask of a.jpg or of a.png, but a.jpg.png is that of a.jpg alone.
            images = index.find_paths(stem)
            depth = len(stem.parts)
            # A copy of an export is of that export's image, if no other image could need it.
            if (owner := owners[mask]) and named_locations.issuperset(map(str, images)):
                images = [Path(owner)]
                depth = sys.maxsize
            for image in images:
                self._candidates[str(image)].append(_MaskCandidate(depth, mask, images))
            if not images:
                self.unused_masks.append(mask)

    def get_name(self, mask: Path) -> str:
        """A mask's path below the directory, without its extension."""
        return _strip_extension(mask.relative_to(self.directory))

    def find_mask(self, location: str) -> Path | None:
        """The image's one mask, which must fit no other image of the batch."""
        if not (candidates := self._candidates.get(location)):
            return None
        depth, mask, images = max(candidates)
        rivals = [candidate.mask for candidate in candidates if candidate.depth == depth]
        require(len(rivals) == 1, f"several masks have its name: {format_list(rivals)}")
        require(len(images) == 1, f"the mask {mask} fits several images: {format_list(images)}")
        return mask


def _find_common_directory(directories: Sequence[Path]) -> Path:
    root = directories[0]
    for directory in directories:
        while not directory.is_relative_to(root):
            root = root.parent
    return root


def _generate_names(path: Path, relative: Path, is_stem_shared: bool) -> Iterator[str]:
    """The plain name, then with one more directory, then with a hash of the path."""
    name = relative.as_posix() if is_stem_shared else _strip_extension(relative)
    directory, slash, stem = name.rpartition("/")
    name = directory + slash + os.fsencode(stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
    yield name
    if parent_name := path.parents[len(relative.parts) - 1].name:
        yield f"{parent_name}/{name}"
    attempt = 0
    while True:
        yield f"{name}-{hash_values(str(path), attempt)[:6]}"
        attempt += 1


def _strip_extension(path: Path) -> str:
    return (path.parent / get_stem(path)).as_posix()


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _fold_parts(path: Path) -> tuple[str, ...]:
    return tuple(map(_fold_name, (*path.parent.parts, get_stem(path))))
