"""The record of each job of a sweep, and `summary.csv`.

Jobs may run in other processes or on other machines, so each has its own file, `.jobs/N.json`.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from drusen.io.files import read_json, write_json
from drusen.io.tables import write_csv

JOB_RECORDS = ".jobs"
SUMMARY_FILE = "summary.csv"


@dataclass
class JobRecord:
    """The status of one job.

    Attributes:
        index: Hydra's job number.
        directory: Its run directory.
        settings: Its overrides, by key.
        failure: Why it has no results; empty if it has.
        repeat_failure: Why a repetition failed, as on changed data. The earlier results are kept.
    """

    index: int
    directory: Path
    settings: dict[str, str]
    failure: str = ""
    repeat_failure: str = ""

    @classmethod
    def read(cls, sweep_directory: Path, index: int) -> JobRecord | None:
        """Read the record of job `index`, if it has started."""
        stored = read_json(sweep_directory / JOB_RECORDS / f"{index}.json")
        if not stored:
            return None
        directory = sweep_directory / stored["folder"]
        # Release 0.1 stored an absolute path, which is wrong once the sweep is moved or copied.
        if Path(stored["folder"]).is_absolute() and (sweep_directory / directory.name).is_dir():
            directory = sweep_directory / directory.name
        repeat_failure = stored.get("repeat_failure", "")
        return cls(index, directory, stored["settings"], stored["failure"], repeat_failure)

    def write(self, sweep_directory: Path) -> None:
        """Write the record atomically."""
        stored = {
            "job": self.index,
            "folder": os.path.relpath(self.directory, sweep_directory),
            "settings": self.settings,
            "failure": self.failure,
            "repeat_failure": self.repeat_failure,
        }
        write_json(sweep_directory / JOB_RECORDS / f"{self.index}.json", stored)

    def read_metrics(self) -> dict[str, float]:
        """Read the job's `metrics.json`; a failed job has no metrics."""
        return {} if self.failure else read_json(self.directory / "metrics.json")


def read_job_records(sweep_directory: Path) -> list[JobRecord]:
    """Read the records of all jobs that have started, in order of index."""
    paths = (sweep_directory / JOB_RECORDS).glob("[0-9]*.json")
    indices = sorted(int(path.stem) for path in paths)
    return [job for index in indices if (job := JobRecord.read(sweep_directory, index))]


def write_summary(sweep_directory: Path) -> list[JobRecord]:
    """Write `summary.csv` from the job records, and return them."""
    jobs = read_job_records(sweep_directory)
    rows = (
        {"job": job.index, **job.settings, "status": "failed" if job.failure else "ok"}
        | {"message": job.failure, **job.read_metrics()}
        for job in jobs
    )
    write_csv(sweep_directory / SUMMARY_FILE, rows)
    return jobs
