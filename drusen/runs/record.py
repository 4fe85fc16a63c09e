"""A run's lifecycle: its identity, its claim on the output directory, and `run.json`."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from omegaconf import OmegaConf

from drusen.data.index import CachedSample
from drusen.errors import require
from drusen.io.files import hash_values, read_json, write_bytes, write_json
from drusen.io.locking import lock_directory
from drusen.io.tables import write_csv
from drusen.runs.directory import LAST_CHECKPOINT, RUN_RECORD, read_own_record
from drusen.runs.job import Job
from drusen.runs.migration import has_same_splits, is_same_format_1_command
from drusen.version import __version__

RECORD_FORMAT = 2

# The data's files, labels and splits are hashed by content, so only these keys add to them.
_DECISIVE_DATASET_KEYS = (
    "target",
    "window",
    "stride",
    "mask_value",
    "invert_masks",
    "mask_orientation",
)
# Keys that change where, how fast or how visibly a job runs, and not its result.
_INCIDENTAL_KEYS = (
    *("output_dir", "resume", "init", "checkpoint", "logger", "report", "model.training.compile"),
    *("callbacks.lr_monitor", "callbacks.throughput", "callbacks.images"),
    *("trainer.accelerator", "trainer.strategy", "trainer.benchmark", "trainer.profiler"),
    *("trainer.log_every_n_steps", "trainer.enable_progress_bar", "trainer.enable_model_summary"),
)


def compute_data_id(samples: Sequence[CachedSample]) -> str:
    """Hash the samples' image files, mask files, labels and splits."""
    return hash_values(
        [
            (entry.image_digest, entry.mask_digest, has_mask, sample.split, sample.label)
            for sample, entry, has_mask in samples
        ]
    )


def compute_run_id(job: Job, *content_ids: str) -> str:
    """Hash what decides the job's result: the decisive config keys, and `content_ids`."""
    config = _drop_keys(job.config, _INCIDENTAL_KEYS)
    for group in "dataset", "second_test":
        if config.get(group):
            config[group] = {key: config[group].get(key) for key in _DECISIVE_DATASET_KEYS}
    if isinstance(devices := config["trainer"]["devices"], list):
        config["trainer"]["devices"] = len(devices)
    return hash_values(job.command, config, content_ids)


class RunRecord:
    """A job's claim on its directory. Construction writes nothing.

    Args:
        job: The job.
        samples: Its data, for `splits.csv` and its identity.
        *content_ids: The hashes of its other inputs, such as a checkpoint.

    Attributes:
        previous: The record of an earlier attempt at this run, or {}.

    Raises:
        DrusenError: The directory holds another run.
    """

    def __init__(self, job: Job, samples: Sequence[CachedSample], *content_ids: str) -> None:
        self.job = job
        self.samples = samples
        self.data_id = compute_data_id(samples)
        self.run_id = compute_run_id(job, self.data_id, *content_ids)

        stored = read_json(job.directory / RUN_RECORD)
        require(
            stored.get("format", 1) <= RECORD_FORMAT,
            f"{job.directory} is in a newer format, from drusen {stored.get('version')}: "
            "upgrade to open it",
        )
        self._is_same_run = stored.get("id") == self.run_id or (
            is_same_format_1_command(job) and has_same_splits(job.directory, samples)
        )
        # A run that is resumed in its own directory may have new settings.
        accepts_any = self._is_same_run or self.is_resumed_in_place
        self.previous = read_own_record(
            job.directory, RUN_RECORD, None if accepts_any else self.run_id
        )

    @property
    def is_resumed_in_place(self) -> bool:
        """Whether `resume` names a checkpoint of this directory."""
        checkpoint_directory = (self.job.directory / LAST_CHECKPOINT).resolve().parent
        path = self.job.resume_path
        return path is not None and path.resolve().parent == checkpoint_directory

    @property
    def is_finished(self) -> bool:
        """Whether this run's results are already in the directory."""
        return self._is_same_run and bool(self.previous["finished"])

    @contextmanager
    def open(self, is_first_rank: bool = True) -> Iterator[None]:
        """Lock the directory and write the unfinished record. Other ranks do nothing."""
        if not is_first_rank:
            yield
            return
        with lock_directory(self.job.directory):
            self._write_record(finished=False)
            self._write_inputs()
            yield

    def finish(self, score: float, **statistics: Any) -> None:
        """Mark the run as finished. Call this last: a finished directory is complete."""
        self._write_record(finished=True, score=score, **statistics)

    def _write_record(self, **status: Any) -> None:
        record = {
            "format": RECORD_FORMAT,
            "id": self.run_id,
            **status,
            "version": __version__,
            "torch": str(torch.__version__),
            "data_id": self.data_id,
            "defaults_accelerator": self.job.defaults_accelerator,
            "choices": self.job.choices,
            "config": self.job.config,
        }
        write_json(self.job.directory / RUN_RECORD, record)

    def _write_inputs(self) -> None:
        job = self.job
        if not (job.directory / LAST_CHECKPOINT.parent).exists():  # Logs of a failed start.
            shutil.rmtree(job.directory / "tensorboard", ignore_errors=True)
        # Hydra would write these before another run's directory could be refused.
        for name, text in (
            ("config", OmegaConf.to_yaml(job.config)),
            ("overrides", OmegaConf.to_yaml(job.overrides)),
            ("hydra", job.hydra_yaml),
        ):
            write_bytes(job.directory / ".hydra" / f"{name}.yaml", text.encode())
        rows = (
            {
                "image": sample.name,
                "patient": sample.patient_or_name,
                "split": sample.split or "test",
                "image_sha256": entry.image_digest,
                "mask_sha256": entry.mask_digest,
            }
            for sample, entry, _ in self.samples
        )
        write_csv(job.directory / "splits.csv", rows)


def _drop_keys(config: Mapping[str, Any], keys: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """Return a copy of the nested `config` without the dotted `keys`."""
    return {
        key: _drop_keys(value, keys, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in config.items()
        if f"{prefix}{key}" not in keys
    }
