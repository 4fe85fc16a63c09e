"""A killed process, a full disk and a directory in use."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from drusen.io.locking import lock_directory
from tests.study.helpers import (
    get_column,
    read_csv,
    read_mask_area,
    run_predict,
    run_refused,
    write_image,
    write_images,
)
from tests.support import ROOT, snapshot_directory


def test_a_killed_batch_ends_as_an_uninterrupted_one():
    for index, path in enumerate(write_images("photos", 60)):
        if index % 10 == 3:
            path.write_bytes(path.read_bytes()[: index * 7])
    before = snapshot_directory(Path("photos"))
    script = "from tests.study.helpers import run_predict; run_predict('photos', out='killed')"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as process:
        while len(list(Path("killed/masks").glob("*.png"))) < 20:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    assert 0 < len(read_csv("killed/results.csv")) < 60
    assert all(map(read_mask_area, Path("killed/masks").glob("*.png")))
    rows = run_predict("photos", out="killed", status=1)
    assert rows == run_predict("photos", out="whole", status=1)
    assert read_csv("killed/lesions.csv") == read_csv("whole/lesions.csv")
    assert get_column(rows, "status").count("error") == 6
    assert snapshot_directory(Path("photos")) == before
    assert not [*Path("killed").rglob("*.partial"), *Path("killed").glob("edited")]


@pytest.mark.parametrize("write_count", [0, 2, 4, 7])
def test_a_full_disk_stops_the_batch_and_loses_nothing(monkeypatch, write_count):
    first, second = write_images(".", 2)
    finished = run_predict(first)
    remaining = iter(range(write_count))

    def sync_until_full(descriptor):
        if next(remaining, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_until_full)
        assert "No space left" in run_refused(second)
    assert read_csv()[0] == finished["1.png"]
    assert not list(Path("out").rglob("*.partial"))
    rows = run_predict(second)
    assert [read_mask_area(Path("out", mask)) for mask in get_column(rows, "mask")] == [4, 8]
    assert not Path("out/edited").exists()


def test_a_directory_in_use_or_not_writable():
    path = write_image("a.png", 1)
    with lock_directory(Path("out")):
        assert "in use" in run_refused(path)
    assert "cannot write" in run_refused(path, out=path / "out")
