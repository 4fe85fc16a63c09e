"""Parse a manifest, the user's own table or a corrected results.csv, and find its files."""

import functools
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drusen.errors import DrusenError, format_list, require
from drusen.io.tables import is_missing, read_table, resolve_file_cell
from drusen.preprocessing.landmarks import Point
from drusen.study.columns import RECOGNISED_COLUMNS, RESULT_COLUMNS
from drusen.study.inputs import PathResolver, SuffixIndex
from drusen.study.landmark_validation import refuse_placeholder
from drusen.study.metadata import LANDMARK_COLUMNS, SCALE_TOLERANCE, validate_scale
from drusen.study.parallel import print_notice
from drusen.study.record import COLUMN_PREFIX, LANDMARK_FIELDS, NOTE_FIELD, ROW_ID_PATTERN

_EYES = {
    **dict.fromkeys(["od", "r", "re", "right"], "OD"),
    **dict.fromkeys(["os", "l", "le", "left"], "OS"),
}
_INPUT_COLUMNS = frozenset(("image", "eye", "um_per_px", *LANDMARK_COLUMNS))
_RESULT_COLUMNS = frozenset(RESULT_COLUMNS)
# Columns that 0.1.0 did not write. In one of its tables, a column of such a name is the user's.
_FORMAT_2_COLUMNS = frozenset(
    (
        *("mask_source", "other_lesion_score", "pixel_aspect", "review_priority"),
        *("review_status", "reviewer", "reviewed_at", "review_note", "row_id"),
    )
)


@dataclass(frozen=True)
class ManifestRow:
    """One row's values.

    Attributes:
        origin: The file and line, for messages.
        values: Flat, as `get_supplied_values` returns them. An empty cell is None.
        derived_fields: In a results table, the values that merely follow from the landmarks.
        row_id: That of a results table; "" in one of format 1, and None in any other table.
    """

    origin: str
    image: str
    values: dict[str, Any]
    scale_source: str
    derived_fields: frozenset[str]
    row_id: str | None


@dataclass(frozen=True)
class Manifest:
    """A parsed table. `user_columns` are those that are copied to results.csv."""

    path: Path
    rows: list[ManifestRow]
    user_columns: list[str]
    is_results_table: bool


def read_manifest_cells(path: Path) -> dict[int, dict[str, str]]:
    """The cells by line number, with aliases of the known columns under the canonical names."""
    return read_table(path, [*RESULT_COLUMNS, *RECOGNISED_COLUMNS])


def parse_manifest(path: Path, table: Mapping[int, Mapping[str, str]]) -> Manifest:
    """Raises `DrusenError`, with the line, for a cell that is invalid."""
    header = next(iter(table.values()), {})
    has_row_ids = any(ROW_ID_PATTERN.fullmatch(cells.get("row_id", "")) for cells in table.values())
    is_results_table = has_row_ids or bool({"model_id", "scale_source"} & header.keys())
    is_format_2 = has_row_ids or bool({"mask_source", "review_priority"} & header.keys())
    is_format_1 = "model_id" in header and not is_format_2
    reserved = _RESULT_COLUMNS if is_results_table else _INPUT_COLUMNS
    if not is_format_2:
        reserved -= _FORMAT_2_COLUMNS
    user_columns = {name: get_user_column_name(name) for name in header if name not in reserved}
    rows = []
    for line, cells in table.items():
        origin = f"{path}, line {line}"
        try:
            values = _parse_values(cells)
            if not is_results_table:  # There, an unedited cell must not stop the command.
                _refuse_placeholders(values)
            derived_fields, scale_source = _find_derived_fields(cells, values)
        except DrusenError as error:
            raise DrusenError(f"{origin}: {error}") from None
        values |= {COLUMN_PREFIX + new: cells[old] or None for old, new in user_columns.items()}
        if NOTE_FIELD in reserved and NOTE_FIELD in cells:
            values[NOTE_FIELD] = cells[NOTE_FIELD] or None
        row_id = (cells["row_id"] or None) if has_row_ids else "" if is_format_1 else None
        row = ManifestRow(
            origin,
            cells["image"],
            values,
            scale_source,
            derived_fields if is_results_table else frozenset(),
            row_id,
        )
        rows.append(row)
    return Manifest(path, rows, list(user_columns.values()), is_results_table)


def get_user_column_name(name: str) -> str:
    """The name under which a user's column is exported; it must not shadow a result."""
    return f"manifest_{name}" if name in _RESULT_COLUMNS else name


def locate_rows(
    manifest: Manifest, rows: Iterable[ManifestRow], locations: Iterable[str] | None
) -> list[tuple[ManifestRow, str, str]]:
    """Each row that names one of `locations`, or any file for None, with its location and label."""
    locator = _ImageLocator(manifest, locations)
    located = []
    unmatched = []
    first_origins: dict[str, str] = {}
    for row in rows:
        try:
            path = locator.find_image(row.image)
        except DrusenError as error:
            raise DrusenError(f"{row.origin}: {error}") from None
        if path is None:
            unmatched.append(row.image)
            continue
        location = locator.resolver.get_location(path)
        first = first_origins.setdefault(location, row.origin)
        require(first == row.origin, f"{row.origin}: {path} is on {first.split(', ')[-1]} too")
        located.append((row, location, str(path)))
    moves = [f"{there} for {here}" for there, here in sorted(locator.moves)]
    require(
        len(moves) < 2,
        f"the paths in {manifest.path} would need several moves: {format_list(moves)}",
    )
    if moves:
        print_notice(f"Taking the manifest's {moves[0]}")
    if unmatched:
        print_notice(f"{manifest.path}: not among the images: {format_list(unmatched)}")
    return located


class _ImageLocator:
    """Finds the file that a row names.

    Attributes:
        moves: Each directory on another machine, with the local one that was taken for it.
    """

    def __init__(self, manifest: Manifest, locations: Iterable[str] | None) -> None:
        self.resolver = PathResolver()
        self.moves: set[tuple[Path, Path]] = set()
        self._locations = None if locations is None else set(locations)
        self._directories = [manifest.path.parent, Path()]
        if manifest.is_results_table:  # It names images as the command was given them.
            self._directories.reverse()

    @functools.cached_property
    def _index(self) -> SuffixIndex:
        return SuffixIndex(sorted(self._locations or ()))

    def find_image(self, cell: str) -> Path | str | None:
        """Relative to the manifest's or the working directory, else by the end of its path."""
        exact = os.path.join(self._directories[0], cell)  # noqa: PTH118 - the common case, fast
        if self._locations and self.resolver.get_location(exact) in self._locations:
            return exact
        written = Path(cell.replace("\\", "/"))
        require(written.name, "the image is empty")
        paths = []
        for directory in self._directories:
            paths.append(resolve_file_cell(directory, cell))
            if self._locations and self.resolver.get_location(paths[-1]) in self._locations:
                return paths[-1]
        existing = [path for path in paths if path.is_file()]
        if self._locations is None:
            return (existing or paths)[0]
        if existing:  # It names an image outside the batch.
            return None
        found = self._find_by_suffix(written)
        require(len(found) < 2, f"{written} fits several images: {format_list(found)}")
        return found[0] if found else None

    def _find_by_suffix(self, written: Path) -> list[Path]:
        parts = written.parts
        if not (written.is_absolute() or ":" in parts[0] or ".." in parts):
            return self._index.find_paths(written)
        # Of a path on another machine, only the end is the same here.
        for start in range(1, len(parts)):
            if found := self._index.find_paths(Path(*parts[start:])):
                self.moves.add((Path(*parts[:start]), found[0].parents[len(parts) - start - 1]))
                return found
        return []


def _parse_values(cells: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {
        name: _parse_point(cells, name)
        for name in LANDMARK_FIELDS
        if f"{name}_x_px" in cells or f"{name}_y_px" in cells
    }
    if "eye" in cells:
        text = unicodedata.normalize("NFKC", cells["eye"]).rstrip(".")
        require(text.lower() in _EYES or is_missing(text), f"eye must be OD or OS, not {text!r}")
        values["eye"] = _EYES.get(text.lower())
    if "um_per_px" in cells:
        scale = _parse_number(cells, "um_per_px")
        values["um_per_px"] = None if scale is None else validate_scale(scale, "um_per_px")
    return values


def _find_derived_fields(
    cells: Mapping[str, str], values: Mapping[str, Any]
) -> tuple[frozenset[str], str]:
    """The side and scale of a results table must follow its landmarks, unless they were edited."""
    derived = set()
    eye = values.get("eye")
    if values.get("fovea") and values.get("disc") and eye == cells.get("landmarks_eye", eye):
        derived.add("eye")
    source = cells.get("scale_source")
    if source in ("landmarks", "flag") and (scale := values.get("um_per_px")):
        exported = _parse_number(cells, f"{source}_um_per_px") or scale
        if math.isclose(scale, exported, rel_tol=SCALE_TOLERANCE):
            if source == "flag":
                return frozenset(derived), "flag"
            derived.add("um_per_px")
    return frozenset(derived), "dicom" if source == "dicom" else "manifest"


def _parse_point(cells: Mapping[str, str], name: str) -> Point | None:
    x = _parse_number(cells, f"{name}_x_px")
    y = _parse_number(cells, f"{name}_y_px")
    require((x is None) == (y is None), f"{name}_x_px and {name}_y_px must be given together")
    return None if x is None or y is None else (round(x, 1), round(y, 1))


def _refuse_placeholders(values: Mapping[str, Any]) -> None:
    for name in LANDMARK_FIELDS:
        if point := values.get(name):
            refuse_placeholder(name, point)


def _parse_number(cells: Mapping[str, str], column: str) -> float | None:
    """With a decimal point or comma. `1,234` pixels could be either a thousand or about one."""
    if not (cell := cells.get(column)):
        return None
    text = re.sub(r"[\s']", "", unicodedata.normalize("NFKC", cell))
    if is_missing(text):
        return None
    if column in LANDMARK_COLUMNS and re.fullmatch(r"[1-9]\d?[.,]\d{3}", text):
        raise DrusenError(
            f"{column} is {text}, which may hold a thousands separator: write it without one"
        )
    if grouped := re.fullmatch(r"-?\d{1,3}([.,])\d{3}(?!\1)[.,]\d+", text):
        text = text.replace(grouped[1], "")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d\d?)?", text):
        raise DrusenError(f"{column} must be a number, not {cell!r}")
    return float(text.replace(",", "."))
