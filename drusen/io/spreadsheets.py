"""The cells of a CSV, "Unicode text" or .xlsx file, as text."""

import codecs
import csv
import datetime
import io
import logging
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drusen.errors import DrusenError, require

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 200_000_000
_SIZE_LIMIT_MESSAGE = "over the limit of 200 MB for a table"
_SAVE_ADVICE = "save it as .xlsx or CSV UTF-8"

# The cells of each row, by its line number.
Rows = dict[int, list[str]]


def read_candidate_rows(path: Path) -> Iterator[Rows]:
    """Each way to read the file: every sheet of a workbook, or the text with every delimiter."""
    try:
        require(path.stat().st_size <= MAX_TABLE_BYTES, f"{path} is {_SIZE_LIMIT_MESSAGE}")
        data = path.read_bytes()
    except OSError as error:
        raise DrusenError(f"{path}: {error.strerror}") from None
    require(
        not data.startswith(b"\xd0\xcf\x11\xe0"),
        f"{path} is an .xls or password-protected workbook: {_SAVE_ADVICE}",
    )
    if data.startswith(b"PK\x03\x04"):
        yield from _read_workbook(path, data)
        return
    text = _decode_text(path, data)
    for delimiter in ",;\t":
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            yield {reader.line_num: cells for cells in reader}  # noqa: B035 - it advances
        except csv.Error as error:
            raise DrusenError(f"{path} is not a CSV file: {error}") from None


def _decode_text(path: Path, data: bytes) -> str:
    """Excel writes "Unicode text" as UTF-16, and "CSV" in the system's code page."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        # Western text has neither runs of accented letters nor these unassigned bytes.
        require(
            not is_utf16 and not re.search(rb"[\x80-\xff]{3}|[\0\x81\x8d\x8f\x90\x9d]", data),
            f"{path} is in an unknown text encoding, not UTF-8 or Windows-1252: {_SAVE_ADVICE}",
        )
    log.warning("Reading %s as Windows-1252. If its accents come out wrong, %s", path, _SAVE_ADVICE)
    return data.decode("cp1252")


def _read_workbook(path: Path, data: bytes) -> list[Rows]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require(size <= MAX_TABLE_BYTES, f"{path}, uncompressed, is {_SIZE_LIMIT_MESSAGE}")
        workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = []
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some programs declare too few rows.
            if sheet.sheet_state == "visible":
                rows = [[_format_value(cell) for cell in row] for row in sheet.iter_rows()]
                width = max(map(len, rows), default=0)
                padded_rows = (row + [""] * (width - len(row)) for row in rows)
                sheets.append(dict(enumerate(padded_rows, start=1)))
        return sheets
    except DrusenError:
        raise
    except Exception:  # openpyxl passes on the errors of zipfile and of its XML parser.
        raise DrusenError(f"{path} is corrupt, or not an .xlsx workbook: {_SAVE_ADVICE}") from None


def _format_value(cell: Any) -> str:
    """A cell's value at full precision, with dates in ISO 8601."""
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format):  # 7, displayed as 007.
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value)
