"""The tables and figures of a paper's experiment, from the run directories of its jobs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from drusen.data.index import DatasetIndex
from drusen.inference.segmenter import Segmenter
from drusen.io.files import write_bytes
from drusen.io.tables import write_csv
from drusen.metrics.bootstrap import compute_interval, draw_resample_counts
from drusen.metrics.histogram import METRIC_NAMES
from drusen.metrics.per_image import STATISTICS_FILE, PerImageStatistics
from drusen.preprocessing.resample import resize
from drusen.report import figures
from drusen.report.tables import format_interval, format_markdown
from drusen.runs.directory import BEST_CHECKPOINT, SECOND_TEST
from drusen.runs.messages import DEMONSTRATION_NOTE
from drusen.runs.migration import read_run_record

_PREFACE = """The paper's masks were never published, so these are not its figures: they are its
protocol, run on the images and masks named below. Lesions are so rare that the empty mask has a
high accuracy; read Dice and AUPR first. Intervals are 95%, from resampling patients."""

# For each test set: its config key, its config group, its subdirectory in a run, its file prefix.
_TEST_SETS = (
    ("dataset", "dataset", "", ""),
    (SECOND_TEST, f"dataset@{SECOND_TEST}", SECOND_TEST, f"{SECOND_TEST}_"),
)
_PANEL_QUANTILES = 0.3, 0.6, 0.9  # Of the lesion area.


def write_comparison(
    directory: Path, run_directories: Mapping[str, Path], report_config: Mapping[str, str]
) -> None:
    """Write `report.md`, and the CSV tables and figures of each test set.

    Args:
        directory: The sweep's directory.
        run_directories: By method name.
        report_config: The experiment's `report` node: `title`, and the `main` method.
    """
    records = {name: read_run_record(run) for name, run in run_directories.items()}
    first_record = next(iter(records.values()))
    text = f"# {report_config['title']}\n\n{_PREFACE}\n"
    for key, group, subdirectory, prefix in _TEST_SETS:
        statistics = {
            name: PerImageStatistics.load([path])
            for name, run in run_directories.items()
            if (path := run / subdirectory / STATISTICS_FILE).exists()
        }
        if not statistics:
            continue
        index = DatasetIndex.from_config(first_record["config"][key], key)
        first = next(iter(statistics.values()))
        target = index.target.replace("_", " ").capitalize()
        source = first_record["choices"][group]
        text += f"\n## {target} in {len(first.image)} test images of {source}\n\n"
        if index.source.demonstration:
            text += f"{DEMONSTRATION_NOTE}\n\n"
        text += _write_tables(
            directory, prefix, statistics | {"empty mask": first.with_empty_masks()}
        )
        curves = {name: method.compute_curves() for name, method in statistics.items()}
        figures.plot_roc_curves(directory / f"{prefix}roc.png", curves)
        panels = _render_panels(index, first, run_directories, report_config["main"])
        figures.plot_panels(directory / f"{prefix}panels.png", panels)
        text += f"\n![ROC and PR curves]({prefix}roc.png)\n\n![Panels]({prefix}panels.png)\n"
    costs = [
        {"method": name, "steps": record["steps"], "training seconds": record["training_seconds"]}
        for name, record in records.items()
    ]
    text += f"\n## Training\n\n{format_markdown(costs)}"
    write_bytes(directory / "report.md", text.encode())
    print(f"The experiment's tables and figures are in {directory / 'report.md'}")


def _write_tables(
    directory: Path, prefix: str, statistics_by_method: Mapping[str, PerImageStatistics]
) -> str:
    """Write both CSV files, and return their content as Markdown."""
    rows: list[dict[str, Any]] = []
    image_rows: list[dict[str, Any]] = []
    for method, statistics in statistics_by_method.items():
        image_metrics = statistics.compute_per_image_metrics()
        image_rows += [
            {"image": image, "method": method} | metrics
            for image, metrics in zip(statistics.image.tolist(), image_metrics, strict=True)
        ]
        pooled = statistics.compute_pooled_metrics()
        pooled_resamples = statistics.bootstrap_metrics()
        resample_counts = draw_resample_counts(statistics.patient)
        for name in METRIC_NAMES:
            mean = _bootstrap_mean([metrics[name] for metrics in image_metrics], resample_counts)
            estimates = {"photographs": mean, "pixels": (pooled[name], pooled_resamples[name])}
            for unit, (value, resamples) in estimates.items():
                low, high = compute_interval(resamples)
                row = {"method": method, "over": unit, "score": name}
                rows.append(row | {"value": value, "low": low, "high": high})
    write_csv(directory / f"{prefix}scores.csv", rows)
    write_csv(directory / f"{prefix}per_photograph.csv", image_rows)

    image_rows.sort(key=lambda row: row["image"])
    return (
        f"### Means over images\n\n{_format_estimates(rows, 'photographs')}\n"
        f"### Pooled over pixels\n\n{_format_estimates(rows, 'pixels')}\n"
        f"### Each image\n\n{format_markdown(image_rows)}"
    )


def _format_estimates(rows: Sequence[Mapping[str, Any]], unit: str) -> str:
    """Pivot the rows of `scores.csv` that are over `unit` into one line per method."""
    lines: dict[str, dict[str, str]] = {}
    for row in rows:
        if row["over"] == unit:
            line = lines.setdefault(row["method"], {"method": row["method"]})
            line[row["score"]] = format_interval(row["value"], row["low"], row["high"])
    return format_markdown(list(lines.values()))


def _bootstrap_mean(values: list[float], resample_counts: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mean over images, and that of each resample. A NaN value is excluded."""
    filled = np.nan_to_num(values)
    is_measured = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        resamples = (resample_counts @ filled) / (resample_counts @ is_measured)
        return float(filled.sum() / is_measured.sum()), resamples


def _render_panels(
    index: DatasetIndex,
    statistics: PerImageStatistics,
    run_directories: Mapping[str, Path],
    main_method: str,
) -> dict[str, dict[str, np.ndarray]]:
    """Predict three images, selected by their lesion area and not by any result."""
    segmenters = {
        name: Segmenter.load(run / BEST_CHECKPOINT) for name, run in run_directories.items()
    }
    main_method = main_method if main_method in segmenters else next(iter(segmenters))
    order = np.argsort(statistics.histogram[:, 1].sum(axis=1), kind="stable")
    names = [statistics.image[order[int(q * len(order))]] for q in _PANEL_QUANTILES]
    samples = {sample.name: sample for sample in index.samples}
    rows = {}
    for name in dict.fromkeys(names):
        panels = {}
        for method in dict.fromkeys([main_method, *segmenters]):
            segmenter = segmenters[method]
            (cached,) = index.cache_samples([samples[name]], segmenter.metadata.preprocessing)
            preprocessed = cached.entry.load_preprocessed()
            prediction = segmenter.predict_preprocessed(preprocessed)
            if method == main_method:
                # Only the field of view: the border of an image may show the patient's name.
                image = preprocessed.image * preprocessed.fov_mask[..., None]
                box = preprocessed.fov.box
                panels["target"] = cached.entry.load_mask()
                panels[f"{method}: posterior"] = prediction.probability
            panels[method] = prediction.mask
        rows[str(name)] = {"image": image} | {
            title: resize(panel[box].astype(np.float32), image.shape)
            for title, panel in panels.items()
        }
    return rows
