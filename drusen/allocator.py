"""Settings of the C allocator and the garbage collector for large workloads."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def reuse_freed_memory() -> None:
    """Stop glibc from unmapping large freed blocks, which each layer would then fault in again.

    Those page faults are a third of an image's time on a CPU. The setting applies to the whole
    process, so only the commands call this.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For a step that allocates many objects without cycles, which the collector scans in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
