"""Time and memory measurements that the benchmarks share."""

import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from drusen.allocator import reuse_freed_memory

reuse_freed_memory()  # As the commands do; it benefits the peers equally.


def measure_seconds(function, repeats=5, warm_up=True):
    """Return the median wall-clock time of a call, and its result."""
    times = []
    for _ in range(repeats + warm_up):
        start = time.perf_counter()
        result = function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:]), result


def measure_peak_gigabytes(*arguments):
    """Return the peak resident memory of a new Python process with `arguments` (Linux)."""
    # A child's peak starts from its parent's, so a small intermediate process starts it.
    launcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = sys.executable, "-c", launcher, sys.executable, *map(str, arguments)
    return int(subprocess.check_output(command)) * 1024 / 1e9


def describe_processor():
    """Return the CPU's name (Linux), its instruction set, and torch's threads and version."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(names, platform.machine())}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )
