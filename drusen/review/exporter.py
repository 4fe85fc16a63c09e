"""Keeps the tables and the report up to date while the reviewer works.

Exports run in a child process: a large study's take seconds of Python, which in a thread would
hold the interpreter's lock against every stroke.
"""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from drusen.errors import DrusenError
from drusen.study.export import export_study
from drusen.study.migration import open_study

_DEBOUNCE_SECONDS = 1.0
_RETRY_SECONDS = 10.0
_NICENESS = 10  # Of the export process, so that the server and the browser are scheduled first.


class BackgroundExporter:
    """Exports once at the start, which catches up after a kill, and again after each pause.

    Attributes:
        error: Why the last export failed, or "".
    """

    def __init__(self, directory: Path) -> None:
        self.error = ""
        self._request_count = 1
        self._exported_request_count = 0
        self._is_closing = False
        self._condition = threading.Condition()
        self._directory = directory
        self._thread = threading.Thread(target=self._run_exports, daemon=True)
        self._thread.start()

    @property
    def is_pending(self) -> bool:
        """Whether an edit has not reached the exports yet."""
        return self._exported_request_count < self._request_count

    def request_export(self) -> None:
        """Export when no further request has come for `_DEBOUNCE_SECONDS`."""
        with self._condition:
            self._request_count += 1
            self._condition.notify()

    def close(self) -> None:
        """Stop, without waiting for a pending export. One that has begun is finished."""
        with self._condition:
            self._is_closing = True
            self._condition.notify()
        self._thread.join()

    def _wait_for_pause(self) -> bool:
        """Block until an export is due; False if closed first."""
        with self._condition:
            self._condition.wait_for(lambda: self.is_pending or self._is_closing)
            timeout = _RETRY_SECONDS if self.error else _DEBOUNCE_SECONDS
            while not self._is_closing and self._condition.wait(timeout):
                timeout = _DEBOUNCE_SECONDS
            return not self._is_closing

    def _run_exports(self) -> None:
        context = multiprocessing.get_context("spawn")
        connection = None
        while self._wait_for_pause():
            request_count = self._request_count
            if connection is None:
                connection, child_end = context.Pipe()
                process = context.Process(target=_serve_exports, args=(self._directory, child_end))
                process.start()
                _lower_priority(process.pid)
                child_end.close()
            try:
                connection.send(None)
                self.error = connection.recv()
            except EOFError, OSError:
                connection = None
                self.error = "the export process stopped unexpectedly"
            if not self.error:
                self._exported_request_count = request_count
        if connection:
            connection.close()


def _lower_priority(pid: int | None) -> None:
    """Called in the parent, so that it also applies to the child's imports."""
    if pid and sys.platform != "win32":
        with suppress(OSError):  # The process has exited, or its niceness is already higher.
            os.setpriority(os.PRIO_PROCESS, pid, _NICENESS)


def _serve_exports(directory: Path, connection: Connection) -> None:
    """Export at each message. The pipe closes when the server ends, even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with open_study(directory) as study, suppress(EOFError, ConnectionError):
        while True:
            connection.recv()
            try:
                export_study(study)
            except DrusenError as error:
                connection.send(str(error))
            else:
                connection.send("")
