"""Recognises and resumes a run directory of format 1, which release 0.1.0 wrote."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from drusen.data.index import CachedSample
from drusen.io.files import hash_values, read_json
from drusen.io.tables import read_table
from drusen.runs.directory import RUN_RECORD, SECOND_TEST
from drusen.runs.job import Job
from drusen.runs.overrides import parse_overrides, read_stored_overrides

_INCIDENTAL_NAMES = {"output_dir", "resume", "workers", "cache_dir", "enable_progress_bar"}
_SOURCE_TARGETS = {
    "drusen.data.layouts.Adam": "AdamSource",
    "drusen.data.layouts.Drive": "DriveSource",
    "drusen.data.layouts.Folder": "DirectorySource",
    "drusen.data.layouts.Idrid": "IdridSource",
    "drusen.data.layouts.Stare": "StareSource",
    "drusen.data.manifest.Manifest": "ManifestSource",
    "drusen.data.public.Public": "public.PublicSource",
    "drusen.data.synthetic.Synthetic": "SyntheticSource",
}


def read_run_record(run_directory: Path) -> dict[str, Any]:
    """Return `run.json`, with data set configs that `DatasetIndex.from_config` accepts."""
    record = read_json(run_directory / RUN_RECORD)
    if record and "format" not in record:
        for dataset in filter(None, map(record["config"].get, ("dataset", SECOND_TEST))):
            dataset["mask_orientation"] = "auto"
            if source := _SOURCE_TARGETS.get(dataset["_target_"]):
                dataset["_target_"] = f"drusen.data.sources.{source}"
    return record


def is_same_format_1_command(job: Job) -> bool:
    """Return whether the job's directory holds a format 1 training run with the job's overrides.

    That format's id hashed the whole config, so it cannot be computed again.
    """
    record = read_json(job.directory / RUN_RECORD)
    if job.command != "train" or "format" in record or "model" not in record.get("config", {}):
        return False
    stored_overrides = read_stored_overrides(job.directory)
    if stored_overrides is None:
        return False
    stored, current = (
        {k: v for k, v in parse_overrides(o).items() if k.split(".")[-1] not in _INCIDENTAL_NAMES}
        for o in (stored_overrides, job.overrides)
    )
    return stored == current


def has_same_splits(run_directory: Path, samples: Sequence[CachedSample]) -> bool:
    """Return whether the run's `splits.csv` lists the files and the splits of `samples`."""
    path = run_directory / "splits.csv"
    if not path.is_file():
        return False
    columns = ["image_sha256", "mask_sha256", "split"]
    stored = [[row[name] for name in columns] for row in read_table(path, columns).values()]
    return stored == [[e.image_digest, e.mask_digest, s.split] for s, e, _ in samples]


def is_format_1_checkpoint(checkpoint: dict[str, Any]) -> bool:
    """Return whether the checkpoint holds the training state of format 1."""
    return "Schedule" in checkpoint.get("callbacks", {})


def has_same_format_1_data(
    checkpoint: dict[str, Any], path: Path, samples: Sequence[CachedSample]
) -> bool:
    """Return whether the format 1 checkpoint at `path` was trained on `samples`."""
    files = [(entry.image_digest, entry.mask_digest, entry.lesion_px) for _, entry, _ in samples]
    data_id = hash_values(files, [(sample.split, sample.label) for sample, _, _ in samples])
    # `lesion_px` depends on the field of view, which later releases find differently.
    return checkpoint.get("data_id") == data_id or has_same_splits(path.parent.parent, samples)


def migrate_training_state(
    checkpoint: dict[str, Any], steps_per_epoch: int, batches_per_step: int
) -> None:
    """Convert a format 1 checkpoint's averaging, timer and loop states to Lightning's, in place."""
    state = checkpoint["state_dict"]
    online_state = {
        "model." + key.removeprefix("student."): state.pop(key)
        for key in list(state)
        if key.startswith("student.")
    }
    if online_state:
        checkpoint["current_model_state"] = online_state
        checkpoint["averaging_state"] = {"n_averaged": torch.tensor(0)}
    elapsed = checkpoint["callbacks"]["Schedule"]["elapsed"]
    checkpoint["callbacks"] = {"Timer": {"time_elapsed": {"train": elapsed}}}

    # Format 1 resumed from `global_step` alone, and did not keep the loops' counters consistent.
    step = checkpoint["global_step"]
    epoch, epoch_step = divmod(step, steps_per_epoch)
    steps = _make_progress(step, epoch_step, ("ready", "completed"))
    epochs = _make_progress(epoch, epoch)
    for tracker in epochs.values():
        tracker["ready"] = tracker["started"] = epoch + bool(epoch_step)
    batches = _make_progress(step * batches_per_step, epoch_step * batches_per_step)
    zero_grads = _make_progress(step, epoch_step, ("ready", "started", "completed"))
    checkpoint["loops"]["fit_loop"] = {
        "epoch_progress": epochs,
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.batch_progress": batches | {"is_last_batch": False},
        "epoch_loop.manual_optimization.optim_step_progress": steps,
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": steps, "zero_grad": zero_grads}
        },
    }


def _make_progress(
    total: int, current: int, stages: Sequence[str] = ("ready", "started", "processed", "completed")
) -> dict[str, Any]:
    return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}
