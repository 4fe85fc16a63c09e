"""The files of a results directory that are derived from results.csv and the comparisons."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from drusen.grading.grid import SUBFIELDS
from drusen.study.visits.datapackage import build_data_package
from drusen.study.visits.methods import render_methods
from drusen.study.visits.patients import PATIENT_COLUMNS, Row, build_patient_rows
from drusen.study.visits.update import CHANGE_COLUMNS

_IMAGE_COLUMNS = ("image", "patient", "eye", "visit")
_SUBFIELD_MEASURES = ("area_mm2", "count", "seen_fraction")
_TABLE_COLUMNS = {
    "subfields.csv": (*_IMAGE_COLUMNS, "subfield", *_SUBFIELD_MEASURES),
    "changes.csv": CHANGE_COLUMNS,
    "patients.csv": PATIENT_COLUMNS,
}
STUDY_FILES = (*_TABLE_COLUMNS, "datapackage.json", "methods.md")


def write_study_tables(
    write_table: Callable[[str, Sequence[str], Iterable[Sequence[Any]]], object],
    write_text: Callable[[str, str], object],
    rows: Sequence[Row],
    changes: Sequence[Row],
    table_columns: Mapping[str, Sequence[str]],
) -> None:
    """Write `STUDY_FILES`.

    Args:
        write_table: Takes a file's name, its columns, and its rows as sequences of cells.
        write_text: Takes a file's name and its content.
        rows: The rows of results.csv.
        changes: `VisitResults.changes`.
        table_columns: The header of each other table in the directory, by file name.
    """
    patient_rows = list(build_patient_rows(rows, changes))
    tables = {
        "subfields.csv": _build_subfield_rows(rows),
        "changes.csv": (list(map(row.get, CHANGE_COLUMNS)) for row in changes),
        "patients.csv": (list(map(row.get, PATIENT_COLUMNS)) for row in patient_rows),
    }
    for name, table_rows in tables.items():
        write_table(name, _TABLE_COLUMNS[name], table_rows)
    package = build_data_package({**table_columns, **_TABLE_COLUMNS})
    write_text("datapackage.json", json.dumps(package, indent=2) + "\n")
    write_text("methods.md", render_methods(rows, changes, patient_rows))


def _build_subfield_rows(rows: Iterable[Row]) -> Iterator[list[Any]]:
    """Yield nine rows for every image, with empty cells for what was not measured."""
    columns = {name: [f"{name}_{measure}" for measure in _SUBFIELD_MEASURES] for name in SUBFIELDS}
    for row in rows:
        image_cells = list(map(row.get, _IMAGE_COLUMNS))
        for subfield, subfield_columns in columns.items():
            yield [*image_cells, subfield, *map(row.get, subfield_columns)]
