import functools
from dataclasses import replace

import pytest

from drusen.preprocessing.fov_detection import find_fov
from drusen.study.metadata import ImageMetadata
from drusen.study.visits import pairs, update_visits
from drusen.study.visits.comparison import COMPARISON_COLUMNS
from drusen.study.visits.order import VisitOrder
from tests.visits.helpers import (
    BASELINE_CAMERA,
    LATER_CAMERA,
    NARROW_CAMERA,
    MemoryStore,
    compute_disc_area,
    make_input,
)

DRUSEN = [(900, -800, 220), (-1700, 1000, 130)]


@functools.cache
def get_source(name):
    if name == "other":  # A vertical flip has other vessels and the same laterality.
        source = get_source("later")
        rgb = LATER_CAMERA.capture_image()[0][::-1].copy()
        fov = find_fov(rgb)
        return source._replace(analysis=replace(source.analysis, fov=fov), thumbnail=rgb[fov.box])
    if name == "narrow":
        return make_input(NARROW_CAMERA, DRUSEN, disc=None)
    return make_input(BASELINE_CAMERA) if name == "baseline" else make_input(LATER_CAMERA, DRUSEN)


@pytest.fixture(scope="module")
def shared_cache():
    return {}


@pytest.fixture
def store(shared_cache):
    """A store whose cache outlives the test, so that each pair is registered once."""
    store = MemoryStore()
    store.cache = shared_cache
    return store


def add_visits(store, **visits):
    for name, visit in visits.items():
        store.add_image(name, visit, None if name == "dark" else get_source(name))
    return update_visits(store.images, store)


def summarise_changes(results):
    return [(row["baseline_image"], row["image"], row["status"]) for row in results.changes]


def test_later_images_are_compared_with_the_first_visit(store):
    results = add_visits(store, narrow="Mar-26", later="Nov-25", baseline="Jan-25")
    assert summarise_changes(results) == [("baseline", "later", "ok"), ("baseline", "narrow", "ok")]
    for row, days in zip(results.changes, (304, 424), strict=True):
        assert row["new_area_mm2"] == pytest.approx(compute_disc_area(DRUSEN), rel=0.05)
        assert (row["patient"], row["eye"], row["days_from_baseline"]) == ("p1", "OS", days)
    assert {key: one.scale_source for key, one in results.metadata.items()} == dict.fromkeys(
        (0, 1), "baseline"
    )
    assert not results.warnings


@pytest.mark.parametrize(("name", "visit"), [("narrow", "3"), ("other", "3"), ("narrow", "extra")])
def test_later_visit_changes_no_earlier_row(store, name, visit):
    before = add_visits(store, baseline="1", later="2")
    after = add_visits(store, **{name: visit})
    assert after.changes[:-1] == before.changes
    assert after.metadata[1] == before.metadata[1]
    assert 0 not in after.metadata


def test_image_of_another_eye_has_no_numbers(store):
    results = add_visits(store, baseline="1", other="2", later="3")
    assert summarise_changes(results) == [
        ("baseline", "other", "unregistered"),
        ("baseline", "later", "ok"),
    ]
    assert all(results.changes[0][column] is None for column in COMPARISON_COLUMNS[2:])
    assert "different eyes" in results.changes[0]["message"]
    assert results.warnings == [f"unregistered: other: {results.changes[0]['message']}"]
    assert 1 not in results.metadata


def test_patients_and_stated_eyes_are_kept_apart(store):
    store.add_image("a", "1", get_source("baseline"), metadata=ImageMetadata(eye="OS"))
    store.add_image("b", "2", get_source("later"), metadata=ImageMetadata(eye="OD"))
    for patient in "p2", "NA", "":
        store.add_image(patient, "2", get_source("later"), patient)
        store.add_image(patient, "2" if patient == "p2" else "3", get_source("later"), patient)
    assert update_visits(store.images, store).changes == []


def test_baseline_of_unknown_laterality_is_found_by_registration(store):
    results = add_visits(store, narrow="1", later="2")
    assert summarise_changes(results) == [("narrow", "later", "ok")]
    assert results.changes[0]["eye"] == "OS"


def test_second_image_of_the_first_visit_shares_the_grid_but_is_no_change(store):
    results = add_visits(store, narrow="1", baseline="1")
    assert results.changes == []
    assert list(results.metadata) == [0]


def test_ungradable_first_visit_passes_the_baseline_on(store):
    results = add_visits(store, dark="1", baseline="2", later="3")
    assert summarise_changes(results) == [
        ("dark", "baseline", "unregistered"),
        ("baseline", "later", "ok"),
    ]
    assert "too dark" in results.changes[0]["message"]


def test_rejected_and_ungradable_later_images_are_unregistered(store):
    store.add_image("rejected", "2", get_source("later"), review_status="rejected")
    messages = [row["message"] for row in add_visits(store, baseline="1", dark="3").changes]
    assert messages == [
        "the image was rejected in review",
        "the image could not be graded (too dark)",
    ]


def test_ambiguous_order_gets_a_message(store):
    results = add_visits(store, baseline="01/02/2026", later="02/01/2026")
    assert summarise_changes(results) == [(None, "later", "unregistered")]
    assert '"02/01/2026" relative to "01/02/2026"' in results.warnings[0]
    assert not results.metadata

    month_first = VisitOrder(["03/25/2026"])
    results = update_visits(store.images, store, order=month_first)
    assert summarise_changes(results) == [("baseline", "later", "ok")]


def test_only_changed_pairs_are_recomputed_and_originals_are_read_once(monkeypatch, tmp_path):
    calls = []
    for name in "extract_features", "register_images":
        function = getattr(pairs, name)
        monkeypatch.setattr(
            pairs, name, lambda *a, f=function, **k: calls.append(f.__name__) or f(*a, **k)
        )
    store = MemoryStore()
    add_visits(store, baseline="1")
    del store.pixels[0]
    first = add_visits(store, later="2", narrow="3")
    assert (calls.count("extract_features"), calls.count("register_images")) == (3, 2)
    assert store.read_counts == {"pixels": 3, "masks": 4}
    assert first.cache_keys == store.cache.keys()

    assert update_visits(store.images, store) == first
    assert store.read_counts == {"pixels": 3, "masks": 4}

    store.masks[1] = store.masks[1][0] & False, None
    store.images[1] = replace(store.images[1], mask_hash="edited")
    edited = update_visits(store.images, store)
    assert (edited.changes[0]["area_mm2"], edited.changes[1]) == (0, first.changes[1])
    assert store.read_counts == {"pixels": 3, "masks": 6}
    assert len(store.cache.keys() - edited.cache_keys) == 1

    view = update_visits(store.images, store, tmp_path).changes[1]["view"]
    assert '"new":"M' in (tmp_path / view).read_text()
    assert len(calls) == 5


def test_moved_baseline_fovea_moves_the_later_grid(store):
    before = add_visits(store, baseline="1", later="2").metadata[1].fovea
    x, y = store.images[0].analysis.fovea
    store.images[0] = replace(store.images[0], metadata=ImageMetadata(fovea=(x + 30, y)))
    after = update_visits(store.images, store).metadata[1].fovea
    assert after[0] - before[0] == pytest.approx(30, abs=2)


def test_missing_original_is_reported_and_retried():
    store = MemoryStore()
    store.add_image("baseline", "1", get_source("baseline"))
    pixels = store.pixels.pop(0)
    assert add_visits(store, later="2").changes[0]["message"] == "image 0: no such file"
    store.pixels[0] = pixels
    assert update_visits(store.images, store).changes[0]["status"] == "ok"


def test_no_picture_is_kept_of_a_field_that_is_not_isolated(tmp_path):
    store, source = MemoryStore(), get_source("later")
    fov = replace(source.analysis.fov, is_isolated=False)
    store.add_image("baseline", "1", get_source("baseline"))
    store.add_image("later", "2", source._replace(analysis=replace(source.analysis, fov=fov)))
    (row,) = update_visits(store.images, store, tmp_path).changes
    assert (row["status"], row["view"]) == ("ok", None)
    assert not any(tmp_path.iterdir())
    assert sum(key.startswith("thumbnail") for key in store.cache) == 1
