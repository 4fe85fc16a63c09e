from hypothesis import given
from hypothesis import strategies as st

from drusen.report.priority import compute_review_priority

scores = st.none() | st.floats(0, 1)


def make_row(stage, score, **cells):
    counts = {"large_count": 20 if stage == "intermediate" else 0}
    return {"status": "ok", "drusen_stage_min": stage, "drusen_score": score} | counts | cells


def test_a_stage_that_contradicts_the_score_comes_first():
    doubtful = [make_row("intermediate", 0.1), make_row("none", 0.8)]
    consistent = [make_row("intermediate", 0.95), make_row("none", 0.03)]
    assert min(map(compute_review_priority, doubtful)) > 0.7
    assert max(map(compute_review_priority, consistent)) < 0.2


def test_each_further_doubt_raises_the_priority():
    baseline = compute_review_priority(make_row("intermediate", 0.8))
    for cells in {"other_lesion_score": 0.9}, {"status": "partial"}, {"large_count": 1}:
        assert compute_review_priority(make_row("intermediate", 0.8, **cells)) > baseline


@given(st.sampled_from([None, "none", "ageing", "early", "intermediate"]), scores, scores)
def test_priority_is_a_probability_and_zero_after_sign_off(stage, score, other_score):
    row = make_row(stage, score, other_lesion_score=other_score)
    assert 0 <= compute_review_priority(row) <= 1
    assert compute_review_priority(row | {"review_status": "accepted"}) == 0
