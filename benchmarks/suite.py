"""`make bench`: every CPU benchmark, each in its own process.

Those that need real images run only with `--data`. For the GPU, run `python -m benchmarks.gpu`.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.timing import describe_processor

# Each module's arguments, in which DATA stands for the directory of `--data`.
BENCHMARKS = {
    "unet_peer": ["DATA/idrid"],
    "peers": [],
    "walk": [],
    "sfl": [],
    "batch": [],
    "loading": ["DATA/idrid"],
    "registration": ["DATA"],
    "change": ["DATA", "--timing"],
    "review_latency": ["DATA/idrid"],
}
_OPT_IN = {"unet_peer"}  # Trains for 45 minutes. `peers` then uses its checkpoints.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", choices=BENCHMARKS, help="by default all but unet_peer")
    add("--data", type=Path, help="holds idrid/, deepdrid/ and the other public data sets")
    options = parser.parse_args()
    print(describe_processor())
    failed = []
    for name in options.names or [name for name in BENCHMARKS if name not in _OPT_IN]:
        arguments = BENCHMARKS[name]
        if not options.data and any(argument.startswith("DATA") for argument in arguments):
            print(f"\n## {name}: skipped without --data")
            continue
        arguments = [argument.replace("DATA", str(options.data)) for argument in arguments]
        print(f"\n## python -m benchmarks.{name} {' '.join(arguments)}\n", flush=True)
        start_time = time.perf_counter()
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
            failed.append(name)
        print(f"({time.perf_counter() - start_time:.0f} s)")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
