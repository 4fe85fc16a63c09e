"""Which drusen set the stage."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drusen.grading.stage import STAGES, StageRule

WIDTH = st.floats(1, 3000)


@pytest.mark.parametrize(
    ("widths", "by_widest", "by_model"),
    [
        ([], "none", "none"),
        ([40], "ageing", "ageing"),
        ([300], "intermediate", "ageing"),
        ([300, 62], "intermediate", "ageing"),
        ([300, 63], "intermediate", "early"),
        ([63, 124], "early", "early"),
        ([125, 40, 125], "intermediate", "intermediate"),
    ],
)
def test_a_models_mask_needs_two_drusen_of_a_size(widths, by_widest, by_model):
    rule = StageRule.for_model_mask(0.9)
    assert (StageRule().get_stage(widths), rule.get_stage(widths)) == (by_widest, by_model)
    assert (rule.describe_exclusion(widths) is None) == (by_widest == by_model)


def test_a_low_score_is_never_amd_and_says_why():
    rule = StageRule.for_model_mask(0.1)
    assert rule.get_stage([300, 300, 300]) == "ageing"
    assert "intermediate, but drusen_score is low" in rule.describe_exclusion([300, 300, 300])


@given(st.lists(WIDTH, min_size=1), WIDTH)
def test_one_false_mark_cannot_raise_the_stage_above_the_true_one(true_widths, false_width):
    stage = StageRule.for_model_mask(1).get_stage([*true_widths, false_width])
    assert STAGES.index(stage) <= STAGES.index(StageRule().get_stage(true_widths))
