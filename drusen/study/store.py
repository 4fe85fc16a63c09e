"""The records of a study, with their blobs, lesions and history, in study.sqlite."""

import csv
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np

from drusen.allocator import pause_garbage_collection
from drusen.errors import DrusenError
from drusen.grading.grade import LESION_COLUMNS
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.study.analysis import ImageAnalysis
from drusen.study.database import Database
from drusen.study.record import COLUMN_PREFIX, ImageRecord
from drusen.study.serialization import (
    RECORD_COLUMNS,
    decode_mask,
    decode_probability,
    decode_record,
    encode_record,
)
from drusen.study.spreadsheet import is_reformatted

STUDY_FILE = "study.sqlite"
_SELECT_RECORDS = f"SELECT id, {', '.join(RECORD_COLUMNS)} FROM images"
_SELECT_VERSIONS = "SELECT id, version FROM images ORDER BY id"
_INSERT_RECORD = (
    f"INSERT INTO images ({', '.join(RECORD_COLUMNS)}) "
    f"VALUES ({', '.join('?' * len(RECORD_COLUMNS))}) RETURNING id"
)
_UPDATE_RECORD = f"UPDATE images SET {' = ?, '.join(RECORD_COLUMNS)} = ? WHERE id = ?"
_TEXT_LESION_COLUMNS = ("size_class", "subfield")


class ImageNotFoundError(DrusenError):
    """The image is not in the study, or has been removed."""


class RevisionConflictError(DrusenError):
    """The image has changed since the caller read its record."""


class Study:
    """An open study. Threads may share one, and processes may each open their own."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self.directory = path.parent
        self.database = Database(path, create)
        self._cache: dict[int, ImageRecord] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file."""
        self.database.close()

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Make several saves atomic, and pay for one commit."""
        try:
            with self.database.begin_transaction():
                yield
        except BaseException:
            self._cache.clear()  # It may hold versions that were rolled back.
            raise

    def list_records(self) -> list[ImageRecord]:
        """Every record, in the order of addition. Only those that changed are decoded again."""
        with self.database.begin_transaction(read_only=True), pause_garbage_collection():
            if not self._cache:
                return list(
                    map(self._decode_row, self.database.execute(f"{_SELECT_RECORDS} ORDER BY id"))
                )
            records = []
            for image_id, version in self.database.execute(_SELECT_VERSIONS):
                cached = self._cache.get(image_id)
                is_current = cached is not None and cached.version == version
                records.append(cached if cached and is_current else self.get_record(image_id))
            return records

    def get_record(self, image_id: int) -> ImageRecord:
        """The current record of one image."""
        rows = self.database.execute(f"{_SELECT_RECORDS} WHERE id = ?", image_id)
        if not rows:
            raise ImageNotFoundError(f"image {image_id} is not in the study")
        return self._decode_row(rows[0])

    def add_record(self, record: ImageRecord) -> ImageRecord:
        """Store a new image; return its record with the id."""
        with self.begin_transaction():
            ((image_id,),) = self.database.execute(_INSERT_RECORD, *encode_record(record))
            return self.save_record(replace(record, id=image_id))

    def save_record(self, record: ImageRecord, author: str = "", action: str = "") -> ImageRecord:
        """Store a changed record atomically. With an `action`, the history gets an event.

        Raises:
            RevisionConflictError: Another save came between the read of `record` and this one.
        """
        with self.begin_transaction():
            stored = self.get_record(record.id)
            if stored.version != record.version:
                raise RevisionConflictError(f"{record.image} was changed elsewhere: reload it")
            saved = replace(
                record,
                version=record.version + 1,
                revision=record.revision + bool(action),
                row_id=record.compute_row_id(),
                unsaved_blobs={},
                unsaved_lesions=None,
            )
            self.database.execute(_UPDATE_RECORD, *encode_record(saved), saved.id)
            self._save_content(stored, record)
            if saved.has_row:
                self.add_row_version(saved, saved.row_id, saved.get_exported_values())
            if action:
                self.database.execute(
                    "INSERT INTO history VALUES (?, ?, ?, ?, ?, ?)",
                    saved.id,
                    saved.revision,
                    get_timestamp(),
                    _replace_surrogates(author),
                    _replace_surrogates(action),
                    json.dumps(_list_changes(stored, saved)),
                )
            self._cache[saved.id] = saved
        return saved

    def update_record(
        self,
        image_id: int,
        change: Callable[[ImageRecord], ImageRecord],
        author: str = "",
        action: str = "",
        expected_revision: int | None = None,
    ) -> ImageRecord:
        """Save `change(record)`. It runs outside the write lock, and again after a conflict."""
        while True:
            record = self.get_record(image_id)
            if expected_revision not in (None, record.revision):
                raise RevisionConflictError(
                    f"{record.image} was changed elsewhere (revision {record.revision}, "
                    f"expected {expected_revision}): reload it"
                )
            try:
                changed = change(record)
                return record if changed is record else self.save_record(changed, author, action)
            except RevisionConflictError:
                if self.get_record(image_id).version == record.version:
                    raise

    def remove_records(self, records: Iterable[ImageRecord]) -> None:
        """Delete images with their masks, lesions and history."""
        rows = [(record.id,) for record in records]
        self.database.execute_many("DELETE FROM images WHERE id = ?", rows)

    def read_blob(self, record: ImageRecord, digest: str | None) -> bytes | None:
        """The content of one of `record`'s digests."""
        if digest is None:
            return None
        if digest in record.unsaved_blobs:
            return self.decompress(record.unsaved_blobs[digest])
        statement = "SELECT content FROM blobs WHERE image_id = ? AND digest = ?"
        if rows := self.database.execute(statement, record.id, digest):
            return self.decompress(rows[0][0])
        if self.get_record(record.id).version != record.version:
            raise RevisionConflictError(f"{record.image} was changed elsewhere: reload it")
        raise self.database.make_corruption_error(f"a blob of {record.image} is missing")

    def decompress(self, content: bytes) -> bytes:
        """Stored content, verified by zlib's checksum."""
        try:
            return zlib.decompress(content)
        except zlib.error as error:
            raise self.database.make_corruption_error(error) from None

    def read_mask(self, record: ImageRecord) -> np.ndarray | None:
        """The measured mask: the corrected one, else the model's."""
        content = self.read_blob(record, record.mask_hash)
        return decode_mask(content) if content else None

    def read_model_mask(self, record: ImageRecord) -> np.ndarray | None:
        """The model's own mask, whether or not it was corrected."""
        content = self.read_blob(record, record.model.mask if record.model else None)
        return decode_mask(content) if content else None

    def read_probability(self, record: ImageRecord) -> np.ndarray | None:
        """The model's uint8 probability map over the field of view's box, at the working scale."""
        content = self.read_blob(record, record.model.probability if record.model else None)
        return decode_probability(content) if content else None

    def read_editor_state(self, record: ImageRecord) -> bytes | None:
        """What the review page saved with the corrected mask."""
        return self.read_blob(record, record.correction.editor_state if record.correction else None)

    def read_analysis(self, record: ImageRecord) -> ImageAnalysis | None:
        """The analysis that goes with the measured mask."""
        segmentation = record.segmentation
        if not (segmentation and (content := self.read_blob(record, segmentation.analysis))):
            return None
        analysis = ImageAnalysis.from_dict(json.loads(content))
        return replace(analysis, mask_source=segmentation.source)

    def read_fov(self, record: ImageRecord) -> FieldOfView | None:
        """The field of view. An ungradable image has one if its retina could be isolated."""
        content = self.read_blob(record, record.segmentation.fov if record.segmentation else None)
        return FieldOfView.from_dict(json.loads(content)) if content else None

    def read_lesions(self, record: ImageRecord) -> list[dict[str, Any]]:
        """The image's lesions by `LESION_COLUMNS`, with the precision of lesions.csv."""
        rows = self.database.execute("SELECT lines FROM lesions WHERE image_id = ?", record.id)
        if not (rows and record.has_measures):
            return []
        lines = self.decompress(rows[0][0]).decode().splitlines()
        return [
            {
                column: (cell if column in _TEXT_LESION_COLUMNS else float(cell)) if cell else None
                for column, cell in lesion.items()
            }
            for lesion in csv.DictReader(lines, LESION_COLUMNS)
        ]

    def read_snapshot(self) -> tuple[list[ImageRecord], dict[int, bytes]]:
        """The records that have a row and, of the same instant, their compressed lesion lines."""
        with self.database.begin_transaction(read_only=True):
            records = [record for record in self.list_records() if record.has_row]
            return records, dict(self.database.execute("SELECT image_id, lines FROM lesions"))

    def read_history(self, image_id: int) -> list[dict[str, Any]]:
        """Who changed what and when, oldest first."""
        rows = self.database.execute(
            "SELECT time, author, action, changes FROM history "
            "WHERE image_id = ? ORDER BY revision",
            image_id,
        )
        return [
            {"time": time, "author": author, "action": action, "changes": json.loads(changes)}
            for time, author, action, changes in rows
        ]

    def add_row_version(self, record: ImageRecord, row_id: str, values: dict[str, Any]) -> None:
        """Remember the editable `values` with which a row is exported under `row_id`."""
        self.database.execute(
            "INSERT OR IGNORE INTO row_versions VALUES (?, ?, ?, ?)",
            record.id,
            row_id,
            _replace_surrogates(record.image).strip(),  # As the table is read back.
            json.dumps(values),
        )

    def find_row_versions(self, row_id: str, image: str) -> list[tuple[int, dict[str, Any]]]:
        """Each image that was exported with these two cells, and its editable values then."""
        statement = "SELECT image_id, cells FROM row_versions WHERE row_id = ? AND image = ?"
        rows = self.database.execute(statement, row_id, image)
        if row_id and not rows:  # A spreadsheet may have rewritten the `image` cell.
            statement = "SELECT image_id, cells, image FROM row_versions WHERE row_id = ?"
            versions = self.database.execute(statement, row_id)
            rows = [one[:2] for one in versions if is_reformatted(one[2], image)]
        return [(image_id, json.loads(cells)) for image_id, cells in rows]

    def register_supplied_files(self, fingerprints: Sequence[str]) -> list[int]:
        """The id of each manifest or mask file. A file that was used earlier has a lower id."""
        insert = "INSERT OR IGNORE INTO supplied_files (fingerprint) VALUES (?)"
        self.database.execute_many(insert, [(fingerprint,) for fingerprint in fingerprints])
        ids = dict(self.database.execute("SELECT fingerprint, id FROM supplied_files"))
        return [ids[fingerprint] for fingerprint in fingerprints]

    def has_supplied_file(self, fingerprint: str) -> bool:
        """Whether an earlier run used this manifest or mask."""
        statement = "SELECT 1 FROM supplied_files WHERE fingerprint = ?"
        return bool(self.database.execute(statement, fingerprint))

    def get_last_supplied_file_id(self) -> int:
        """The highest id that `register_supplied_files` has returned, or 0."""
        return int(self.database.execute("SELECT max(id) FROM supplied_files")[0][0] or 0)

    def get_setting(self, name: str) -> Any:
        """A value that belongs to the whole study, or None."""
        rows = self.database.execute("SELECT value FROM settings WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_setting(self, name: str, value: Any) -> None:
        """Store a JSON value. An unchanged one costs no write."""
        if value != self.get_setting(name):
            self.database.execute("REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value))

    def _decode_row(self, row: Sequence[Any]) -> ImageRecord:
        try:
            record = self._cache[row[0]] = decode_record(*row)
        except (ValueError, KeyError, TypeError) as error:
            raise self.database.make_corruption_error(f"image {row[0]}: {error}") from None
        return record

    def _save_content(self, stored: ImageRecord, record: ImageRecord) -> None:
        old_digests = set(stored.iterate_blob_digests())
        new_digests = set(record.iterate_blob_digests())
        self.database.execute_many(
            "INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)",
            [
                (record.id, key, data)
                for key, data in record.unsaved_blobs.items()
                if key in new_digests
            ],
        )
        self.database.execute_many(
            "DELETE FROM blobs WHERE image_id = ? AND digest = ?",
            [(record.id, digest) for digest in old_digests - new_digests],
        )
        if record.unsaved_lesions is not None:
            lines = zlib.compress(record.unsaved_lesions, 1)
            self.database.execute("REPLACE INTO lesions VALUES (?, ?)", record.id, lines)


def get_timestamp() -> str:
    """The current time in UTC, as ISO 8601."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _replace_surrogates(text: str) -> str:
    """A file name that is not UTF-8, as the exported tables show it."""
    return text.encode(errors="backslashreplace").decode()


def _list_changes(old: ImageRecord, new: ImageRecord) -> dict[str, list[Any]]:
    before = _get_audited_values(old)
    after = _get_audited_values(new)
    return {
        name.removeprefix(COLUMN_PREFIX): [before.get(name), after.get(name)]
        for name in before | after
        if before.get(name) != after.get(name)
    }


def _get_audited_values(record: ImageRecord) -> dict[str, Any]:
    return {
        **record.get_supplied_cells(),
        "path": record.location,
        "model_id": record.model.provenance.get("model_id") if record.model else None,
        "mask_source": record.segmentation.source if record.segmentation else None,
        "area_px": record.result.get("area_px"),
        "review_status": record.review.status,
    }
