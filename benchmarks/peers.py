"""Each feature beside its peer on the CPU, with the same threads and precision.

Ours and the peer alternate, and the speed-up's range is over those repeats. Each feature runs in
its own process, whose peak memory is read before each row's peer runs.
"""

import argparse
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

import drusen
from benchmarks import batch
from benchmarks.timing import measure_seconds
from benchmarks.walk import WalkProblem
from drusen.report.tables import format_markdown


def measure_after_idle(function):
    """Each library's threads spin for a while after their work, and would slow the other's."""
    time.sleep(0.3)
    return measure_seconds(function, 1, warm_up=False)[0]


def compare(name, ours, peer_name="", peer=None, repeats=3):
    ours()
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    times = np.array([[measure_after_idle(f) for f in (ours, peer) if f] for _ in range(repeats)])
    row = {"benchmark": name, "ours, s": statistics.median(times[:, 0]), "peak, GB": gigabytes}
    if peer:
        low, median, high = np.percentile(times[:, 1] / times[:, 0], [0, 50, 100])
        row |= {"peer": peer_name, "speed-up": f"{median:.1f} ({low:.1f} to {high:.1f})"}
    return row


def measure_start_up():
    for arguments in ("-c", "import drusen"), ("-m", "drusen.predict", "--help"):
        run = partial(subprocess.check_output, [sys.executable, *arguments])
        yield compare(" ".join(arguments[1:]), run, repeats=5) | {"peak, GB": None}


def measure_walk(height, width):
    from skimage.segmentation import random_walker

    problem = WalkProblem(height, width)
    name = f"walk, forward and backward, {width}×{height}"
    run = problem.run_forward_backward
    yield compare(name, run, "torch CSR under autograd", problem.run_csr_autograd)
    yield compare(name, run, "torch CSR with an adjoint", problem.run_csr_adjoint)
    # It solves for labelled pixels, not for a restart; one label in ten is equally well posed.
    labels = np.random.default_rng(0).choice(3, (height, width), p=(0.9, 0.05, 0.05))
    image = problem.seed[0, 0].numpy()
    peer = partial(random_walker, image, labels, 10, "cg_j", 1e-4, return_full_prob=True)
    yield compare(f"walk, forward, {width}×{height}", problem.run_forward, "scikit-image", peer)


def measure_metrics(height, width, image_count=27):
    from sklearn.metrics import average_precision_score, roc_auc_score

    from drusen.metrics.pixel import PixelMetrics

    torch.manual_seed(0)
    target = torch.rand(height, width) < 0.01
    probability = torch.sigmoid(2 * torch.randn(height, width) + 5 * target - 5)
    fov_mask = torch.ones_like(target)
    arrays = target.flatten().numpy(), probability.flatten().numpy()

    def compute_metrics(count):
        metrics = PixelMetrics()
        for _ in range(count):
            metrics.update(probability, target, fov_mask)
        return metrics.compute()

    # Pooled, the peer would need 20 GB and longer sorts; it is timed on one, which favours it.
    yield compare(
        f"pixel metrics, {width}×{height}",
        partial(compute_metrics, 1),
        "scikit-learn",
        lambda: (average_precision_score(*arrays), roc_auc_score(*arrays)),
    )
    yield compare(f"the same, {image_count} maps", partial(compute_metrics, image_count), repeats=1)


def measure_baseline(name):
    with tempfile.TemporaryDirectory() as scratch:
        command = "-m", "drusen.train", f"model={name}", f"output_dir={scratch}"
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        segmenter = drusen.load(f"{scratch}/checkpoints/best.ckpt")
        path = batch.write_image(Path(scratch, "eye.jpg"), batch.SMALL)
        yield compare(f"{name}, 700×605", partial(segmenter.predict, path))


def measure_against_unet(runs):
    """Time from file to mask, with the checkpoints of `benchmarks.unet_peer`."""
    from benchmarks.unet_peer import read_result

    def load_run(name):
        segmenter = drusen.load(runs / name / "checkpoints/best.ckpt")
        return f"{name}, AUPR {read_result(runs / name)['test/aupr']:.3f}", segmenter.predict

    peer_name, peer = load_run("smp_unet")
    with tempfile.TemporaryDirectory() as scratch:
        for width, height in batch.SMALL, batch.LARGE:
            path = batch.write_image(Path(scratch, "eye.jpg"), (width, height))
            for name, ours in map(load_run, ["drw", "drw_896"]):
                title = f"{name}, {width}×{height}"
                yield compare(title, partial(ours, path), peer_name, partial(peer, path))


def print_flop_rates():
    """Compare `drw`'s FLOP/s with those of a large 3×3 convolution."""
    from torch.utils.flop_counter import FlopCounterMode

    from drusen.tasks import DeepRandomWalkTask

    def measure_gigaflops(module, shape, use_bfloat16, is_training):
        x = torch.rand(shape).to(memory_format=torch.channels_last)

        def run_step():
            with (
                torch.autocast("cpu", torch.bfloat16, use_bfloat16),
                torch.set_grad_enabled(is_training),
            ):
                y = module.train(is_training)(x)
            return y.sum().backward() if is_training else y

        with FlopCounterMode(display=False) as counter:
            run_step()
        return counter.get_total_flops() / measure_seconds(run_step)[0] / 1e9

    model = DeepRandomWalkTask(pretrained=False).model
    convolution = torch.nn.Conv2d(256, 256, 3, padding=1).to(memory_format=torch.channels_last)
    for name, shape, use_bfloat16, is_training in (
        ("training", (8, 3, 128, 128), torch.cpu._is_avx512_bf16_supported(), True),
        ("prediction", (1, 3, 1072, 1280), False, False),
    ):
        ours = measure_gigaflops(model, shape, use_bfloat16, is_training)
        peak = measure_gigaflops(convolution, (4, 256, 64, 64), use_bfloat16, False)
        print(f"drw's {name}: {ours:.0f} GFLOP/s, {ours / peak:.0%} of a convolution's {peak:.0f}")


def collect_rows(measure, *arguments):
    return list(measure(*arguments))


def main(runs, scale):
    def scale_size(*size):
        return [round(length * scale) for length in size]

    features = [
        (measure_start_up,),
        (measure_walk, *scale_size(605, 700)),
        (measure_walk, *scale_size(1072, 1280)),
        (measure_metrics, *scale_size(2848, 4288)),
        *((measure_baseline, name) for name in ("halt", "liu", "zheng")),
    ]
    if runs.exists():
        features.append((measure_against_unet, runs))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = [row for feature in features for row in pool.submit(collect_rows, *feature).result()]
    print(format_markdown(rows))
    print_flop_rates()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=Path, default=Path("outputs/unet_peer"), help="from benchmarks.unet_peer")
    add("--scale", type=float, default=1.0, help="the factor on the grids' sides")
    main(**vars(parser.parse_args()))
