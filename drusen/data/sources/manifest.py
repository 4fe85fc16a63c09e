"""A data set listed in a table: the user's own, or a study's `results.csv`."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from drusen.data.sample import AUXILIARY_LABELS, Sample, Source, normalize_split
from drusen.errors import DrusenError, format_list, require
from drusen.io.tables import Table, is_missing, parse_boolean, read_table, resolve_file_cell

log = logging.getLogger(__name__)

_COLUMNS = ("mask", "drusen", "patient", "split", *AUXILIARY_LABELS)
# How a study marks an image whose path now holds other content.
_REPLACED_IMAGE = re.compile(r" \(replaced [0-9a-f]+\)$")
_GENERIC_ID_HEADER = re.compile(r"(?i)((study|anon|research)[ _-]?)?id|case")
_SCIENTIFIC_NOTATION = re.compile(r"\d[.,]\d+E\+\d\d")


@dataclass(frozen=True)
class ManifestSource(Source):
    """The table `manifest`: `image` and any of `mask`, `drusen`, `patient` and `split`.

    Paths are relative to the table, or to `root` if that is set.
    """

    manifest: str | None = None

    def samples(self, scratch: Path) -> list[Sample]:
        require(self.manifest, "dataset=manifest needs dataset.manifest=FILE")
        path = Path(str(self.manifest)).expanduser()
        table = read_table(path, _COLUMNS)
        rows: Mapping[int, Mapping[str, str]] = table
        image_directories = mask_directories = [self.folder() if self.root else path.parent]
        if {"status", "model_id"} <= table.headers.keys():
            rows = _select_result_rows(table, path)
            # results.csv names masks from its own directory, and images from wherever
            # drusen-predict ran: usually the working directory, or one above the table.
            mask_directories = [path.parent, *mask_directories]
            if not self.root:
                image_directories = [Path(), *path.absolute().parents]
        if patient_column := _find_patient_column(table, path):
            rows = {line: {**row, "patient": row[patient_column]} for line, row in rows.items()}
        return [
            _parse_row(row, f"{path}, line {line}", image_directories, mask_directories)
            for line, row in rows.items()
        ]


def _parse_row(
    row: Mapping[str, str],
    location: str,
    image_directories: Sequence[Path],
    mask_directories: Sequence[Path],
) -> Sample:
    cells = {column: row[column] for column in _COLUMNS if not is_missing(row.get(column, ""))}
    try:
        require(row["image"], "the image is empty")
        image = _find_file(row["image"], image_directories)
        mask = _find_file(cells["mask"], mask_directories) if "mask" in cells else None
        label = parse_boolean(cells.get("drusen", ""), "drusen")
        auxiliary_labels = {
            column: bool(parse_boolean(cells[column], column))
            for column in AUXILIARY_LABELS
            if column in cells
        }
    except DrusenError as error:
        raise DrusenError(f"{location}: {error}") from None
    return Sample(
        name=row["image"].replace("\\", "/"),
        image=image,
        mask=mask,
        label=label,
        patient=cells.get("patient", ""),
        split=normalize_split(cells.get("split"), location),
        auxiliary_labels=auxiliary_labels,
        location=location,
    )


def _find_file(cell: str, directories: Sequence[Path]) -> Path:
    for directory in directories:
        if (path := resolve_file_cell(directory, cell)).is_file():
            return path
    raise DrusenError(f"there is no file {resolve_file_cell(directories[0], cell)}")


def _select_result_rows(table: Table, path: Path) -> dict[int, dict[str, str]]:
    """The rows of a results.csv that were measured and not rejected."""
    rows = {
        line: row
        for line, row in table.items()
        if row["status"] not in ("error", "ungradable")
        and row.get("review_status") != "rejected"
        and not _REPLACED_IMAGE.search(row["image"])
        and (row.get("mask") or row.get("drusen"))
    }
    if skipped_count := len(table) - len(rows):
        log.info("Left out %d rows of %s: not measured, rejected or replaced", skipped_count, path)
    unreviewed_count = sum(
        row.get("mask_source", "model") == "model"
        and row["model_id"] != "user-masks"
        and row.get("review_status") != "accepted"
        for row in rows.values()
    )
    if unreviewed_count:
        log.warning(
            "%d of the %d masks in %s are a model's, unreviewed: test scores on them measure "
            "agreement with that model, not accuracy",
            unreviewed_count,
            len(rows),
            path,
        )
    return rows


def _find_patient_column(table: Table, path: Path) -> str | None:
    """Log which column holds the patients, and raise if a spreadsheet has rounded them."""
    candidates = [name for name in table.headers if _is_patient_column(table, name)]
    if not candidates:
        log.info("%s has no patient column among %s", path, format_list(list(table.headers), 12))
        return None
    column = "patient" if "patient" in candidates else candidates[0]
    log.info("Patients are in the column %r of %s", table.headers[column], path)
    lines = [line for line, row in table.items() if _SCIENTIFIC_NOTATION.fullmatch(row[column])]
    require(
        not lines,
        f"{path}, line {format_list(lines)}: a spreadsheet has rounded the patient to scientific "
        "notation, which merges patients. Restore the IDs, with the column formatted as text",
    )
    return column


def _is_patient_column(table: Table, column: str) -> bool:
    """A header such as `ID` may number the rows, or name the study: its values decide."""
    if not _GENERIC_ID_HEADER.fullmatch(column):
        return column == "patient"
    values = [row[column] for row in table.values() if not is_missing(row[column])]
    return 3 <= len(set(values)) < len(values)
