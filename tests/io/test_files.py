import errno
from pathlib import Path
from unittest import mock

import pytest

from drusen.errors import DrusenError, WriteError
from drusen.io.locking import lock_directory
from drusen.io.tables import write_csv


def test_a_table_that_is_open_in_excel_is_kept(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text("earlier")
    with (
        mock.patch.object(Path, "replace", side_effect=PermissionError(errno.EACCES, "denied")),
        pytest.raises(WriteError, match=r"results\.csv.*open in another program such as Excel"),
    ):
        write_csv(path, [{"image": "a.png"}])
    assert [(p, p.read_text()) for p in tmp_path.iterdir()] == [(path, "earlier")]


@pytest.mark.filterwarnings("ignore:flock")
def test_a_lock_left_by_another_host_without_flock_names_its_file(tmp_path):
    pytest.importorskip("fcntl")
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "not implemented")):
        with lock_directory(tmp_path):
            pid, _, *rest = (tmp_path / ".lock").read_text().split("\n")
        (tmp_path / ".lock").write_text("\n".join([pid, "another-host", *rest]))
        with pytest.raises(DrusenError, match=r"delete .*\.lock"), lock_directory(tmp_path):
            pass
        (tmp_path / ".lock").unlink()
        with lock_directory(tmp_path):
            pass
