"""Exclusive access to an output directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from drusen.errors import DrusenError


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Keep other commands out of `directory`, or raise a `DrusenError` if one holds it.

    The system releases the lock however the process ends. On a file system without `flock`,
    the lock is the file's existence, so a process killed on another host leaves it behind.
    """
    lock_path = directory / ".lock"
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise DrusenError(
            f"{directory} is in use by another command. If none is running, delete {lock_path}"
        ) from None
    except OSError as error:
        raise DrusenError(f"cannot write to {directory}: {error.strerror or error}") from None
    with lock:
        yield
