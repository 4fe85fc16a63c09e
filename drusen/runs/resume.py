"""Finds and checks the checkpoint that a run continues from."""

from pathlib import Path
from typing import Any

from drusen.callbacks import AtomicCheckpointIO
from drusen.errors import require
from drusen.io.files import write_bytes
from drusen.models.checkpoint import CheckpointMetadata, read_checkpoint
from drusen.runs import migration
from drusen.runs.directory import BEST_CHECKPOINT, LAST_CHECKPOINT
from drusen.runs.job import Job
from drusen.runs.record import RunRecord


class RunCheckpointIO(AtomicCheckpointIO):
    """Adds what a resumed run must share to each checkpoint, and migrates older ones on loading."""

    def __init__(self, record: RunRecord, steps_per_epoch: int) -> None:
        self.invariants = {"data_id": record.data_id, "optimizer": _get_optimizer(record.job)}
        self.steps_per_epoch = steps_per_epoch
        self.batches_per_step = record.job.config["trainer"]["accumulate_grad_batches"]
        early_stopping = (record.job.config.get("callbacks") or {}).get("early_stopping") or {}
        self.patience = early_stopping.get("patience")

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        super().save_checkpoint(checkpoint | self.invariants, path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(path)
        if migration.is_format_1_checkpoint(checkpoint):
            migration.migrate_training_state(
                checkpoint, self.steps_per_epoch, self.batches_per_step
            )
        # `EarlyStopping` would restore its `patience` too, in place of a newly configured one.
        for key, state in checkpoint.get("callbacks", {}).items():
            if key.startswith("EarlyStopping") and self.patience:
                state["patience"] = self.patience
        return checkpoint


def find_architecture_checkpoint(job: Job) -> Path | None:
    """Return the resumed checkpoint, if it is known before the data is read.

    The model is then built from it, since a later release may have other defaults, or other
    bundled weights behind `init`.
    """
    last_path = job.directory / LAST_CHECKPOINT
    if job.resume_path is None and last_path.exists() and migration.is_same_format_1_command(job):
        return last_path
    return job.resume_path


def find_resume_checkpoint(record: RunRecord) -> Path | None:
    """Return the checkpoint to continue from, after checking that it had the run's data."""
    path = record.job.resume_path
    last_path = record.job.directory / LAST_CHECKPOINT
    # An earlier attempt in this directory is further on than the checkpoint that it resumed.
    if record.previous and last_path.exists() and not record.is_resumed_in_place:
        path = last_path
    if path is None:
        return None
    _, checkpoint = read_checkpoint(path)
    advice = "give that run's settings, or start a new run from its weights with init=FILE"
    require(
        _has_same_data(checkpoint, path, record),
        f"resume: {path} was trained on other images, masks or splits: {advice}",
    )
    optimizer = checkpoint.get("optimizer")
    require(
        optimizer in (None, _get_optimizer(record.job)),
        f"resume: {path} holds the state of another optimizer, {optimizer}: {advice}",
    )
    return path


def copy_best_checkpoint(
    resume_path: Path, record: RunRecord, metadata: CheckpointMetadata
) -> None:
    """When a run continues in another directory, copy its `best.ckpt` there."""
    source = resume_path.with_name(BEST_CHECKPOINT.name)
    destination = record.job.directory / BEST_CHECKPOINT
    if destination.exists() or not source.exists():
        return
    best_metadata, checkpoint = read_checkpoint(source)
    if best_metadata.has_same_model(metadata) and _has_same_data(checkpoint, source, record):
        write_bytes(destination, source.read_bytes())


def _get_optimizer(job: Job) -> str | None:
    return (job.config.get("optimizer") or {}).get("_target_")


def _has_same_data(checkpoint: dict[str, Any], path: Path, record: RunRecord) -> bool:
    if migration.is_format_1_checkpoint(checkpoint):
        return migration.has_same_format_1_data(checkpoint, path, record.samples)
    return bool(checkpoint.get("data_id") == record.data_id)
