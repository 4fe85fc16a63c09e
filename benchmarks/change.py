"""Fit the repeatability limit on some patients, check it on others, and time a pair.

python -m benchmarks.change DATA_DIRECTORY [--checkpoint FILE]
python -m benchmarks.change DATA_DIRECTORY --timing

The fitted constants belong in drusen/study/visits/repeatability.py.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

import drusen
from benchmarks.repeat_pairs import format_rate, list_repeat_pairs
from benchmarks.simulated_growth import GROWTH_KINDS, paint_drusen, simulate_growth
from drusen.errors import UngradableError
from drusen.io.images import read_image
from drusen.study.measurement import get_scale
from drusen.study.metadata import ImageMetadata
from drusen.study.visits import VisitImage, update_visits
from drusen.study.visits.api import analyze_visit, compare_inputs
from drusen.study.visits.repeatability import (
    AREA_FRACTION,
    FLOOR_MM2,
    compute_repeatability_limit,
)

# The area of one druse of 125 µm. A limit fitted on eyes with empty masks would be 0.
MIN_FLOOR_MM2 = 0.012
# The accuracy of the areas of drawn shapes, whose masks have no unconfirmed area.
MIN_AREA_FRACTION = 0.05
# A smaller registration error means that the data set has one photograph twice.
MIN_ERROR_PX = 0.25
MIN_SIMULATED_GRID_FRACTION = 0.8


def compare_simulated_visits(images, inputs, registration, kinds, model, rng):
    """Paint 1 mm² of drusen on both images, and yield a row for each kind of growth."""
    baseline = inputs[0]
    grid = baseline.analysis.fovea, get_scale(baseline.analysis, baseline.metadata)
    thickness = simulate_growth(rng)
    # Each image has a focus and a contrast of its own.
    optics = [(rng.lognormal(0, 0.1), rng.uniform(10, 35)) for _ in images]
    painted = paint_drusen(images[0], thickness["unchanged"], *grid, np.asarray, *optics[0])
    baseline = analyze_visit(painted, ImageMetadata(), model)
    for kind in kinds:
        painted = paint_drusen(
            images[1], thickness[kind], *grid, registration.map_to_fixed, *optics[1]
        )
        yield kind, compare_inputs(baseline, analyze_visit(painted, ImageMetadata(), model)).row


def collect_changes(pairs, pair_count, eye_count, kinds, model):
    """Return `(3, N)` arrays of `get_statistics` for `real` pairs and each simulated kind."""
    rows = defaultdict(list)
    for index, pair in enumerate(pairs):
        if len(rows["real"]) == pair_count:
            break
        images = list(map(read_image, pair.paths))
        try:
            inputs = [analyze_visit(rgb, ImageMetadata(), model) for rgb in images]
            comparison = compare_inputs(*inputs)
            row, registration = comparison.row, comparison.registration
            if row["area_mm2"] is None or registration.error_px < MIN_ERROR_PX:
                continue
            rows["real"].append(row)
            is_suitable = row["common_grid_fraction"] >= MIN_SIMULATED_GRID_FRACTION and inputs[
                0
            ].analysis.get_disc_fovea_distance(ImageMetadata())
            if is_suitable and len(rows["unchanged"]) < eye_count:
                rng = np.random.default_rng(index)
                for kind, row in compare_simulated_visits(
                    images, inputs, registration, kinds, model, rng
                ):
                    rows[kind].append(row)
        except UngradableError:
            continue
    return {kind: np.array(list(map(get_statistics, rows[kind]))).T for kind in ("real", *kinds)}


def get_statistics(row):
    """Return the change and the limit's two inputs. A pair without numbers shows no change."""
    if row["area_mm2"] is None:
        return 0, 0, 0
    area = min(row["baseline_area_mm2"], row["area_mm2"])
    return row["area_change_mm2"], area, row["unconfirmed_area_mm2"]


def compute_limits(statistics, floor, area_fraction):
    return np.array(
        [compute_repeatability_limit(*inputs, floor, area_fraction) for inputs in statistics[1:].T]
    )


def fit_limit(changes):
    """Return the floor, from real pairs, and the area's weight, from simulated drusen."""

    def compute_excess(statistics, floor):
        return np.sqrt((statistics[0] ** 2 - compute_limits(statistics, floor, 0) ** 2).clip(0))

    floor = max(np.percentile(compute_excess(changes["real"], 0), 97.5), MIN_FLOOR_MM2)
    simulated = changes["unchanged"]
    fractions = compute_excess(simulated, floor) / np.maximum(simulated[1], 0.5)
    # Of a dozen eyes, a higher percentile is the one worst reflection, whatever the area.
    return round(floor, 3), round(max(np.percentile(fractions, 90), MIN_AREA_FRACTION), 3)


def print_check(title, changes, floor, area_fraction):
    print(f"\n{title}: FLOOR_MM2 = {floor}, AREA_FRACTION = {area_fraction}")
    print("| pairs | beyond the limit | median change (mm²) | median limit (mm²) |")
    print("| --- | --- | --- | --- |")
    for kind, name in {
        "real": "unchanged eyes",
        "unchanged": "1 mm² of simulated drusen, unchanged",
        "enlarged": "the same, each 25% larger",
        "added": "the same, 25% added as new drusen",
    }.items():
        change, limits = changes[kind][0], compute_limits(changes[kind], floor, area_fraction)
        rate = format_rate((change if kind in ("enlarged", "added") else abs(change)) > limits)
        print(f"| {name} | {rate} | {np.median(change):.3f} | {np.median(limits):.3f} |")


class MemoryStore(dict):
    """A `VisitStore` of the same few images under many identifiers."""

    def __init__(self, images, inputs):
        self.images, self.inputs = images, inputs

    def read_pixels(self, image_id):
        return self.images[image_id % 2]

    def read_masks(self, image_id):
        return self.inputs[image_id % 2].mask, None

    has_cached, get_cached, put_cached = dict.__contains__, dict.get, dict.__setitem__


def print_timing(pairs, model):
    """Time all that `predict` adds for a pair, with its view, apart from decoding and SQLite."""
    pair = next(pair for pair in pairs if pair.min_clarity == 10)
    print("| image width (px) | visits of one eye | seconds a pair | seconds a pair, cached |")
    print("| --- | --- | --- | --- |")
    for width, visit_count in (896, 2), (896, 4), (896, 16), (3500, 2):
        images = list(map(read_image, pair.paths))
        images = [
            cv2.resize(rgb, None, fx=width / rgb.shape[1], fy=width / rgb.shape[1])
            for rgb in images
        ]
        thickness = simulate_growth(np.random.default_rng(0))
        for index, kind in enumerate(("unchanged", "added")):
            centre = np.array(images[index].shape[1::-1]) / 2
            images[index] = paint_drusen(
                images[index], thickness[kind], centre, 14_000 / width, np.asarray
            )
        inputs = [analyze_visit(rgb, ImageMetadata(), model) for rgb in images]
        visits = [
            VisitImage(
                min(index, 1),
                str(index),
                {"image": str(index), "patient": "1", "visit": str(index)},
                inputs[min(index, 1)].analysis,
                ImageMetadata(),
                str(index),
            )
            for index in range(visit_count)
        ]
        timings = []
        for _ in range(3):
            store, seconds = MemoryStore(images, inputs), []
            with tempfile.TemporaryDirectory() as directory:
                for _ in "first", "cached":
                    start = time.perf_counter()
                    changes = update_visits(visits, store, Path(directory)).changes
                    seconds.append((time.perf_counter() - start) / len(changes))
            assert all(row["area_mm2"] for row in changes)
            timings.append(seconds)
        first, cached = np.median(timings, axis=0)
        print(f"| {width} | {visit_count} | {first:.2f} | {cached:.4f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--pairs", type=int, default=40, help="real pairs to fit, and to check")
    parser.add_argument("--eyes", type=int, default=12, help="those that get simulated drusen")
    parser.add_argument("--min-clarity", type=int, default=1, help="DeepDRiD's grade, up to 10")
    parser.add_argument("--timing", action="store_true")
    arguments = parser.parse_args()
    model = drusen.load(arguments.checkpoint)
    pairs = [pair for pair in list_repeat_pairs(arguments.data_directory) if pair.is_sampled]
    if arguments.timing:
        return print_timing(pairs, model)

    pairs = [pair for pair in pairs if pair.min_clarity >= arguments.min_clarity]
    counts = arguments.pairs, arguments.eyes
    fitting = collect_changes(
        [p for p in pairs if p.is_for_tuning], *counts, GROWTH_KINDS[:1], model
    )
    checking = collect_changes(
        [p for p in pairs if not p.is_for_tuning], *counts, GROWTH_KINDS, model
    )
    real_count, simulated_count = (statistics.shape[1] for statistics in fitting.values())
    title = f"Fitted on {real_count} real and {simulated_count} simulated pairs"
    print_check(title, checking, *fit_limit(fitting))
    print_check("In the code", checking, FLOOR_MM2, AREA_FRACTION)


if __name__ == "__main__":
    main()
