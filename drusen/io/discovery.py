"""Finding the images among files and directories."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from drusen.errors import DrusenError

DICOM_SUFFIXES = (".dcm", ".dicom", ".dic", ".ima")
SUFFIXES = (
    ".ppm.gz", ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif",
    ".webp", ".avif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm", *DICOM_SUFFIXES,
)  # fmt: skip
# `is_dicom` needs this much of a file.
SIGNATURE_BYTES = 132
# Marks a directory of our own outputs, whose images are not inputs.
OUTPUT_MARKER = ".drusen-output"
# Enough for a DICOM file's elements up to Modality.
_DICOM_HEAD_BYTES = 8192
# A tag of group 0002 or 0008, and then a value representation or a short length.
_FIRST_DICOM_ELEMENT = re.compile(
    rb"\x02\0[\0-\x10]\0(UL|OB|UI)|\x08\0[\0-\x20]\0([A-Z]{2}|[\x02-\x7e]\0\0\0)"
)


@dataclass
class ScanResult:
    """The images found, in order, and the kind of each other file, such as ".txt"."""

    images: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)

    def format_skipped(self) -> str:
        """One line that counts the skipped files by kind, or "" if there are none."""
        if not self.skipped:
            return ""
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(self.skipped.values()).most_common())
        files = "file that is" if len(self.skipped) == 1 else "files that are"
        return f"Skipped {len(self.skipped)} {files} not in a supported image format: {kinds}"


def scan_paths(paths: Iterable[Path]) -> ScanResult:
    """Search directories recursively, without system files and our own outputs.

    A file among `paths` counts as an image whatever its extension, so that reading it reports
    its fault. Only a DICOM object that is no photograph is skipped there too.
    """
    result = ScanResult()
    for path in paths:
        is_directory = path.is_dir()
        for file in _walk_directory(path) if is_directory else [path]:
            if kind := _describe_other_file(file, is_explicit=not is_directory):
                result.skipped[file] = kind
            else:
                result.images.append(file)
    return result


def find_images(directory: Path) -> list[Path]:
    """The images that `scan_paths` finds below one directory."""
    return scan_paths([directory]).images


def get_stem(path: Path) -> str:
    """A file's name without its image extension, if it has one."""
    name, lowercase_name = path.name, path.name.lower()
    return next((name[: -len(s)] for s in SUFFIXES if lowercase_name.endswith(s)), name)


def is_dicom(content: bytes) -> bool:
    """Whether a file starts with DICOM's prefix or, with no preamble, its first element."""
    return b"DICM" in (content[:4], content[128:132]) or bool(_FIRST_DICOM_ELEMENT.match(content))


def is_system_file(path: Path) -> bool:
    """Whether the file is hidden, or was left by a file manager or by Office."""
    is_hidden = path.name.startswith((".", "~$")) and path.name != ".."
    return is_hidden or path.name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def _describe_other_file(path: Path, is_explicit: bool) -> str | None:
    """The kind of a file that is not an image, or None for an image."""
    name = path.name.lower()
    has_image_suffix = name.endswith(SUFFIXES)
    if has_image_suffix and not name.endswith(DICOM_SUFFIXES):
        return None
    if name == "dicomdir":
        return "DICOM directory index"
    # Cameras and archives also name DICOM files `IM0001` or `1.2.840.5`.
    if is_dicom(head := _read_head(path)):
        from drusen.io.dicom import describe_other_object

        return describe_other_object(head)
    if has_image_suffix or is_explicit:
        return None
    return path.suffix.lower() or "without an extension"


def _read_head(path: Path) -> bytes:
    if not path.is_file():  # Opening a named pipe would block.
        return b""
    try:
        with path.open("rb") as file:
            return file.read(_DICOM_HEAD_BYTES)
    except OSError:
        return b""


def _walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """`ancestors` are the resolved directories that led here: a link to any of them is a cycle."""
    ancestors = *ancestors, directory.resolve()
    try:
        children = sorted(directory.iterdir(), key=lambda path: path.name)
    except OSError as error:
        raise DrusenError(f"{directory}: {error.strerror}") from None
    for path in children:
        if is_system_file(path):
            continue
        if not path.is_dir():
            yield path
            continue
        is_cycle = path.is_symlink() and any(a.is_relative_to(path.resolve()) for a in ancestors)
        if not is_cycle and not (path / OUTPUT_MARKER).exists():
            yield from _walk_directory(path, ancestors)
