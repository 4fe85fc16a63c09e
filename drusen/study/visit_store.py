"""Connects `drusen.study.visits` to the store: its inputs, its cache and what it carries over."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from drusen.errors import DrusenError
from drusen.io.files import hash_values
from drusen.report.page import has_report
from drusen.study.editing import LandmarkError, remeasure_record
from drusen.study.identity import read_source_image
from drusen.study.metadata import ImageMetadata
from drusen.study.parallel import print_notice, run_in_threads
from drusen.study.record import ImageRecord
from drusen.study.store import ImageNotFoundError, RevisionConflictError, Study
from drusen.study.visits import VisitImage, encode_thumbnail, get_thumbnail_key, update_visits
from drusen.study.visits.order import VisitOrder, get_cell_text
from drusen.version import __version__

_CARRIED_FIELDS = ("fovea", "disc", "eye", "um_per_px", "scale_source")


class _PatientResult(NamedTuple):
    """A patient's rows of changes.csv, the carried values by image id, and the cache keys used."""

    changes: list[dict[str, Any]]
    carried: dict[str, dict[str, Any]]
    cache_keys: list[str]


class StudyVisitStore:
    """The `VisitStore` of one patient's records.

    Attributes:
        has_missing_source: An image file could not be read, so the result may improve later.
    """

    def __init__(self, study: Study, records: Iterable[ImageRecord], cached_keys: set[str]) -> None:
        self.study = study
        self.records = {record.id: record for record in records}
        self.cached_keys = cached_keys
        self.has_missing_source = False

    def read_pixels(self, image_id: int) -> np.ndarray:
        """The upright RGB image."""
        try:
            return read_source_image(self.records[image_id]).rgb
        except DrusenError:
            self.has_missing_source = True
            raise

    def read_masks(self, image_id: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The measured mask and the model's own."""
        record = self.records[image_id]
        mask = self.study.read_mask(record)
        assert mask is not None
        return mask, self.study.read_model_mask(record) if record.correction else mask

    def has_cached(self, key: str) -> bool:
        """Whether `get_cached` has a value."""
        return key in self.cached_keys

    def get_cached(self, key: str) -> bytes | None:
        """What `put_cached` stored."""
        rows = self.study.database.execute("SELECT value FROM visit_cache WHERE key = ?", key)
        return rows[0][0] if rows else None

    def put_cached(self, key: str, value: bytes) -> None:
        """Store and commit a value."""
        self.study.database.execute("REPLACE INTO visit_cache VALUES (?, ?)", key, value)
        self.cached_keys.add(key)


def cache_thumbnail(study: Study, record: ImageRecord, rgb: np.ndarray) -> None:
    """Store what a comparison needs of an image that is decoded now, to spare a second decode."""
    has_visit = all(map(record.metadata.get_identifier, ("patient", "visit")))
    if has_visit and record.content_hash and record.mask_hash and record.view:
        fov = study.read_fov(record)
        assert fov
        key = get_thumbnail_key(record.content_hash, fov)
        statement = "INSERT OR IGNORE INTO visit_cache VALUES (?, ?)"
        study.database.execute(statement, key, encode_thumbnail(rgb, fov))


def compare_visits(study: Study) -> None:
    """Compare each eye's visits, remeasure where the carried grid changed, and store the rows.

    Only the patients whose images have changed are looked at again.
    """
    records = [record for record in study.list_records() if record.has_row]
    patients = defaultdict(list)
    for record in records:
        if patient := get_cell_text(record.metadata.extra_columns, "patient"):
            patients[patient.casefold()].append(record)
    order = VisitOrder({_get_visit(record) for group in patients.values() for record in group})
    sort_labels = functools.cache(order.sort_labels)
    report_directory = study.directory if has_report(study.directory) else None
    groups = {}
    for group in patients.values():
        if positions := sort_labels(tuple(map(_get_visit, group))):
            states = [
                (one.id, one.revision, one.image, one.content_hash, one.error) for one in group
            ]
            groups[hash_values(__version__, bool(report_directory), positions, states)] = group

    stored = dict(study.database.execute("SELECT key, value FROM patient_results"))
    results = {key: _PatientResult(*json.loads(stored[key])) for key in groups if key in stored}
    outdated = [key for key in groups if key not in results or _lacks_view(study, results[key])]
    cached_keys = {key for (key,) in study.database.execute("SELECT key FROM visit_cache")}

    def compare_patient(key: str) -> None:
        store = StudyVisitStore(study, groups[key], cached_keys)
        # Whoever changed one of the records meanwhile exports the study again.
        with suppress(RevisionConflictError, ImageNotFoundError):
            results[key] = _compute_patient_result(store, order, report_directory)
            if not store.has_missing_source:
                statement = "REPLACE INTO patient_results VALUES (?, ?)"
                study.database.execute(statement, key, json.dumps(results[key]))

    run_in_threads(compare_patient, outdated, "Comparing visits", unit="patient")
    current = [results[key] for key in groups if key in results]
    if len(current) == len(groups):
        used_keys = {key for result in current for key in result.cache_keys}
        _delete_rows(study, "visit_cache", cached_keys - used_keys)
    _delete_rows(study, "patient_results", stored.keys() - groups.keys())
    study.set_setting("changes", [row for result in current for row in result.changes])
    carried = {int(key): values for result in current for key, values in result.carried.items()}
    skipped_ids = {record.id for key in groups.keys() - results.keys() for record in groups[key]}
    _carry_values(study, [one for one in records if one.id not in skipped_ids], carried)


def _compute_patient_result(
    store: StudyVisitStore, order: VisitOrder, report_directory: Path | None
) -> _PatientResult:
    images = [
        VisitImage(
            record.id,
            record.content_hash or f"record-{record.id}",
            record.to_row(),
            store.study.read_analysis(record) if record.mask_hash else None,
            record.metadata,
            record.mask_hash,
        )
        for record in store.records.values()
    ]
    results = update_visits(images, store, report_directory, order)
    for warning in results.warnings:
        print_notice(warning)
    carried = {
        str(image_id): _get_carried_values(store.records[image_id].metadata, metadata)
        for image_id, metadata in results.metadata.items()
    }
    return _PatientResult(results.changes, carried, sorted(results.cache_keys))


def _carry_values(
    study: Study, records: Iterable[ImageRecord], carried: Mapping[int, dict[str, Any]]
) -> None:
    def remeasure_image(image_id: int) -> None:
        values = carried.get(image_id, {})
        with suppress(LandmarkError, ImageNotFoundError):
            study.update_record(
                image_id, lambda one: remeasure_record(study, replace(one, carried_values=values))
            )

    outdated = [
        record.id for record in records if record.carried_values != carried.get(record.id, {})
    ]
    run_in_threads(remeasure_image, outdated, "Carrying scales")


def _get_carried_values(supplied: ImageMetadata, completed: ImageMetadata) -> dict[str, Any]:
    """The fields that `completed` adds to `supplied`, as JSON gives them back."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name in _CARRIED_FIELDS
        if (value := getattr(completed, name)) != getattr(supplied, name)
    }


def _get_visit(record: ImageRecord) -> str:
    return get_cell_text(record.metadata.extra_columns, "visit")


def _lacks_view(study: Study, result: _PatientResult) -> bool:
    views = filter(None, (row["view"] for row in result.changes))
    return not all(os.path.exists(f"{study.directory}/{view}") for view in views)  # noqa: PTH110


def _delete_rows(study: Study, table: str, keys: Iterable[str]) -> None:
    study.database.execute_many(f"DELETE FROM {table} WHERE key = ?", [(key,) for key in keys])
