"""Recognise a cell that a spreadsheet has reformatted, so that it does not pass for an edit."""

import calendar
import re
from collections import Counter
from datetime import date, timedelta
from decimal import Decimal

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?")
_SCIENTIFIC = re.compile(r"-?\d([.,]\d+)?E[-+]\d{2,3}")
# A spreadsheet's default format has no leading or trailing zero. pandas adds ".0" to an integer.
_GENERAL = re.compile(r"-?(0|[1-9]\d*)([.,]\d*[1-9]|\.0)?")
_DATE_PART = r"(\d{1,2}|\d{4}|[^\W\d_]{3,9}\.?)"
_DATE = re.compile(rf"(?P<date>{_DATE_PART}([-/. ]\s?{_DATE_PART}){{1,2}})([ T][\d:]+( [AP]M)?)?")
_SIGNIFICANT_DIGITS = 15
_SERIAL_EPOCH = date(1899, 12, 30)
# English abbreviations, and those of German, French, Spanish, Italian, Dutch and Portuguese that
# differ. The first prefix that matches wins.
_MONTH_PREFIXES = {
    **{"juin": 6, "juil": 7, "ene": 1, "gen": 1, "fév": 2, "fev": 2, "mär": 3, "mrz": 3, "mrt": 3},
    **{"avr": 4, "abr": 4, "mai": 5, "mag": 5, "mei": 5, "giu": 6, "lug": 7, "aoû": 8, "ago": 8},
    **{"set": 9, "okt": 10, "ott": 10, "out": 10, "dez": 12, "déc": 12, "dic": 12},
    **{month.name[:3].lower(): month.value for month in calendar.Month},
}


def is_scientific_notation(text: str) -> bool:
    """Whether `text` is what a spreadsheet makes of a long numeric ID, such as `1.23457E+11`."""
    return bool(_SCIENTIFIC.fullmatch(text))


def is_reformatted(stored: str, cell: str) -> bool:
    """Whether a spreadsheet that opened `stored` could have saved it as the different `cell`."""
    if stored == cell:
        return False
    if cell in ("TRUE", "FALSE"):
        return stored.upper() == cell
    if not stored.isascii() and "?" in cell:  # Saved in a code page that lacks a character.
        pairs = zip(stored, cell, strict=False)
        is_replaced = all(old == new or (new == "?" and not old.isascii()) for old, new in pairs)
        return is_replaced and len(stored) == len(cell)
    return _is_reformatted_number(stored, cell) or _is_reformatted_date(stored, cell)


def _is_reformatted_number(stored: str, cell: str) -> bool:
    if not (
        _NUMBER.fullmatch(stored) and (_GENERAL.fullmatch(cell) or _SCIENTIFIC.fullmatch(cell))
    ):
        return False
    original = Decimal(stored.replace(",", "."))
    saved = Decimal(cell.replace(",", "."))
    if is_scientific_notation(cell):
        return abs(original - saved) <= Decimal(10) ** int(saved.as_tuple().exponent) / 2
    if original.adjusted() >= _SIGNIFICANT_DIGITS:
        unit = Decimal(10) ** (original.adjusted() + 1 - _SIGNIFICANT_DIGITS)
        return saved % unit == 0 and abs(original - saved) < unit
    return original == saved


def _is_reformatted_date(stored: str, cell: str) -> bool:
    """The same day, month and year in another format, which may add or omit one of the three."""
    if re.fullmatch(r"\d{5}", cell):  # The serial number that a date is inside a spreadsheet.
        cell = (_SERIAL_EPOCH + timedelta(int(cell))).isoformat()
    original = _parse_date(stored)
    saved = _parse_date(cell)
    if not (original and saved):
        return False
    if original[0] == saved[0]:  # In one format, only the zero padding can differ.
        return original[1] == saved[1]
    original_parts = Counter(original[1])
    saved_parts = Counter(saved[1])
    if len(original[1]) == 2 and original[0].startswith("Y") and len(saved[1]) == 3:
        return original_parts + Counter([1]) == saved_parts  # A month becomes its first day.
    return original_parts <= saved_parts or (saved_parts <= original_parts and "M" in saved[0])


def _parse_date(text: str) -> tuple[str, list[int]] | None:
    """The format, and the numbers with two-digit years."""
    if not (match := _DATE.fullmatch(text)) or _NUMBER.fullmatch(text):
        return None
    date_format = ""
    numbers = []
    for part in re.findall(r"\d+|[^\W\d_]+|.", match["date"].lower()):
        if part.isdecimal():
            date_format += "Y" if len(part) == 4 else "N"
            numbers.append(int(part) % 100)
        elif part.isalpha():
            months = [month for prefix, month in _MONTH_PREFIXES.items() if part.startswith(prefix)]
            if not months:
                return None
            date_format += "M"
            numbers.append(months[0])
        else:
            date_format += part
    return date_format, numbers
