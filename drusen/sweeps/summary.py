"""Groups a sweep's jobs by their settings, and ranks the groups."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from drusen.io.tables import write_csv
from drusen.metrics.histogram import METRIC_NAMES
from drusen.report.tables import format_markdown
from drusen.sweeps.cross_validation import write_cross_validation
from drusen.sweeps.jobs import JobRecord

_FOLD_KEY = "dataset.fold"
_REPLICATE_KEYS = "seed", _FOLD_KEY  # Jobs that differ only in these form one group.


def summarise_jobs(
    directory: Path, jobs: Sequence[JobRecord], report_config: Mapping[str, str] | None
) -> None:
    """Print and write the ranking, any cross-validation, and an experiment's report."""
    groups = _group_jobs(jobs)
    if not groups:
        return
    _write_ranking(directory, groups)
    if len(folds := {job.settings.get(_FOLD_KEY) for job in jobs}) > 1:
        write_cross_validation(directory, groups, len(folds))
    if report_config:
        from drusen.sweeps.comparison import write_comparison  # Imports matplotlib.

        run_directories = {
            _format_method_name(name, job, members): job.directory
            for name, members in groups.items()
            for job in members
        }
        write_comparison(directory, run_directories, report_config)


def _find_varied_keys(keys: Iterable[str], jobs: Sequence[JobRecord]) -> list[str]:
    return [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]


def _format_method_name(group_name: str, job: JobRecord, members: Sequence[JobRecord]) -> str:
    """Append the seed and fold that distinguish `job` from the other members of its group."""
    keys = _find_varied_keys(_REPLICATE_KEYS, members)
    words = [group_name, *(f"{key}={job.settings[key]}" for key in keys)]
    return " ".join(words).replace("model=", "")


def _group_jobs(jobs: Sequence[JobRecord]) -> dict[str, list[JobRecord]]:
    """Group the finished jobs by the varied settings other than seed and fold."""
    keys = dict.fromkeys(key for job in jobs for key in job.settings if key not in _REPLICATE_KEYS)
    varied_keys = _find_varied_keys(keys, jobs) or [key for key in keys if key == "model"]
    groups: dict[str, list[JobRecord]] = {}
    for job in jobs:
        if not job.failure:
            name = " ".join(f"{key}={job.settings.get(key)}" for key in varied_keys)
            groups.setdefault(name or "all jobs", []).append(job)
    return groups


def _write_ranking(directory: Path, groups: Mapping[str, Sequence[JobRecord]]) -> None:
    metrics_by_group = {name: [job.read_metrics() for job in jobs] for name, jobs in groups.items()}
    measured = {key for group in metrics_by_group.values() for metrics in group for key in metrics}
    if "val/image_auroc" in measured and "val/aupr" not in measured:
        printed_keys = ["val/image_auroc", "test/image_auroc", "test/mask_auroc"]
    else:
        printed_keys = ["val/aupr", "test/aupr", "test/dice"]
    monitor = printed_keys[0]
    keys = dict.fromkeys([monitor, *(f"test/{name}" for name in METRIC_NAMES), *printed_keys])

    rows = []
    for name, group in metrics_by_group.items():
        row: dict[str, Any] = {"settings": name, "jobs": len(group)}
        for key in keys:
            values = [metrics[key] for metrics in group if key in metrics]
            row[key] = float(np.mean(values)) if values else math.nan
            row[f"{key} sd"] = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
        rows.append(row)
    rows.sort(key=lambda row: -np.nan_to_num(row[monitor]))
    write_csv(directory / "ranking.csv", rows)

    table = [
        {"settings": row["settings"], "jobs": row["jobs"]}
        | {key: _format_mean(row[key], row[f"{key} sd"]) for key in printed_keys}
        for row in rows
    ]
    print(f"\nMean ± standard deviation, ranked by {monitor}:\n" + format_markdown(table))


def _format_mean(mean: float, standard_deviation: float) -> float | str:
    return mean if math.isnan(standard_deviation) else f"{mean:.3f} ± {standard_deviation:.3f}"
