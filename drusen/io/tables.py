"""Tables: read as spreadsheets save them, and written so that spreadsheets open them safely."""

import codecs
import csv
import io
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from drusen.errors import DrusenError, require
from drusen.io.columns import resolve_headers
from drusen.io.discovery import SUFFIXES
from drusen.io.files import write_bytes
from drusen.io.spreadsheets import Rows, read_candidate_rows

# How spreadsheets, R and pandas write a missing value, in lower case.
MISSING = ("", "na", "n/a", "nan", "#n/a", "<na>", "null", "-", "?")
_TRUE = re.compile(r"1([.,]0+)?(e\+0+)?|y|yes|t|true|wahr|vrai|verdadero")
_FALSE = re.compile(r"0([.,]0+)?(e\+0+)?|n|no|f|false|falsch|faux|falso")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[-+]\d+([.,]\d+)?")
# The header may follow a title and notes, but no more rows than this.
_MAX_TITLE_ROWS = 100


class MissingHeaderError(DrusenError):
    """No row of the file has an `image` column."""


class Table(dict[int, dict[str, str]]):
    """Rows by line number. `headers` maps each column's name to its header in the file."""

    headers: dict[str, str]


def read_table(path: Path, columns: Sequence[str] = ()) -> Table:
    """Read the rows below the header that has an `image` column.

    Args:
        path: A CSV, "Unicode text" or .xlsx file.
        columns: The names to recognise beside `image`; see `resolve_headers`.
    """
    alias_match: tuple[Rows, int] | None = None
    for raw_rows in read_candidate_rows(path):
        rows = {line: [_unescape_formula(c.strip()) for c in row] for line, row in raw_rows.items()}
        rows = {line: cells for line, cells in rows.items() if any(cells)}
        for line, cells in itertools.islice(rows.items(), _MAX_TITLE_ROWS):
            lowercase_cells = [cell.lower() for cell in cells]
            if any(cell.endswith(SUFFIXES) for cell in lowercase_cells):
                continue  # A row of data, even if another of its cells says "image".
            if "image" in lowercase_cells:
                return _build_table(path, rows, line, columns)
            if not alias_match and _has_image_alias(cells, rows):
                alias_match = rows, line
    if not alias_match:
        raise MissingHeaderError(f"{path} has no column named image")
    return _build_table(path, *alias_match, columns)


def is_missing(text: str) -> bool:
    """Whether a cell is empty, or says that its value is missing."""
    return text.strip().lower() in MISSING


def parse_boolean(text: str, column: str) -> bool | None:
    """Parse 0 or 1, Y or N, yes or no, true or false. A missing value is None."""
    if is_missing(text):
        return None
    word = unicodedata.normalize("NFKC", text).strip().lower()
    require(
        _TRUE.fullmatch(word) or _FALSE.fullmatch(word),
        f"{column} must be 0, 1, Y, N or empty, got {text!r}",
    )
    return bool(_TRUE.fullmatch(word))


def resolve_file_cell(directory: Path, cell: str) -> Path:
    """The file that a cell names, allowing for Windows' separators and macOS's accents."""
    text = cell.replace("\\", "/")
    spellings = [text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD", "NFKC"))]
    for spelling in spellings:
        if os.path.isfile(directory / spelling):  # noqa: PTH113 - Path's raises for a long name
            return directory / spelling
    return directory / text


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """Atomically write a table that has `columns` first, and then the rows' other keys."""
    rows = list(rows)
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    content = encode_rows([names, *([row.get(name) for name in names] for row in rows)])
    write_bytes(path, add_bom(content))


def encode_rows(rows: Iterable[Sequence[Any]]) -> bytes:
    """UTF-8 CSV lines in which NaN and None are empty, and no text can run as a formula."""
    text = io.StringIO()
    # The writer itself formats None and integers, which are most of the cells.
    csv.writer(text).writerows(
        [value if value is None or type(value) is int else _encode_cell(value) for value in row]
        for row in rows
    )
    return text.getvalue().encode(errors="backslashreplace")


def add_bom(content: bytes) -> bytes:
    """Prefix non-ASCII CSV with the byte order mark, without which Excel garbles accents."""
    return content if content.isascii() else codecs.BOM_UTF8 + content


def format_cell(value: Any) -> str:
    """A value as our tables show it. What was not measured, None or NaN, is empty."""
    if isinstance(value, float):
        return f"{value:.6g}" if value == value else ""
    return "" if value is None else str(value)


def round_as_written(value: float) -> float:
    """A number as it is read back from our tables."""
    return float(format_cell(float(value)))


def _encode_cell(value: Any) -> str:
    if not isinstance(value, str):
        return format_cell(value)
    is_formula = value.startswith(_FORMULA_PREFIXES) and not _SIGNED_NUMBER.fullmatch(value)
    return "'" + value if is_formula else value


def _unescape_formula(text: str) -> str:
    return text[1:] if text[:1] == "'" and text[1:].startswith(_FORMULA_PREFIXES) else text


def _has_image_alias(cells: list[str], rows: Rows) -> bool:
    """A lone cell such as "Photo" is a title, unless the table has only one column."""
    is_title = sum(map(bool, cells)) == 1 and any(
        any(row[1:]) or re.search("[;\t]", row[0]) for row in rows.values()
    )
    return not is_title and any(resolve_headers([cell], ["image"]) == ["image"] for cell in cells)


def _build_table(path: Path, rows: Rows, header_line: int, columns: Sequence[str]) -> Table:
    headers = rows[header_line]
    try:
        names = resolve_headers(headers, list(dict.fromkeys(["image", *columns])))
    except DrusenError as error:
        raise DrusenError(f"{path}: {error}") from None
    for name, count in Counter(filter(None, names)).items():
        require(count == 1, f"{path} has {count} columns named {name}")
    body = {line: cells for line, cells in rows.items() if line > header_line}
    for line, cells in body.items():
        require(
            not any(cells[len(names) :]),
            f"{path}, line {line}: more cells than columns. Is a comma in a value not in quotes?",
        )
        cells += [""] * (len(names) - len(cells))
    # A column of notes may have no header, and must not be lost.
    indices = {
        name or f"column_{index + 1}": index
        for index, name in enumerate(names)
        if name or any(cells[index] for cells in body.values())
    }
    table = Table(
        (line, {name: cells[index] for name, index in indices.items()})
        for line, cells in body.items()
    )
    table.headers = {name: headers[index] for name, index in indices.items()}
    return table
