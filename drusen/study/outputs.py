"""Write exports without destroying a file that the user created or edited."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock

from drusen.errors import WriteError, require
from drusen.io.discovery import OUTPUT_MARKER
from drusen.io.files import hash_bytes, hash_file, remove_partial_files, write_bytes
from drusen.report.page import INDEX
from drusen.study.parallel import print_notice
from drusen.study.serialization import decode_text, encode_text
from drusen.study.store import STUDY_FILE, Study
from drusen.study.visits import STUDY_FILES

RESULTS = "results.csv"
LESIONS = "lesions.csv"
TRAINING_MANIFEST = "training_manifest.csv"
BACKUP_DIRECTORY = "backup-format-1"
SUBDIRECTORIES = ("masks", "model_masks", "probabilities", "report")
OUTPUT_NAMES = (
    *(STUDY_FILE, RESULTS, LESIONS, TRAINING_MANIFEST, INDEX, *STUDY_FILES),
    *(*SUBDIRECTORIES, "edited", BACKUP_DIRECTORY),
)


@contextmanager
def lock_exports(directory: Path) -> Iterator[None]:
    """Wait until no other process or thread exports or migrates the study."""
    try:
        lock = FileLock(directory / ".export.lock").acquire()
    except OSError as error:
        raise WriteError(f"cannot write to {directory}: {error.strerror}") from None
    with lock:
        yield


def refuse_foreign_files(directory: Path, subdirectories: Sequence[str]) -> None:
    """A directory that is not a study yet may hold the user's own files under our names."""
    for name in subdirectories:
        _refuse_foreign_directory(directory / name)
    for name in (RESULTS, LESIONS, *([INDEX] if "report" in subdirectories else [])):
        require(
            not (directory / name).exists(),
            f"{directory / name} was not written by this command: choose another --out",
        )


def _refuse_foreign_directory(path: Path) -> None:
    require(
        (path / OUTPUT_MARKER).exists() or not any(path.glob("[!.]*")),
        f"{path} holds files that this command did not write: choose another --out",
    )


def remove_leftovers(directory: Path) -> None:
    """Delete the temporary files of a killed run."""
    remove_partial_files(directory)
    for name in SUBDIRECTORIES:
        remove_partial_files(directory / name, recursive=True)


class ExportWriter:
    """Writes files in a study's directory, and records what each was made from. Thread-safe.

    A `source` is any text that changes when the file must be written again.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        self.directory = study.directory
        self._root = str(study.directory)
        rows = study.database.execute("SELECT name, source, checksum, signature FROM exports")
        self._entries = {decode_text(name): tuple(entry) for name, *entry in rows}
        self._unsaved: list[str] = []
        self._lock = threading.Lock()

    def list_names(self) -> list[str]:
        """The files that were exported."""
        return list(self._entries)

    def is_current(self, name: str, source: str) -> bool:
        """Whether the file was made from `source`, and is still as it was written."""
        if not (entry := self._entries.get(name)) or entry[0] != source:
            return False
        signature = self._get_signature(name)
        if signature and signature != entry[2] and self._read_checksum(name) == entry[1]:
            self.record_file(name, source, entry[1])  # Copied, which changes the signature.
            return True
        return bool(signature) and signature == entry[2]

    def is_foreign(self, name: str) -> bool:
        """Whether the file exists, and was never exported."""
        return name not in self._entries and (self.directory / name).exists()

    def is_edited(self, name: str) -> bool:
        """Whether the file exists with content that was not exported."""
        checksum = self._read_checksum(name)
        return bool(checksum) and checksum not in self._get_checksums(name)

    def claim_file(self, name: str, *checksums: str) -> None:
        """Record a file as ours, with either content, since the write that follows may fail."""
        self.record_file(name, "", " ".join(checksums))
        self.save_entries()

    def claim_subdirectory(self, name: str) -> None:
        """Mark a subdirectory, so that its files are never taken for input images."""
        if not (marker := self.directory / name / OUTPUT_MARKER).exists():
            # A copy of the study may have lost the marker, which is a hidden file.
            if not any(exported.startswith(f"{name}/") for exported in self.list_names()):
                _refuse_foreign_directory(marker.parent)
            write_bytes(marker, b"")

    def write_file(self, name: str, content: bytes, source: str = "") -> None:
        """Replace a file atomically, after a backup if the user has edited it."""
        checksum = hash_bytes(content)
        found = self._read_checksum(name)
        if found != checksum:
            if found and found not in self._get_checksums(name):
                self.back_up_file(name)
                found = ""
            if "/" in name:
                self.claim_subdirectory(name.split("/")[0])
            # A new image's mask skips this commit: after a kill, it is found to have this content.
            if found or "/" not in name:
                self.claim_file(name, found, checksum)
            write_bytes(self.directory / name, content)
        self.record_file(name, source, checksum)

    def record_file(self, name: str, source: str, checksum: str | None = None) -> None:
        """Record a file that has been written. `save_entries` stores the record."""
        entry = (
            source,
            self._read_checksum(name) if checksum is None else checksum,
            self._get_signature(name),
        )
        with self._lock:
            if entry != self._entries.get(name):
                self._entries[name] = entry
                self._unsaved.append(name)

    def save_entries(self) -> None:
        """Store the records. If they are lost, the files are merely compared again."""
        with self._lock:
            rows = [(encode_text(name), *self._entries[name]) for name in self._unsaved]
            self.study.database.execute_many("REPLACE INTO exports VALUES (?, ?, ?, ?)", rows)
            self._unsaved.clear()

    def delete_files(self, names: Iterable[str]) -> None:
        """Delete exported files, after a backup of those that the user has edited."""
        self.save_entries()
        names = list(names)
        for name in names:
            path = self.directory / name
            if not name.startswith("report/") and self.is_edited(name):
                self.back_up_file(name)
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise WriteError(f"cannot delete {path}: {error.strerror}") from None
            with suppress(OSError):  # A directory's name may be a patient's.
                for parent in PurePosixPath(name).parents[:-2]:
                    (self.directory / parent).rmdir()
            self._entries.pop(name, None)
        rows = [(encode_text(name),) for name in names]
        self.study.database.execute_many("DELETE FROM exports WHERE name = ?", rows)

    def back_up_file(self, name: str) -> None:
        """Copy a file to `edited/`, unless it is the table that the migration backed up."""
        path = self.directory / name
        content = path.read_bytes()
        backup = self.directory / "edited" / f"{path.stem}-{hash_bytes(content)[:8]}{path.suffix}"
        migrated = self._read_checksum(f"{BACKUP_DIRECTORY}/{name}") if name == RESULTS else ""
        if not (backup.exists() or migrated == hash_bytes(content)):
            write_bytes(backup.with_name(OUTPUT_MARKER), b"")
            write_bytes(backup, content)
            hint = ". To measure a mask, pass it with --masks" if name.startswith("masks/") else ""
            print_notice(f"{path} was edited, and is kept as {backup}{hint}")

    def _get_checksums(self, name: str) -> list[str]:
        """Read from the store too, since another process may have exported the file since."""
        statement = "SELECT checksum FROM exports WHERE name = ?"
        stored = [row[0] for row in self.study.database.execute(statement, encode_text(name))]
        return " ".join([*stored, self._entries.get(name, ("", ""))[1]]).split()

    def _read_checksum(self, name: str) -> str:
        path = self.directory / name
        return hash_file(path) if path.exists() else ""

    def _get_signature(self, name: str) -> str:
        try:
            status = os.stat(f"{self._root}/{name}")  # noqa: PTH116 - a Path for each file is slow
        except OSError:
            return ""
        return f"{status.st_size}:{status.st_mtime_ns}"
