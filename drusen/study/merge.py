"""Merge a table's values into the records. Only what the user changed replaces a stored value."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from drusen.errors import format_list, require
from drusen.study.editing import MEASURED_FIELDS, LandmarkError, set_values
from drusen.study.identity import COMMAND_AUTHOR
from drusen.study.manifest import Manifest, ManifestRow
from drusen.study.metadata import SCALE_TOLERANCE
from drusen.study.parallel import print_notice, run_in_threads
from drusen.study.record import COLUMN_PREFIX, LANDMARK_FIELDS, ImageRecord, get_supplied_values
from drusen.study.spreadsheet import is_reformatted, is_scientific_notation
from drusen.study.store import Study

_PATIENT = COLUMN_PREFIX + "patient"
_IDENTIFIER_FIELDS = (_PATIENT, COLUMN_PREFIX + "visit")
_SAVES_PER_TRANSACTION = 500  # A reviewer's edit waits for one transaction at most.


@dataclass(frozen=True)
class RowMatch:
    """A row and its image. `base` has the row's values as they were exported, if it was."""

    row: ManifestRow
    image_id: int
    base: dict[str, Any] | None = None


def match_exported_rows(
    study: Study, manifest: Manifest
) -> tuple[list[RowMatch], list[ManifestRow]]:
    """The rows that this study exported, whatever has become of their paths; and the other rows."""
    matches: dict[int, RowMatch] = {}
    others = []
    with study.database.begin_transaction(read_only=True):
        for row in manifest.rows:
            versions = [] if row.row_id is None else study.find_row_versions(row.row_id, row.image)
            if not versions:
                others.append(row)
                continue
            if len(versions) > 1:  # Identical copies, one of which has taken the other's path.
                versions.sort(key=lambda version: study.get_record(version[0]).image != row.image)
            image_id, base = versions[0]
            first = matches.setdefault(image_id, RowMatch(row, image_id, base)).row
            require(first is row, f"{row.origin}: {row.image} is in {first.origin} too")
    return list(matches.values()), others


def merge_rows(
    study: Study,
    manifest: Manifest,
    matches: Sequence[RowMatch],
    file_id: int | None,
) -> dict[int, str]:
    """Apply the rows; return, by image id, why a row or its landmarks were refused.

    Args:
        file_id: The manifest's id among the supplied files. None for the study's own results.csv,
            in which an edit of a current row is always new.
    """
    records = {record.id: record for record in study.list_records()}
    matches = _restore_identifiers(matches, records)
    merger = _RowMerger(study, manifest, file_id)
    cheap = []
    expensive = []
    for match in matches:
        record = records[match.image_id]
        values, last_supplied = merger.select_changes(record, match)
        if record.result and MEASURED_FIELDS & values.keys():
            expensive.append((match, True))
        elif values or last_supplied != record.last_supplied:
            cheap.append((match, bool(values)))
    columns = study.get_setting("user_columns") or []
    study.set_setting("user_columns", list(dict.fromkeys([*columns, *manifest.user_columns])))
    for start in range(0, len(cheap), _SAVES_PER_TRANSACTION):
        with study.begin_transaction():
            for match, is_change in cheap[start : start + _SAVES_PER_TRANSACTION]:
                merger.save_changes(match, is_change)
    run_in_threads(lambda item: merger.save_changes(*item), expensive, "Remeasuring")
    merger.print_notices()
    change_count = sum(is_change for _, is_change in (*cheap, *expensive))
    if change_count and manifest.is_results_table:
        print_notice(f"Took new values for {change_count} of the images from {manifest.path}")
    return merger.errors


class _RowMerger:
    """Decides which cells of a row are changes, and saves them. Threads share one."""

    def __init__(self, study: Study, manifest: Manifest, file_id: int | None) -> None:
        self.study = study
        self.manifest = manifest
        self.file_id = file_id
        self.errors: dict[int, str] = {}
        self._corrected: set[str] = set()
        self._stale: set[str] = set()

    def select_changes(
        self, record: ImageRecord, match: RowMatch
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The values to set, and the record's `last_supplied` after them."""
        row = match.row
        if match.base is None and not record.content_id.startswith(
            (row.row_id or "").split("-")[0]
        ):
            self.errors[record.id] = f"{row.origin}: the row is of another image at this path"
            return {}, record.last_supplied
        current = record.get_supplied_cells()
        last_supplied = dict(record.last_supplied)
        changes = {}
        scale_source = row.scale_source if match.base is None else "manifest"
        for name, value in self._select_stated_values(record, match).items():
            # Each kind of table has its own memory, so that neither undoes the other's correction.
            key = f"results:{name}" if self.manifest.is_results_table else name
            text = f"{row.row_id}:{value}" if self.manifest.is_results_table else str(value)
            is_stored = _is_same_value(name, current.get(name), value) and (
                name != "um_per_px" or not value or record.metadata.scale_source == scale_source
            )
            previous = last_supplied.get(key, "")
            is_repeat = previous == text or (
                isinstance(value, str) and is_reformatted(previous, text)
            )
            if is_repeat and (self.file_id is not None or row.row_id != record.row_id):
                if not is_stored:
                    self._corrected.add(record.image)
                continue
            last_supplied[key] = text
            if not is_stored:
                changes[name] = value
        is_stale = self.file_id is not None and self.file_id <= record.stale_file_id
        if changes and is_stale and match.base is None:
            self._stale.add(record.image)
            return {}, record.last_supplied
        patient = changes.get(_PATIENT) or ""
        require(
            not is_scientific_notation(patient),
            f"{row.origin}: patient is {patient}, a long ID that a spreadsheet has rounded: "
            "format the column as text, and enter the ID again",
        )
        if "um_per_px" in changes:
            changes["scale_source"] = scale_source
        return changes, last_supplied

    def save_changes(self, match: RowMatch, is_change: bool) -> None:
        """Save one row. If its landmarks are refused, its other values still apply."""

        def apply_row(record: ImageRecord) -> ImageRecord:
            values, last_supplied = self.select_changes(record, match)
            try:
                return set_values(self.study, replace(record, last_supplied=last_supplied), values)
            except LandmarkError as error:
                self.errors[record.id] = f"{match.row.origin}: {error}"
            values = {name: values[name] for name in values if name not in LANDMARK_FIELDS}
            record = replace(record, last_supplied=forget_fields(last_supplied, LANDMARK_FIELDS))
            try:
                return set_values(self.study, record, values)
            except LandmarkError:  # The stored landmarks are refused too.
                return set_values(self.study, record, _drop_measured_fields(values))

        action = f"values from {self.manifest.path.name}" if is_change else ""
        self.study.update_record(match.image_id, apply_row, COMMAND_AUTHOR, action)

    def print_notices(self) -> None:
        """Say which rows were not applied."""
        path = self.manifest.path
        if self._corrected:
            images = format_list(sorted(self._corrected))
            print_notice(f"Later corrections stand over unchanged values in {path}: {images}")
        if self._stale:
            print_notice(describe_stale_file(path, sorted(self._stale)))

    def _select_stated_values(self, record: ImageRecord, match: RowMatch) -> dict[str, Any]:
        """Against a base, the edited cells, with None for a cleared one; else the filled cells."""
        row = match.row
        if (base := match.base) is None:
            values = {
                name: value
                for name, value in row.values.items()
                if value is not None and name not in row.derived_fields
            }
            if not self.manifest.is_results_table:
                return values
            base = record.get_exported_values()
        else:
            values = row.values
        edited = {
            name: value
            for name, value in values.items()
            if not _is_same_value(name, base.get(name), value)
        }
        scales = base.get("um_per_px"), edited.get("um_per_px")
        if all(scales) and _is_rounded_scale(*scales):
            del edited["um_per_px"]
        return edited


def describe_stale_file(path: Path, images: Sequence[str]) -> str:
    """The notice for a manifest or mask that predates the replacement of `images`."""
    return (
        f"{path} was not applied to {format_list(images)}: it was written for the image that was "
        "at that path before. If it is right for the new one, save it again and rerun"
    )


def forget_fields(last_supplied: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """`last_supplied` without the fields, so that the same file can supply them again."""
    keys = {prefix + name for name in names for prefix in ("", "results:")}
    return {key: text for key, text in last_supplied.items() if key not in keys}


def _drop_measured_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in MEASURED_FIELDS}


def _is_same_value(name: str, stored: Any, value: Any) -> bool:
    if stored is None or value is None:
        return stored is value
    if name in LANDMARK_FIELDS:
        return tuple(stored) == tuple(value)
    return bool(stored == value or (isinstance(value, str) and is_reformatted(stored, value)))


def _is_rounded_scale(exported: Any, cell: Any) -> bool:
    is_rounding = any(round(exported, decimals) == cell for decimals in range(1, 6))
    return is_rounding and math.isclose(exported, cell, rel_tol=SCALE_TOLERANCE)


def _restore_identifiers(
    matches: Sequence[RowMatch], records: Mapping[int, ImageRecord]
) -> list[RowMatch]:
    """If the table shows a stored patient `007` as `7`, a new row's `7` is that patient too."""
    originals = defaultdict(set)
    for match in matches:
        stored = records[match.image_id].metadata.extra_columns
        for name in _IDENTIFIER_FIELDS:
            cell = match.row.values.get(name)
            original = stored.get(name.removeprefix(COLUMN_PREFIX))
            if cell and original and _is_same_value(name, original, cell):
                originals[name, cell].add(original)

    def restore_row(match: RowMatch) -> RowMatch:
        restored = {}
        for name in _IDENTIFIER_FIELDS:
            cell = match.row.values.get(name)
            found = originals.get((name, cell), set())
            stored = (match.base or get_supplied_values(records[match.image_id].metadata)).get(name)
            if not (cell and found - {cell}) or _is_same_value(name, stored, cell):
                continue
            # A rounded ID has lost digits, so it may stand for a patient who is not stored yet.
            if len(found) == 1 and not is_scientific_notation(cell):
                (restored[name],) = found
        if not restored:
            return match
        return replace(match, row=replace(match.row, values=match.row.values | restored))

    return list(map(restore_row, matches))
