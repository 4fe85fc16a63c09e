"""The Hydra callback that locks a sweep's directory, records its jobs and summarises them."""

import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from drusen.errors import exit_on_error
from drusen.io.files import hash_values, read_json, write_json
from drusen.io.locking import lock_directory
from drusen.runs.directory import SWEEP_RECORD, read_own_record
from drusen.runs.overrides import parse_overrides
from drusen.sweeps.jobs import JOB_RECORDS, SUMMARY_FILE, JobRecord, write_summary

_UNFINISHED = "did not finish"


class SweepCallback(Callback):
    """The multirun hooks run in the launching process, and the job hooks in each job's process.

    Hydra turns an exception in a callback into a warning, so an error here is a `SystemExit`.
    """

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error():
            sweep = _Sweep(config)  # Every rank rejects another run's directory.
            if _is_first_rank():
                sweep.start()

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        _finish_sweep(is_complete=True)

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        record_job_failure(_UNFINISHED)  # Remains if the process is killed.

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        if job_return.status != JobStatus.COMPLETED or not _is_sweep_job():
            return
        sweep_directory, job, stored = _read_current_job()
        if stored and _UNFINISHED in (stored.failure, stored.repeat_failure):
            job.write(sweep_directory)
            write_summary(sweep_directory)


def record_job_failure(message: str) -> None:
    """Record why the current job failed, and update the summary. Does nothing outside a sweep."""
    if not _is_sweep_job():
        return
    sweep_directory, job, stored = _read_current_job()
    if stored and not stored.failure:
        job = stored
        job.repeat_failure = message
    else:
        job.failure = message
    job.write(sweep_directory)
    write_summary(sweep_directory)


def finish_interrupted_sweep() -> None:
    """Summarise the active sweep, if any: Hydra skips `on_multirun_end` when a launcher raises."""
    _finish_sweep(is_complete=False)


class _Sweep:
    """A sweep's directory, which is locked from `start` to `finish`."""

    def __init__(self, config: DictConfig) -> None:
        self.directory = Path(config.hydra.sweep.dir)
        self.report_config = config.get("report")
        # Not sorted: their order determines the jobs' indices.
        self.overrides = [o for o in config.hydra.overrides.task if not o.startswith("output_dir=")]
        # The same overrides with other quotes or `+` prefixes are the same sweep.
        stored = read_json(self.directory / SWEEP_RECORD).get("overrides", [])
        if list(parse_overrides(stored).items()) == list(parse_overrides(self.overrides).items()):
            self.overrides = stored
        self.id = hash_values(config.hydra.job.config_name, self.overrides)
        self.is_repeat = bool(read_own_record(self.directory, SWEEP_RECORD, self.id))
        self.lock = ExitStack()

    def start(self) -> None:
        self.lock.enter_context(lock_directory(self.directory))
        _active_sweeps.append(self)
        if not self.is_repeat:
            shutil.rmtree(self.directory / JOB_RECORDS, ignore_errors=True)
        self._write_record(finished=False)

    def finish(self, is_complete: bool) -> None:
        if not (self.directory / JOB_RECORDS).exists():
            return
        from drusen.sweeps.summary import summarise_jobs  # Imports torch, which `start` avoids.

        jobs = write_summary(self.directory)
        try:
            summarise_jobs(self.directory, jobs, self.report_config if is_complete else None)
        except Exception as error:
            sys.exit(f"Error: the jobs are in {self.directory}, but their report failed: {error}")
        failed = [str(job.index) for job in jobs if job.failure or job.repeat_failure]
        self._write_record(finished=is_complete and not failed)
        location = f"Results are in {self.directory / SUMMARY_FILE}"
        if not is_complete:
            print(f"The sweep was interrupted; run it again to resume. {location}")
        elif failed:
            sys.exit(f"{len(failed)} of {len(jobs)} jobs failed ({', '.join(failed)}). {location}")
        else:
            print(location)

    def _write_record(self, finished: bool) -> None:
        record = {"id": self.id, "overrides": self.overrides, "finished": finished}
        write_json(self.directory / SWEEP_RECORD, record)


# At most one. It cannot be an attribute of the callback, which launchers pickle.
_active_sweeps: list[_Sweep] = []


def _finish_sweep(is_complete: bool) -> None:
    if _active_sweeps:
        sweep = _active_sweeps.pop()
        with sweep.lock, exit_on_error():
            sweep.finish(is_complete)


def _read_current_job() -> tuple[Path, JobRecord, JobRecord | None]:
    """Return the sweep's directory, a new record of the current job, and its stored record."""
    hydra = HydraConfig.get()
    sweep_directory = Path(hydra.runtime.cwd, hydra.sweep.dir)
    settings = parse_overrides(hydra.overrides.task)
    settings.pop("output_dir", None)
    job = JobRecord(hydra.job.num, Path(hydra.runtime.output_dir), settings)
    return sweep_directory, job, JobRecord.read(sweep_directory, job.index)


def _is_sweep_job() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN and _is_first_rank()


def _is_first_rank() -> bool:
    """Slurm, torchrun and a multi-node launch run the whole command once for each rank or node."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "NODE_RANK"))
