"""The chronological order of a patient's visits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from drusen.errors import format_list
from drusen.io.tables import MISSING
from drusen.study.visits.labels import (
    DATE_SCHEMES,
    RELATIVE,
    SCHEMES_IN_DAYS,
    Interval,
    normalise_label,
    parse_label,
)


class VisitPosition(NamedTuple):
    """A visit's rank among its patient's, and its time in days from an arbitrary origin."""

    rank: int
    days: float | None = None


def get_cell_text(row: Mapping[str, Any], column: str) -> str:
    """Return a cell such as `patient` or `visit`, or "" if it denotes a missing value."""
    value = row.get(column)
    text = "" if value is None else str(value).strip()
    return "" if text.casefold() in MISSING else text


def describe_unordered_visit(label: str, ordered_labels: Iterable[str]) -> str:
    """Return the message for a label that `VisitOrder.sort_labels` omitted."""
    others = format_list([f'"{other}"' for other in ordered_labels], 3)
    if not label:
        return "the visit is empty, so its order is unknown"
    return (
        f'the order of visit "{label}" relative to {others} is ambiguous or unknown: '
        "write dates as YYYY-MM-DD, or number the visits"
    )


class VisitOrder:
    """Sorts each patient's labels. `study_labels` decide between day-first and month-first."""

    def __init__(self, study_labels: Iterable[str]) -> None:
        valid_schemes = (DATE_SCHEMES.intersection(parse_label(label)) for label in study_labels)
        common_schemes = DATE_SCHEMES.intersection(*filter(None, valid_schemes))
        # Where the study mixes formats, only a patient's own labels decide.
        self._excluded_schemes = DATE_SCHEMES - (common_schemes or DATE_SCHEMES)

    def sort_labels(self, labels: Iterable[str]) -> dict[str, VisitPosition]:
        """Return the position of each label whose order is certain. Synonyms share a rank.

        Where labels conflict, those that come first in `labels` are kept.
        """
        unique_labels = list(dict.fromkeys(filter(None, labels)))
        if positions := self._find_positions(unique_labels):
            return positions
        positions = {}
        for label in sorted(unique_labels, key=lambda label: not parse_label(label)):
            positions = self._find_positions([*positions, label]) or positions
        return positions

    def _find_positions(self, labels: Sequence[str]) -> dict[str, VisitPosition] | None:
        """Return None unless every scheme in which all `labels` are valid gives the same order."""
        if len(set(map(normalise_label, labels))) == 1:
            return dict.fromkeys(labels, VisitPosition(0))
        parsed = [parse_label(label) for label in labels]
        schemes = {scheme for options in parsed for scheme in options} - self._excluded_schemes
        rankings, timelines = set(), set()
        for scheme in schemes:
            fallback = scheme if scheme in DATE_SCHEMES else RELATIVE
            optional = [options.get(scheme) or options.get(fallback) for options in parsed]
            intervals = [interval for interval in optional if interval]
            if len(intervals) < len(labels):
                continue
            rankings.add(_rank_intervals(intervals))
            if scheme in SCHEMES_IN_DAYS:
                timelines.add(tuple(start for start, _ in intervals))
        if len(rankings) != 1 or (ranks := rankings.pop()) is None:
            return None
        days = timelines.pop() if len(timelines) == 1 else (math.inf,) * len(labels)
        return {
            label: VisitPosition(rank, day if math.isfinite(day) else None)
            for label, rank, day in zip(labels, ranks, days, strict=True)
        }


def _rank_intervals(intervals: Sequence[Interval]) -> tuple[int, ...] | None:
    """Return the dense ranks, or None if two intervals overlap, as a month and one of its days."""
    distinct = sorted(set(intervals))
    if any(later[0] <= earlier[1] for earlier, later in pairwise(distinct)):
        return None
    ranks = {interval: rank for rank, interval in enumerate(distinct)}
    return tuple(ranks[interval] for interval in intervals)
