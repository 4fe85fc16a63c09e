"""The public collections' labels and splits, and the model card's statistics."""

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from benchmarks.bundled import compute_auroc, compute_kappa
from drusen.data.sources.public import PublicSource
from drusen.io.tables import write_csv


@pytest.fixture
def root(tmp_path):
    rows = [
        {"image": f"images/{n}_l{field}.jpg", "patient": n, "eye": "OS"}
        | {"clarity": (4, 6, 8)[n % 3], "retinopathy_grade": 0}
        for n in range(30)
        for field in (1, 2)
    ]
    write_csv(tmp_path / "deepdrid/labels.csv", rows)
    return tmp_path


def test_a_borderline_grade_is_no_label_and_patients_stay_in_one_split(root):
    samples = PublicSource(str(root), collections=["deepdrid"]).samples(root)
    assert [s.auxiliary_labels.get("ungradable") for s in samples[:6:2]] == [True, None, False]
    assert len({(sample.patient, sample.split) for sample in samples}) == 30
    assert {sample.split for sample in samples} == {"train", "val", "test"}


def test_pseudo_labels_reach_training_images_only(root):
    names = [sample.name for sample in PublicSource(str(root), None, ["deepdrid"]).samples(root)]
    rows = [{"image": name, "drusen": 1, "mask": "a.png"} for name in names]
    write_csv(root / "model/pseudo_labels.csv", rows)
    source = PublicSource(str(root), collections=["deepdrid"], pseudo_labels=str(root / "model"))
    assert {(sample.split, sample.label, sample.mask) for sample in source.samples(root)} == {
        ("train", True, root / "model/a.png"),
        ("val", None, None),
        ("test", None, None),
    }


def test_the_benchmarks_statistics_equal_scikit_learns():
    rng = np.random.default_rng(0)
    labels = rng.random(200) < 0.3
    values = rng.integers(0, 4, 200) + labels  # With ties.
    assert compute_auroc(labels, values) == pytest.approx(roc_auc_score(labels, values))
    assert compute_kappa(labels, values > 2) == pytest.approx(cohen_kappa_score(labels, values > 2))
