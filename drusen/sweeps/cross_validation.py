"""A sweep over folds: the out-of-fold metrics of each group, and their paired differences."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from drusen.io.files import read_json
from drusen.io.tables import write_csv
from drusen.metrics.bootstrap import compute_interval
from drusen.metrics.histogram import METRIC_NAMES
from drusen.metrics.per_image import STATISTICS_FILE, PerImageStatistics
from drusen.report.tables import format_interval, format_markdown
from drusen.runs.directory import RUN_RECORD
from drusen.sweeps.jobs import JobRecord


class _Estimate(NamedTuple):
    """Metrics pooled over `images`, and their values in each bootstrap resample."""

    images: list[str]
    metrics: dict[str, float]
    resamples: dict[str, np.ndarray]

    def subtract(self, other: _Estimate) -> _Estimate:
        return _Estimate(
            self.images,
            {name: self.metrics[name] - other.metrics[name] for name in METRIC_NAMES},
            {name: self.resamples[name] - other.resamples[name] for name in METRIC_NAMES},
        )

    def to_rows(self, **columns: Any) -> Iterator[dict[str, Any]]:
        for name in METRIC_NAMES:
            low, high = compute_interval(self.resamples[name])
            value = self.metrics[name]
            yield columns | {"score": f"test/{name}", "value": value, "low": low, "high": high}


def write_cross_validation(
    directory: Path, groups: Mapping[str, Sequence[JobRecord]], fold_count: int
) -> None:
    """Write and print both tables, for groups of jobs that were each run on `fold_count` folds."""
    estimates: dict[str, _Estimate] = {}
    for name, jobs in groups.items():
        if estimate := _pool_folds(jobs, fold_count):
            estimates[name] = estimate
        else:
            print(f"{name} lacks a fold with masks, and is left out of the cross-validation.")

    first_job = next(iter(groups.values()))[0]
    config = read_json(first_job.directory / RUN_RECORD)["config"]
    folds = f"{fold_count} of {config['dataset']['folds']}"
    rows: list[dict[str, Any]] = []
    for name, estimate in estimates.items():
        rows += estimate.to_rows(settings=name, folds=folds, photographs=len(estimate.images))
    title = f"Out-of-fold metrics, pooled over {folds} folds"
    _write_table(directory / "cross_validation.csv", title, rows)

    rows = []
    for a, b in itertools.combinations(estimates, 2):
        if estimates[a].images == estimates[b].images:
            rows += estimates[a].subtract(estimates[b]).to_rows(settings=a, minus=b)
    _write_table(directory / "paired_differences.csv", "Paired differences", rows)


def _pool_folds(jobs: Sequence[JobRecord], fold_count: int) -> _Estimate | None:
    """Pool each seed's folds, and average over the seeds that have every fold."""
    paths_by_seed: dict[str, list[Path]] = {}
    for job in jobs:
        if (path := job.directory / STATISTICS_FILE).exists():
            paths_by_seed.setdefault(job.settings.get("seed", ""), []).append(path)
    replicates = [
        PerImageStatistics.load(paths)
        for paths in paths_by_seed.values()
        if len(paths) == fold_count
    ]
    if not replicates:
        return None
    metrics = [statistics.compute_pooled_metrics() for statistics in replicates]
    resamples = [statistics.bootstrap_metrics() for statistics in replicates]
    return _Estimate(
        replicates[0].image.tolist(),
        {name: float(np.mean([seed[name] for seed in metrics])) for name in METRIC_NAMES},
        {name: np.mean([seed[name] for seed in resamples], axis=0) for name in METRIC_NAMES},
    )


def _write_table(path: Path, title: str, rows: list[dict[str, Any]]) -> None:
    if not rows:
        return
    write_csv(path, rows)
    printed_rows = [
        {key: row[key] for key in row if key not in ("value", "low", "high")}
        | {"value": format_interval(row["value"], row["low"], row["high"])}
        for row in rows
        if row["score"] in ("test/aupr", "test/dice")
    ]
    print(f"{title}, with 95% intervals over patients:\n" + format_markdown(printed_rows))
