"""Correct and sign off the eyes of a results directory in the browser."""

import argparse
import ctypes
import platform
from collections.abc import Sequence
from pathlib import Path

from drusen.allocator import reuse_freed_memory
from drusen.errors import exit_on_error

_M_ARENA_MAX = -8


def main(arguments: Sequence[str] | None = None) -> None:
    """The `drusen-review` command."""
    parser = argparse.ArgumentParser(prog="drusen-review", description=__doc__)
    parser.add_argument(
        "directory", type=Path, metavar="RESULTS_DIRECTORY", help="the --out of drusen-predict"
    )
    parser.add_argument("--port", type=int, default=0, metavar="N", help="default: any free port")
    parser.add_argument("--no-browser", action="store_true", help="only print the URL")
    options = parser.parse_args(arguments)
    if not 0 <= options.port <= 65535:
        parser.error(f"--port must be from 0 to 65535, got {options.port}")

    with exit_on_error():
        # Imported here, so that --help answers at once.
        from drusen.review.server import serve_study

        reuse_freed_memory()
        _share_main_arena()
        serve_study(options.directory.expanduser(), options.port, not options.no_browser)


def _share_main_arena() -> None:
    """Extend `reuse_freed_memory` to the request threads, whose own arenas unmap freed heaps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


if __name__ == "__main__":
    main()
