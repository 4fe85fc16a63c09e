"""A finished sweep that release 0.1.0 wrote opens in another directory, and is not repeated."""

import shutil
from pathlib import Path

import pytest

import drusen
from drusen.sweeps.jobs import read_job_records
from tests.support import read_rows, run_command, snapshot_directory

ARCHIVE = Path(__file__).with_name("stored") / "finished_sweep_format_1.tar.xz"
ARGUMENTS = (
    "-m",
    "dataset=folder",
    "dataset.root=data",
    "model.preprocessing.field_px=96",
    "model=halt,sfl_paper",
    "dataset.folds=2",
    "dataset.fold=0,1",
    "output_dir=sweep",
)
TABLES = "summary.csv", "ranking.csv", "cross_validation.csv", "paired_differences.csv"


@pytest.fixture
def sweep_directory(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Path("sweep")


def test_jobs_and_checkpoints_open(sweep_directory):
    jobs = read_job_records(sweep_directory)
    assert [job.directory for job in jobs] == [sweep_directory / str(index) for index in range(4)]
    for job in jobs:
        segmenter = drusen.load(job.directory / "checkpoints/best.ckpt")
        assert segmenter.metadata.validation["aupr"] == job.read_metrics()["val/aupr"]
        assert segmenter.predict("data/images/eye0.png").mask.any()


def test_same_command_repeats_no_job_and_writes_the_same_tables(sweep_directory, capsys):
    expected_tables = {name: read_rows(sweep_directory / name) for name in TABLES}
    for name in TABLES:
        (sweep_directory / name).unlink()
    checkpoints = [snapshot_directory(path) for path in sweep_directory.glob("*/checkpoints")]
    run_command("train", *ARGUMENTS)

    assert capsys.readouterr().out.count("already finished") == 4
    assert [snapshot_directory(p) for p in sweep_directory.glob("*/checkpoints")] == checkpoints
    assert {name: read_rows(sweep_directory / name) for name in TABLES} == expected_tables
