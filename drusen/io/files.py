"""Atomic writes, JSON files and content hashes."""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from drusen.errors import DrusenError, WriteError


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write a temporary file beside `path`, and rename it to `path` once it is complete."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace_file(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from None


def _replace_file(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except PermissionError:  # Windows cannot replace a file that another process has open.
        raise WriteError(
            f"cannot write {target}: it is read-only, or open in another program such as Excel. "
            "Close it, and run the command again"
        ) from None


def remove_partial_files(directory: Path, recursive: bool = False) -> None:
    """Delete the temporary files that `open_atomic` left when its process was killed."""
    find = directory.rglob if recursive else directory.glob
    for partial in list(find(".*.partial")):
        partial.unlink()


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """Write a whole file atomically."""
    with open_atomic(path) as file:
        file.write(data)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write strict JSON: an entry that is NaN, and so was not measured, is left out."""
    measured = {key: value for key, value in content.items() if not is_nan(value)}
    write_bytes(path, (json.dumps(measured, indent=2) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing file gives an empty dict."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except ValueError, TypeError:
        raise DrusenError(f"{path} is corrupt") from None


def hash_file(path: Path) -> str:
    """The SHA-256 of a file's content."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DrusenError(f"{path}: {error.strerror}") from None


def hash_bytes(content: bytes) -> str:
    """The `hash_file` of a file with this content."""
    return hashlib.sha256(content).hexdigest()


def hash_values(*values: Any) -> str:
    """The SHA-256 of JSON-serialisable values."""
    return hash_bytes(json.dumps(values, sort_keys=True, default=str).encode())


def is_nan(value: Any) -> bool:
    """Whether a value of any type is NaN, which stands for one that was not measured."""
    return isinstance(value, float) and math.isnan(value)
