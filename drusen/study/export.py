"""Derive the tables, the image files and the report from the store."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from drusen.allocator import pause_garbage_collection
from drusen.errors import DrusenError, WriteError, format_list
from drusen.io.files import hash_file
from drusen.io.tables import MissingHeaderError, add_bom, encode_rows
from drusen.report import page
from drusen.study.columns import (
    LESION_KEY_COLUMNS,
    LESION_TABLE_COLUMNS,
    RESULT_COLUMNS,
    TRAINING_COLUMNS,
)
from drusen.study.database import StoreError
from drusen.study.identity import is_source_intact
from drusen.study.image_files import (
    export_image_files,
    get_picture_name,
    list_image_files,
    list_stale_files,
)
from drusen.study.manifest import locate_rows, parse_manifest, read_manifest_cells
from drusen.study.merge import RowMatch, match_exported_rows, merge_rows
from drusen.study.outputs import LESIONS, RESULTS, TRAINING_MANIFEST, ExportWriter, lock_exports
from drusen.study.parallel import print_notice, run_in_threads
from drusen.study.record import ImageRecord
from drusen.study.store import ImageNotFoundError, RevisionConflictError, Study
from drusen.study.visit_store import compare_visits
from drusen.study.visits import write_study_tables

Row = dict[str, Any]


def list_entries(study: Study) -> list[tuple[Row, str | None, int]]:
    """Each image's row, view and id, as the page takes them."""
    records = [record for record in study.list_records() if record.has_row]
    return _make_entries(study, records, [record.to_row() for record in records])


def list_changes(study: Study) -> list[Row]:
    """The rows of changes.csv as last exported, each with its `view`."""
    return list(study.get_setting("changes") or [])


def import_edited_table(study: Study) -> dict[int, str]:
    """Merge a results.csv that was edited in place; return the refused rows by image id."""
    with lock_exports(study.directory):
        return _import_edited_table(ExportWriter(study))


def export_study(study: Study, is_final: bool = True) -> None:
    """Bring every export up to date.

    Args:
        is_final: False writes only results.csv, lesions.csv and the page, for a batch in progress.

    Raises:
        DrusenError: A file could not be written, or results.csv has an invalid edit. The store is
            unaffected.
    """
    with lock_exports(study.directory):
        writer = ExportWriter(study)
        try:
            _Exporter(writer).write_exports(is_final)
        finally:
            writer.save_entries()


class _Exporter:
    """One export, of one snapshot. A table that cannot be written does not stop the others."""

    def __init__(self, writer: ExportWriter) -> None:
        self.writer = writer
        self.study = writer.study
        self.has_report = page.has_report(writer.directory)
        self._errors: list[WriteError] = []

    def write_exports(self, is_final: bool) -> None:
        """Write the image files first, so that a table never names one that is missing."""
        self._import_edits()
        if is_final:
            compare_visits(self.study)
            self._write_image_files(self.study.list_records())
            self._import_edits()  # Those two steps can take minutes.
        with pause_garbage_collection():
            changes = list_changes(self.study)
            self._write_tables(changes, is_final)
            if is_final:
                self._delete_unused_files(changes)
        if self._errors:
            raise WriteError(f"{self._errors[0]}. The results are safe in the study")

    def _write_tables(self, changes: Sequence[Row], is_final: bool) -> None:
        records, lesions = self.study.read_snapshot()
        rows = [record.to_row() for record in records]
        user_columns = self.study.get_setting("user_columns") or []
        extra_columns = (name for record in records for name in record.metadata.extra_columns)
        columns = list(dict.fromkeys([*RESULT_COLUMNS, *user_columns, *extra_columns]))
        lesion_table = self._encode_lesions(records, rows, lesions)
        # Hashing and writing the largest table release the GIL, so they overlap the other tables.
        with ThreadPoolExecutor(1) as pool:
            lesions_written = pool.submit(self._write_file, LESIONS, lesion_table)
            self.write_table(RESULTS, columns, rows)
            if is_final:
                self._write_training_manifest(records, rows)
                headers = {
                    RESULTS: columns,
                    LESIONS: LESION_TABLE_COLUMNS,
                    TRAINING_MANIFEST: TRAINING_COLUMNS,
                }
                write_study_tables(self.write_table, self.write_text, rows, changes, headers)
            self._write_index(records, rows, changes)
            lesions_written.result()

    def write_table(
        self, name: str, columns: Sequence[str], rows: Iterable[Row | Sequence[Any]]
    ) -> None:
        """Write a CSV file from dicts, or from sequences in the order of `columns`."""
        lines = (list(map(row.get, columns)) if isinstance(row, dict) else row for row in rows)
        self._write_file(name, add_bom(encode_rows([columns, *lines])))

    def write_text(self, name: str, text: str) -> None:
        """Write a UTF-8 file."""
        self._write_file(name, text.encode(errors="backslashreplace"))

    def _import_edits(self) -> None:
        for message in _import_edited_table(self.writer).values():
            print_notice(f"error: {message}")

    def _write_file(self, name: str, content: bytes) -> None:
        if not self._is_writable(name):
            return
        try:
            self.writer.write_file(name, content)
        except StoreError:
            raise
        except WriteError as error:
            self._errors.append(error)

    def _is_writable(self, name: str) -> bool:
        if is_foreign := self.writer.is_foreign(name):
            path = self.writer.directory / name
            print_notice(f"{path} was not written by this command: rename it to get that export")
        return not is_foreign

    def _write_image_files(self, records: Sequence[ImageRecord]) -> None:
        def export_files(record: ImageRecord) -> None:
            # Whoever changed the record since the snapshot exports it again.
            with suppress(RevisionConflictError, ImageNotFoundError):
                export_image_files(self.writer, record, self.has_report)

        stale = [one for one in records if list_stale_files(self.writer, one, self.has_report)]
        run_in_threads(export_files, stale, "Exporting")

    def _delete_unused_files(self, changes: Sequence[Row]) -> None:
        views = filter(None, (change["view"] for change in changes))
        used = {name for view in views for name in (view, get_picture_name(view))}
        for name in used.difference(self.writer.list_names()):
            self.writer.record_file(name, "", "")
        for record in self.study.list_records():
            used.update(list_image_files(record, has_report=True))
        names = self.writer.list_names()
        self.writer.delete_files(name for name in names if "/" in name and name not in used)

    def _encode_lesions(
        self, records: Sequence[ImageRecord], rows: Sequence[Row], lesions: Mapping[int, bytes]
    ) -> bytes:
        parts = [encode_rows([LESION_TABLE_COLUMNS])]
        for record, row in zip(records, rows, strict=True):
            if not (record.has_measures and record.id in lesions):
                continue
            if lines := self.study.decompress(lesions[record.id]):
                key = encode_rows([list(map(row.get, LESION_KEY_COLUMNS))]).removesuffix(b"\r\n")
                parts += key, b",", lines[:-1].replace(b"\n", b"\n" + key + b","), b"\n"
        return add_bom(b"".join(parts))

    def _write_training_manifest(self, records: Sequence[ImageRecord], rows: Sequence[Row]) -> None:
        directory = self.writer.directory.resolve()
        table = []
        missing = []
        for record, row in zip(records, rows, strict=True):
            if record.review.status != "accepted" or not row["mask"]:
                continue
            if record.is_replaced or not is_source_intact(record):
                missing.append(record.image)
                continue
            image = record.location
            with suppress(ValueError):  # On Windows, two drives have no relative path.
                image = os.path.relpath(image, directory)
            table.append(row | {"image": image, "drusen": int(bool(row["area_px"]))})
        if missing:
            print_notice(
                f"{TRAINING_MANIFEST} omits images that have moved: {format_list(missing)}"
            )
        self.write_table(TRAINING_MANIFEST, TRAINING_COLUMNS, table)

    def _write_index(
        self, records: Sequence[ImageRecord], rows: Sequence[Row], changes: Sequence[Row]
    ) -> None:
        if self.has_report and self._is_writable(page.INDEX):
            if page.INDEX not in self.writer.list_names():
                self.writer.claim_file(page.INDEX)
            entries = _make_entries(self.study, records, rows)
            page.write_index(self.writer.directory, entries, changes)
        elif not self.writer.is_foreign(page.INDEX):  # Without report/, it would be outdated.
            (self.writer.directory / page.INDEX).unlink(missing_ok=True)


def _make_entries(
    study: Study, records: Sequence[ImageRecord], rows: Sequence[Row]
) -> list[tuple[Row, str | None, int]]:
    has_report = page.has_report(study.directory)
    return [
        (row, record.view if has_report else None, record.id)
        for record, row in zip(records, rows, strict=True)
    ]


def _import_edited_table(writer: ExportWriter) -> dict[int, str]:
    if writer.is_foreign(RESULTS) or not writer.is_edited(RESULTS):
        return {}
    study = writer.study
    path = writer.directory / RESULTS
    checksum = hash_file(path)
    writer.back_up_file(RESULTS)
    try:
        manifest = parse_manifest(path, read_manifest_cells(path))
        matches, others = match_exported_rows(study, manifest)
        if others:  # Their `row_id` was deleted.
            records = {one.location: one for one in study.list_records() if not one.is_replaced}
            for row, location, _ in locate_rows(manifest, others, records):
                matches.append(RowMatch(row, records[location].id))
        errors = merge_rows(study, manifest, matches, file_id=None)
    except MissingHeaderError as error:  # It was emptied or overwritten, so it holds no edits.
        print_notice(f"{error}, so it is written again")
        errors = {}
    except WriteError:
        raise
    except DrusenError as error:
        raise DrusenError(
            f"{error}. Correct {RESULTS}, or delete it to discard its edits"
        ) from None
    writer.record_file(RESULTS, "", checksum)
    writer.save_entries()
    return errors
