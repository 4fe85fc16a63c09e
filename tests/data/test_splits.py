from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drusen.data.sample import Sample
from drusen.data.splits import SplitConfig, draw_splits
from drusen.errors import DrusenError


def draw(patients, named=None, digests=None, lesions=None, **options):
    samples = [
        Sample(f"n{i}", Path(), patient=str(patient), split=named[i] if named else "")
        for i, patient in enumerate(patients)
    ]
    digests = digests or [sample.name for sample in samples]
    drawn = draw_splits(samples, digests, lesions or [True] * len(samples), SplitConfig(**options))
    return [sample.split for sample in drawn]


COHORTS = st.lists(st.integers(0, 30), min_size=8, max_size=60).filter(lambda p: len(set(p)) > 7)


@given(COHORTS, st.integers(0, 9))
def test_a_patient_stays_in_one_split(patients, seed):
    splits = draw(patients, split_seed=seed)
    assert len(set(zip(patients, splits, strict=True))) == len(set(patients))
    assert set(splits) == {"train", "val", "test"}


@given(COHORTS)
def test_folds_test_each_image_once(patients):
    folds = [draw(patients, fold=fold, folds=4) for fold in range(4)]
    assert all(splits.count("test") == 1 for splits in zip(*folds, strict=True))


def test_fractions_and_seed():
    assert Counter(draw(range(100))) == {"train": 68, "val": 12, "test": 20}
    assert draw(range(100)) != draw(range(100), split_seed=1)


def test_validation_comes_out_of_a_named_training_split():
    named = ["train"] * 20 + ["test"] * 5
    splits = draw(range(25), named)
    assert splits[20:] == ["test"] * 5
    assert Counter(splits[:20]) == {"train": 17, "val": 3}
    assert draw(range(25), named, fold=0)[20:] == ["unused"] * 5


def test_the_papers_counts():
    assert Counter(draw(range(46), train_count=5)) == {"train": 4, "val": 1, "test": 41}
    named = draw(range(30), ["train"] * 20 + ["test"] * 10, train_count=5)
    assert Counter(named) == {"train": 4, "val": 1, "unused": 15, "test": 10}


@pytest.mark.parametrize("seed", range(5))
def test_rare_lesions_reach_every_split(seed):
    splits = draw(range(40), lesions=[True] * 3 + [False] * 37, split_seed=seed)
    assert set(splits[:3]) == {"train", "val", "test"}


def test_copies_of_a_file_stay_together():
    splits = draw(range(20), digests=[str(i // 2) for i in range(20)])
    assert splits[::2] == splits[1::2]


@pytest.mark.parametrize(("patients", "digests"), [("aab", list("xyz")), ("abc", list("xxz"))])
def test_a_leak_is_refused_by_name(patients, digests):
    with pytest.raises(DrusenError, match=r"n0 \(train\), n1 \(test\)"):
        draw(patients, ["train", "test", "val"], digests)


def test_too_few_patients():
    with pytest.raises(DrusenError, match="too few patients"):
        draw("aaaa")


@pytest.mark.parametrize("options", [{}, {"train_count": 5}])
def test_two_patients_with_lesions_go_to_training_and_validation(options):
    assert set(draw(range(40), lesions=[True] * 2 + [False] * 38, **options)[:2]) == {
        "train",
        "val",
    }
