"""An output directory belongs to one run or one sweep."""

import os
from pathlib import Path
from typing import Any

from drusen.errors import require
from drusen.io.files import read_json

RUN_RECORD = "run.json"
SWEEP_RECORD = "sweep.json"
SECOND_TEST = "second_test"
BEST_CHECKPOINT = Path("checkpoints/best.ckpt")
LAST_CHECKPOINT = Path("checkpoints/last.ckpt")

_RESULT_PATTERNS = ("checkpoints/*.ckpt", "metrics.json", "*/checkpoints/*.ckpt", "*/metrics.json")
_OUTPUT_NAMES = (
    RUN_RECORD,
    SWEEP_RECORD,
    "checkpoints",
    "metrics.json",
    "splits.csv",
    "summary.csv",
    "per_image.csv",
    "report.md",
    "tensorboard",
    ".hydra",
)


def read_own_record(directory: Path, name: str, run_id: str | None) -> dict[str, Any]:
    """Return the record `name` if its id is `run_id`, or {} if the directory is free to use.

    A `run_id` of None accepts any such record.

    Raises:
        DrusenError: The directory holds another run.
    """
    record = read_json(directory / name)
    if record and run_id in (record.get("id"), None):
        return record
    # A run that failed before its first result, as on a mistyped setting, may be replaced.
    has_results = any(path for pattern in _RESULT_PATTERNS for path in directory.glob(pattern))
    if record and not has_results and not record.get("finished", True):
        return {}
    require(
        not any((directory / output).exists() for output in _OUTPUT_NAMES),
        f"{directory} holds another run, with other settings or data: choose another output_dir",
    )
    return {}


def require_writable(directory: Path) -> None:
    """Hydra creates the directory before any job runs, and would fail with a traceback."""
    candidates = directory, *directory.absolute().parents
    nearest = next(path for path in candidates if os.path.lexists(path))
    require(
        nearest.is_dir() and os.access(nearest, os.W_OK),
        f"cannot write to {directory}: {nearest} is not a writable directory",
    )
