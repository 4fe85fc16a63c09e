"""A bounded thread pool with a progress bar."""

import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm


def run_in_threads[Item, Result](
    work: Callable[[Item], Result],
    items: Sequence[Item],
    title: str,
    on_result: Callable[[Item, Result], None] | None = None,
    thread_count: int | None = None,
    unit: str = "image",
) -> list[Result]:
    """`work(item)` for each item. `on_result` runs in the calling thread, in the items' order."""
    if not items:
        return []
    # Each thread holds a decoded image, so the limit of 8 bounds the memory.
    thread_count = min(thread_count or os.cpu_count() or 1, 8)
    interval = 0.1 if sys.stderr.isatty() else 20  # A log file keeps every update.
    results = []
    # `pool.map` would queue every item, so an interrupt or an error would not stop the batch.
    with ThreadPoolExecutor(thread_count) as pool:
        futures = deque(pool.submit(work, item) for item in items[:thread_count])
        for index, item in enumerate(tqdm(items, title, unit=unit, mininterval=interval, delay=1)):
            if index + thread_count < len(items):
                futures.append(pool.submit(work, items[index + thread_count]))
            results.append(futures.popleft().result())
            if on_result:
                on_result(item, results[-1])
    return results


def print_notice(text: str) -> None:
    """Print a line to stderr without breaking a progress bar."""
    tqdm.write(text, sys.stderr)
