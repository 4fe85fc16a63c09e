from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drusen.study.visits.order import VisitOrder


def sort_labels(labels, other_labels=()):
    return VisitOrder([*labels, *other_labels]).sort_labels(labels)


@pytest.mark.parametrize(
    "text",
    [
        "2025-12-31 | 2026-01-02 | 2026-10-01",
        "2025-11 | 2026-3 | 2026-10",
        "2026.3 | 2026.10",
        "2024 | 2025-06 | 2026/01/05",
        "2026-03-01 09:30:00 | 2026-03-02T08:00:00Z | 3/25/2026 1:05 PM",
        "25/12/2025 | 03/01/2026 | 02/02/2026",
        "12/25/25 | 1/3/26 | 2/2/26",
        "05.01.2026 | 02.03.2026",
        "01/02/2025 | 02/01/2026",
        "Nov-25 | Mar-26 | Sept 2026 | 11/2026",
        "31-Dec-99 | 1-Jan-00 | 3rd March 2026 | Friday, April 3, 2026",
        "2025年12月3日 | 2026年1月2日",
        "20251231 | 20260102",
        "31122025 | 2012026",
        "45657 | 46023.5 | 2026-06-01",
        "-1 | 0 | 1 | 1,5 | 2.0 | 10",
        "screening | Baseline | V1 | visit 2 | Visit_03 | v10 | final",
        "BL | W4 | M3 | month 6 | 9 months | Year 1 | 18m | 2-year follow-up",
        "day -7 | day 0 | day-7",
        "baseline | follow-up | FU1 | Follow-up 2",
        "baseline | later",
        "pre | post",
        "pre-op | Post-op",
        "first | 2nd | third visit",
        "I | IV | V | IX",
        "A | b | C",
        "T0 | T1 | T12",
        "V1 (baseline) | V2 (month 6)",
        "2025 Q4 | 2026-Q1",
    ],
)
def test_sorts_labels_chronologically(text):
    expected = text.split(" | ")
    positions = sort_labels(expected[::-1])
    assert [positions[label].rank for label in expected] == list(range(len(expected)))


@pytest.mark.parametrize(
    "labels",
    [
        ["01/02/2026", "02/01/2026"],
        ["25/01/2026", "01/26/2026"],
        ["2026-03", "2026-03-15"],
        ["3-Mar", "1-Jan"],
        ["March", "April"],
        ["Jan 15", "Mar 10"],
        ["25-12-20", "26-03-14"],
        ["V2", "M6"],
        ["baseline", "2026-03-01"],
        ["red", "blue"],
        ["010326", "020226"],
        ["2026-02-01", "2026-02-30"],
    ],
)
def test_omits_a_label_whose_order_is_unknown(labels):
    assert list(sort_labels(labels)) == labels[:1]


@pytest.mark.parametrize(("other", "first"), [("25/03/2026", 1), ("03/25/2026", 0)])
def test_other_patients_decide_between_day_first_and_month_first(other, first):
    labels = ["01/02/2026", "02/01/2026"]
    assert sort_labels(labels, [other])[labels[first]].rank == 0


@pytest.mark.parametrize(
    "labels", [["2026-03-01 09:10", "1 Mar 2026", "46082"], ["M12", "year 1"], ["Extra", "extra"]]
)
def test_synonyms_are_one_visit(labels):
    assert [position.rank for position in sort_labels(labels).values()] == [0] * len(labels)


def test_unknown_label_leaves_the_others_in_order():
    assert {label: p.rank for label, p in sort_labels(["extra", "V2", "V1"]).items()} == {
        "V1": 0,
        "V2": 1,
    }


def test_days_are_given_only_where_they_are_certain():
    assert sort_labels(["baseline", "week 2"])["week 2"].days == 14
    assert sort_labels(["screening", "week 2"])["screening"].days is None
    assert sort_labels(["V1", "V2"])["V2"].days is None
    assert sort_labels(["01/02/2025", "02/01/2026"])["02/01/2026"].days is None


@given(
    st.lists(st.dates(date(1970, 1, 1), date(2060, 1, 1)), min_size=2, max_size=4, unique=True),
    st.sampled_from(
        ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%Y%m%d", "%y-%m-%d"]
    ),
)
def test_dates_are_never_put_in_a_wrong_order(dates, date_format):
    dates_by_label = {day.strftime(date_format): day for day in dates}
    positions = sort_labels(list(dates_by_label))
    ordered = [dates_by_label[label] for label in sorted(positions, key=positions.get)]
    assert ordered == sorted(ordered)
    assert "/" in date_format or date_format == "%y-%m-%d" or len(ordered) == len(dates)


@given(
    st.lists(
        st.text("0123456789²٣ -/.:,vmy", min_size=1, max_size=12)
        | st.text("aé年_()+q1", min_size=1),
        min_size=1,
    )
)
def test_any_text_is_accepted(labels):
    assert sort_labels(labels).keys() & set(labels)
