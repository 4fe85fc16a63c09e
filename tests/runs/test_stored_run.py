"""A run that release 0.1.0 wrote, stopped by SIGINT at step 24 of 40, opens and resumes.

The archive also holds the run's generated images, and the metrics that the same command gave in
that release without an interruption.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import drusen
from tests.support import load_raw_checkpoint, read_metrics, run_command

ARCHIVE = Path(__file__).with_name("stored") / "stopped_run_format_1.tar.xz"


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    (directory,) = Path("outputs").iterdir()
    return directory


@pytest.mark.parametrize("name", ["best", "last"])
def test_checkpoints_open(run_directory, name):
    segmenter = drusen.load(run_directory / f"checkpoints/{name}.ckpt")
    assert segmenter.metadata.validation["aupr"] == pytest.approx(0.810, abs=1e-3)
    assert segmenter.predict("data/images/eye0.png").mask.any()


@pytest.mark.parametrize("method", ["resume", "same command"])
def test_run_resumes_to_the_uninterrupted_result(run_directory, method, capsys):
    if method == "resume":
        arguments = [f"resume={run_directory / 'checkpoints/last.ckpt'}"]
    else:
        overrides = yaml.safe_load((run_directory / ".hydra/overrides.yaml").read_text())
        arguments = [override.replace("'", "") for override in overrides]
    run_command("train", *arguments)

    assert "Resuming" in capsys.readouterr().out
    assert list(Path("outputs").iterdir()) == [run_directory]
    checkpoint = load_raw_checkpoint(run_directory)
    assert checkpoint["global_step"] == checkpoint["optimizer_states"][0]["state"][0]["step"] == 40
    expected = json.loads(Path("uninterrupted_metrics.json").read_text())
    for key in "val/aupr", "test/aupr":
        assert read_metrics(run_directory)[key] == pytest.approx(expected[key], abs=1e-3)
