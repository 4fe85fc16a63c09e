"""Parsing of a `visit` cell: dates, elapsed times and sequence labels, as spreadsheets write them.

A label can have several interpretations, each in a scheme of its own: `01/02/2026` is a date in
both `day_first` and `month_first`. Two labels are comparable only within one scheme.
"""

import calendar
import functools
import math
import re
import unicodedata
from datetime import date

# The closed range that a label denotes. A month or a year is a range of days.
type Interval = tuple[float, float]
type Interpretations = dict[str, Interval]

DATE_SCHEMES = frozenset(("day_first", "month_first", "year_first"))
_ELAPSED = "elapsed"
SCHEMES_IN_DAYS = DATE_SCHEMES | {_ELAPSED}
# The scheme of a label such as `baseline`, which has a position in every scheme but a date's.
RELATIVE = "relative"

_RELATIVE_POSITIONS = {
    **dict.fromkeys(("screening", "screen", "scr"), -math.inf),
    **dict.fromkeys(("baseline", "base", "bl", "bsl", "initial", "pre", "before"), 0),
    **dict.fromkeys(("final", "last", "exit", "end", "end of study", "eos"), math.inf),
}
_UNIT_DAYS = {
    **dict.fromkeys(("d", "day", "days"), 1),
    **dict.fromkeys(("w", "wk", "wks", "week", "weeks"), 7),
    **dict.fromkeys(("m", "mo", "mos", "mth", "mths", "month", "months"), 365.25 / 12),
    **dict.fromkeys(("y", "yr", "yrs", "year", "years"), 365.25),
}
# Not `calendar.month_name`, which depends on the locale.
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTHS = {name[:end]: n for n, name in enumerate(_MONTH_NAMES, 1) for end in (3, 4, None)}
_NUMERALS = {
    word: number
    for words in (
        "first second third fourth fifth sixth seventh eighth ninth tenth",
        "one two three four five six seven eight nine ten",
        "i ii iii iv v vi vii viii ix x",
    )
    for number, word in enumerate(words.split(), 1)
}
_SEQUENCE_NAMES = {
    **dict.fromkeys(("", "v", "vis", "visit"), "visit"),
    **dict.fromkeys(("fu", "fup", "followup", "followupvisit", "post", "after", "later"), "fu"),
}
_NUMBER = r"\d{1,9}(?:[.,]\d{1,9})?"
_TIME_OF_DAY = re.compile(r"[ t,]+\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|[+-][\d:]+)?$")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? (?=.*\d{4})")
_EXCEL_EPOCH = date(1899, 12, 30).toordinal()


def normalise_label(label: str) -> str:
    """Return `label` without differences of case, Unicode form and spacing."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split())


@functools.lru_cache(maxsize=20_000)
def parse_label(label: str) -> Interpretations:
    """Return the interval that `label` denotes in each scheme in which it is valid."""
    text = re.sub(r"^(pre|post)[- ]?(op|treatment)$", r"\1", normalise_label(label))
    if text in _RELATIVE_POSITIONS:
        return {RELATIVE: (_RELATIVE_POSITIONS[text],) * 2}
    dates = _parse_date(text)
    # A number of six or more digits is a date or an identifier, and its value implies no order.
    if re.fullmatch(r"\d{6,}", text) or (dates and not re.fullmatch(r"\d+(\.0)?", text)):
        return dates
    return dates | (_parse_elapsed_time(text) or _parse_sequence_label(text))


def _parse_date(text: str) -> Interpretations:
    text = _WEEKDAY.sub("", _TIME_OF_DAY.sub("", text))
    if re.fullmatch(r"[2-6]\d{4}([.,]\d+)?", text):  # Excel's serial number, for 1954 to 2091.
        return _make_unambiguous((_EXCEL_EPOCH + int(text[:5]),) * 2)
    match = re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)?", text)
    if match and (interval := _get_date_interval(*match.groups())):
        return _make_unambiguous(interval)
    if match := re.fullmatch(r"(\d\d?)(\d\d)((?:19|20)\d\d)", text):
        text = "/".join(match.groups())

    tokens = re.findall(r"\d+|[^\W\d]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b|[年月日]", " ", text))
    # One letter for each token: Y is a four-digit year, n a short number, M a month's name.
    pattern = "".join(map(_classify_token, tokens))
    if pattern in ("nnY", "nnn") and len(tokens[2]) > 1:
        first, second, year = tokens
        intervals = {
            "day_first": _get_date_interval(year, second, first),
            "month_first": _get_date_interval(year, first, second),
        }
        if re.fullmatch(r"\d\d-\d\d-\d\d", text):
            intervals["year_first"] = _get_date_interval(*tokens)
        if "." in text and intervals["day_first"]:  # No locale puts the month first with dots.
            return _make_unambiguous(intervals["day_first"])
        return {scheme: interval for scheme, interval in intervals.items() if interval}
    if pattern == "Mn" and not re.search(
        r"[-']", text
    ):  # Excel's Mar-26 has a year; Mar 26 may not.
        return {}
    # The indices of the year, the month and the day.
    indices = {
        **{"Y": (0,), "Yn": (0, 1), "YM": (0, 1), "nY": (1, 0), "MY": (1, 0), "Mn": (1, 0)},
        **{"Ynn": (0, 1, 2), "YMn": (0, 1, 2), "nMY": (2, 1, 0), "nMn": (2, 1, 0)},
        **{"MnY": (2, 0, 1), "Mnn": (2, 0, 1)},
    }.get(pattern)
    if not indices or len(tokens[indices[0]]) == 1:
        return {}
    return _make_unambiguous(_get_date_interval(*(tokens[index] for index in indices)))


def _classify_token(token: str) -> str:
    if token.isdecimal() and len(token) <= 2:
        return "n"
    if re.fullmatch(r"(19|20)\d\d", token):
        return "Y"
    return "M" if token in _MONTHS else "?"


def _make_unambiguous(interval: Interval | None) -> Interpretations:
    return dict.fromkeys(DATE_SCHEMES, interval) if interval else {}


def _get_date_interval(
    year_text: str, month_text: str | None = None, day_text: str | None = None
) -> Interval | None:
    year = int(year_text)
    if year < 100:
        year += 2000 if year < 69 else 1900
    try:
        if month_text is None:
            return date(year, 1, 1).toordinal(), date(year, 12, 31).toordinal()
        month = _MONTHS.get(month_text) or int(month_text)
        start = date(year, month, int(day_text or 1)).toordinal()
    except ValueError:
        return None
    return start, start if day_text else start + calendar.monthrange(year, month)[1] - 1


def _parse_elapsed_time(text: str) -> Interpretations:
    text = re.sub(r"^(visit|follow.?up|fu)\W*|\W*(visit|follow.?up|fu)$", "", text)
    # The hyphen in `day-7` is a separator, and that in `day -7` a sign.
    match = re.fullmatch(rf"(?P<unit>[a-z]+)(?:[-.]| ?(?P<sign>[-+])?)(?P<value>{_NUMBER})", text)
    match = match or re.fullmatch(
        rf"(?P<sign>[-+])?(?P<value>{_NUMBER})[- ]?(?P<unit>[a-z]+)", text
    )
    if not match or match["unit"] not in _UNIT_DAYS:
        return {}
    value = float((match["sign"] or "") + match["value"].replace(",", "."))
    return {_ELAPSED: (value * _UNIT_DAYS[match["unit"]],) * 2}


def _parse_sequence_label(text: str) -> Interpretations:
    positions: dict[str, float] = {}
    if re.fullmatch(r"(visit )?[a-z]", text):
        positions["letter"] = ord(text[-1])
    text = " ".join(str(_NUMERALS.get(word, word)) for word in text.split())
    text = re.sub(r"^(\d+)(?:st|nd|rd|th)?\b ?(visit|follow.?up|)$", r"\2\1", text)
    if re.fullmatch(rf"-{_NUMBER}", text):
        positions["visit"] = float(text.replace(",", "."))
    elif match := re.fullmatch(r"((?:19|20)\d\d)[- ]?q([1-4])", text):
        positions["quarter"] = 4 * int(match[1]) + int(match[2])
    # A description may follow a visit's number, as in `V2 (month 6)`.
    elif match := re.fullmatch(rf"(v|visit)\W*({_NUMBER})[ (:-].*", text) or re.fullmatch(
        rf"(\D*)({_NUMBER})?", text
    ):
        prefix = re.sub(r"\W", "", match[1])
        if match[2]:
            positions[_SEQUENCE_NAMES.get(prefix, f"prefix {prefix}")] = float(
                match[2].replace(",", ".")
            )
        elif _SEQUENCE_NAMES.get(prefix) == "fu":
            positions["fu"] = 0.5
    return {scheme: (position, position) for scheme, position in positions.items()}
