"""Every GPU benchmark beside its peer: training, `drusen-predict`, the walk and SFL's solver.

Each row runs in its own process with a timeout, so one that fails loses no other. The tables are
printed at the end. Without a GPU it does nothing, unless `--device cpu` is given.
"""

import argparse
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.timing import describe_processor, measure_seconds
from drusen.report.tables import format_markdown

ROOT = Path(__file__).resolve().parents[1]


def measure_training(options):
    from benchmarks.time_to_target import compare_training

    overrides = [f"model.pretrained={options.pretrained}", *options.override]
    if options.idrid:
        overrides = ["dataset=idrid", f"dataset.root='{options.idrid}'", *overrides]
    yield from compare_training(
        overrides, options.device, options.target, options.seconds, options.seeds, options.sides
    )


def measure_predict(options):
    checkouts = {"this checkout": ROOT}
    if options.baseline:
        checkouts["baseline"] = options.baseline.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "images")
        paths = write_jpegs(directory, options.images, options.idrid)
        rates = []
        for name, checkout in checkouts.items():
            total = time_predict(checkout, directory, options.device)
            single = time_predict(checkout, paths[0], options.device)
            marginal = (len(paths) - 1) / (total - single) if total > single else math.nan
            rates.append((len(paths) / total, marginal))
            yield {
                "code": name,
                "images": len(paths),
                "seconds": total,
                "one image, s": single,
                "images a second": rates[-1][0],
                "beyond start-up": rates[-1][1],
            }
    if options.baseline:
        overall, marginal = (ours / theirs for ours, theirs in zip(*rates, strict=True))
        yield {"code": "speed-up", "images a second": overall, "beyond start-up": marginal}


def write_jpegs(directory, count, idrid):
    """Write IDRiD's 12-megapixel JPEGs in rotation, or else a generated one, all distinct."""
    from benchmarks import batch

    directory.mkdir()
    if idrid:
        sources = sorted(idrid.rglob("*.jpg"))
    else:
        sources = [batch.write_image(directory.with_name("source.jpg"), batch.LARGE)]
    paths = [directory / f"image{index}.jpg" for index in range(count)]
    for index, (path, source) in enumerate(zip(paths, itertools.cycle(sources))):
        content = source.read_bytes()
        comment_segment = b"\xff\xfe\x00\x0a" + b"%08d" % index  # Changes the content hash.
        path.write_bytes(content[:-2] + comment_segment + content[-2:])
    return paths


def time_predict(checkout, source, device):
    python_path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = "-m", "drusen.predict", source, "--out", output_directory, "--device", device
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": python_path},
            check=True,
        )
        return time.perf_counter() - start_time


def measure_walk(options):
    from benchmarks.walk import WalkProblem, compare_with_csr

    for height, width in (605, 700), (1072, 1280):
        size = round(height * options.scale), round(width * options.scale)
        yield from compare_with_csr(WalkProblem(*size, options.device))


def measure_sfl(options):
    from benchmarks.sfl import build_graph, make_patches, solve_with_drusen
    from benchmarks.walk import make_row

    def time_solver(count, device, with_graph):
        patches = make_patches(count, device)
        graph = None if with_graph else build_graph(patches)
        return measure_seconds(lambda: solve_with_drusen(patches, graph), 3)[0]

    count = round(20000 * options.scale)
    for name, with_graph in ("with its graph", True), ("given its graph", False):
        seconds, cpu_seconds = (time_solver(count, d, with_graph) for d in (options.device, "cpu"))
        yield make_row(f"SFL's solver {name}, {count:,} patches", seconds, "the CPU", cpu_seconds)


BENCHMARKS = {
    "walk": measure_walk,
    "sfl": measure_sfl,
    "predict": measure_predict,
    "training": measure_training,
}


def run_in_subprocess(name, timeout):
    """Run one benchmark, and format the rows that it wrote before it ended."""
    start_time = time.perf_counter()
    with tempfile.NamedTemporaryFile("r") as rows_file:
        arguments = *sys.argv[1:], "--rows", name, "--rows-file", rows_file.name
        command = sys.executable, "-m", "benchmarks.gpu", *arguments
        with subprocess.Popen(command, start_new_session=True) as process:
            try:
                status = "failed" if process.wait(timeout) else "finished"
            except subprocess.TimeoutExpired:
                status = "timed out"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # With its DataLoader workers.
        rows = [json.loads(line) for line in rows_file]
    heading = f"{name}: {status} after {time.perf_counter() - start_time:.0f} s\n"
    return heading + (format_markdown(rows) if rows else ""), status == "finished"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--timeout", type=float, default=300, help="seconds for each row")
    add("--idrid", type=Path, help="holds A. Segmentation (default: generated images)")
    add = parser.add_argument_group("training").add_argument
    add("--pretrained", default="true", help="true, false, or ResNet-18's safetensors file")
    add("--target", type=float, default=0.87, help="the validation AUPR to reach")
    add("--seconds", type=int, nargs="+", default=[10, 40], help="the time limits to try")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--sides", nargs="+", choices=["drusen", "peer"], default=["drusen", "peer"])
    add("--override", nargs="+", default=[], metavar="KEY=VALUE", help="for drusen-train")
    add = parser.add_argument_group("predict").add_argument
    add("--images", type=int, default=120, help="at least 2")
    add("--baseline", type=Path, help="a checkout of the code to compare with")
    add = parser.add_argument_group("walk and sfl").add_argument
    add("--scale", type=float, default=1.0, help="the factor on the grids' sides and the patches")
    parser.add_argument("--rows-file", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    options = parse_options()
    if options.rows_file:
        with options.rows_file.open("w") as file:
            for row in BENCHMARKS[options.rows[0]](options):
                print(json.dumps(row), file=file, flush=True)
    elif options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
    else:
        results = [run_in_subprocess(name, options.timeout) for name in options.rows]
        gpu = torch.cuda.get_device_name() if options.device == "cuda" else "No GPU"
        print(f"\n{gpu}; {describe_processor()}; data: {'IDRiD' if options.idrid else 'generated'}")
        print("", *(table for table, _ in results), sep="\n")
        sys.exit(not all(is_finished for _, is_finished in results))


if __name__ == "__main__":
    main()
