"""The SQLite file of a study: its schema, its transactions and its errors."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drusen.errors import DrusenError, WriteError

FORMAT_VERSION = 2  # Format 1 was a directory of JSON records.
_APPLICATION_ID = 0x44525553
_BUSY_TIMEOUT_S = 120
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE images (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    version INTEGER NOT NULL,
    location TEXT NOT NULL,
    label TEXT NOT NULL,
    content_hash TEXT,
    metadata TEXT NOT NULL, -- JSON: what the user supplied
    result TEXT NOT NULL,   -- JSON: the measured cells
    state TEXT NOT NULL     -- JSON: the segmentations, the review and the rest
);
CREATE INDEX image_versions ON images (id, version); -- Lists changes without reading the JSON.
CREATE TABLE lesions (
    image_id INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE,
    lines BLOB NOT NULL     -- zlib: CSV lines, which the export copies without formatting a number
);
CREATE TABLE blobs (
    image_id INTEGER NOT NULL REFERENCES images ON DELETE CASCADE,
    digest TEXT NOT NULL,
    content BLOB NOT NULL,  -- zlib: a mask, a probability map or an analysis
    PRIMARY KEY (image_id, digest)
);
CREATE TABLE history (
    image_id INTEGER NOT NULL REFERENCES images ON DELETE CASCADE,
    revision INTEGER NOT NULL,
    time TEXT NOT NULL,
    author TEXT NOT NULL,
    action TEXT NOT NULL,
    changes TEXT NOT NULL,  -- JSON: the old and the new value of each field
    PRIMARY KEY (image_id, revision)
);
-- Each state of a row's editable cells: the base against which an edited results.csv is merged.
CREATE TABLE row_versions (
    image_id INTEGER NOT NULL REFERENCES images ON DELETE CASCADE,
    row_id TEXT NOT NULL,
    image TEXT NOT NULL,
    cells TEXT NOT NULL,
    PRIMARY KEY (image_id, row_id, image)
);
CREATE INDEX row_versions_by_row_id ON row_versions (row_id, image);
-- Manifests and masks, numbered in the order of their first use.
CREATE TABLE supplied_files (id INTEGER PRIMARY KEY, fingerprint TEXT NOT NULL UNIQUE);
-- The files that were exported: from what, and with what content.
CREATE TABLE exports (
    name TEXT PRIMARY KEY, source TEXT NOT NULL, checksum TEXT NOT NULL, signature TEXT NOT NULL
);
-- Thumbnails, registrations and comparisons of visits, and their outcome for each patient.
CREATE TABLE visit_cache (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE patient_results (key TEXT PRIMARY KEY, value TEXT NOT NULL);
"""


class StoreError(WriteError):
    """study.sqlite cannot be read or written. Like any `WriteError`, it stops a batch."""


class Database:
    """One connection, which threads share.

    It uses SQLite's rollback journal: unlike the write-ahead log, that works on network drives,
    and leaves every committed change in the one file.
    """

    def __init__(self, path: Path, create: bool = False) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self._translate_errors():
            self._connection = sqlite3.connect(
                path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
        try:
            with self._translate_errors():
                # secure_delete: a removed image leaves nothing in the file's free pages.
                self._connection.executescript(
                    "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;"
                    + (f"BEGIN; {_SCHEMA} COMMIT;" if create else "")
                )
            self._check_format()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the connection."""
        with self._lock:
            self._connection.close()

    def execute(self, statement: str, *parameters: Any) -> list[Any]:
        """Run one statement and fetch all its rows, so that no read lock outlasts the call."""
        with self._lock, self._translate_errors():
            return self._connection.execute(statement, parameters).fetchall()

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        """Run one statement for each of `rows`, in one transaction."""
        if rows := list(rows):
            with self.begin_transaction(), self._translate_errors():
                self._connection.executemany(statement, rows)

    @contextmanager
    def begin_transaction(self, read_only: bool = False) -> Iterator[None]:
        """Commit at the end, or roll back on an exception. A nested call joins the outer one."""
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            try:
                self.execute("BEGIN" if read_only else "BEGIN IMMEDIATE")
                yield
                self.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self.execute("ROLLBACK")

    def make_corruption_error(self, cause: object) -> StoreError:
        """The error for a file that cannot be trusted."""
        return StoreError(
            f"{self.path} is corrupt ({cause}). Restore it from a backup, or measure into a new "
            "--out with --manifest results.csv, and --masks for the masks that you corrected"
        )

    def _check_format(self) -> None:
        ((application_id,),) = self.execute("PRAGMA application_id")
        if application_id != _APPLICATION_ID:
            raise self.make_corruption_error("it is empty, or not a study")
        ((version,),) = self.execute("PRAGMA user_version")
        if version != FORMAT_VERSION:
            raise DrusenError(
                f"{self.path} has format {version}, but this version of drusen reads format "
                f"{FORMAT_VERSION}: upgrade drusen"
            )
        with self.begin_transaction(read_only=True):
            ((page_count,),) = self.execute("PRAGMA page_count")
            ((page_size,),) = self.execute("PRAGMA page_size")
            # SQLite itself pads a truncated last page with zeros.
            if self.path.stat().st_size < page_count * page_size:
                raise self.make_corruption_error("it is truncated")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise StoreError(f"cannot write {self.path}: {error}") from None
        except sqlite3.DatabaseError as error:
            if type(error) is not sqlite3.DatabaseError:  # A violated constraint is a bug.
                raise
            raise self.make_corruption_error(error) from None
