"""The comparison of two images of a study, cached by everything that it depends on."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from drusen.errors import DrusenError, WriteError
from drusen.preprocessing.landmarks import to_point
from drusen.preprocessing.registration import (
    Registration,
    RegistrationError,
    VesselFeatures,
    extract_features,
    register_images,
)
from drusen.report.page import write_change_view
from drusen.study.analysis import ImageAnalysis
from drusen.study.metadata import ImageMetadata
from drusen.study.visits.comparison import (
    ComparisonInput,
    PairResult,
    carry_grid,
    compare_pair,
    make_unregistered_row,
)
from drusen.study.visits.thumbnail import decode_thumbnail, encode_thumbnail, get_thumbnail_key
from drusen.version import __version__


@dataclass(frozen=True, eq=False)
class VisitImage:
    """An image of a study.

    Attributes:
        image_id: The store's identifier.
        content_hash: The hash of its file.
        row: Its row of results.csv.
        analysis: None if it is ungradable or could not be read.
        metadata: The values that the user supplied, without any carried from a baseline.
        mask_hash: Changes whenever its current mask does.
    """

    image_id: int
    content_hash: str
    row: Mapping[str, Any]
    analysis: ImageAnalysis | None
    metadata: ImageMetadata
    mask_hash: str | None

    def get_analysis(self) -> ImageAnalysis:
        """Return `analysis`, for an image that is known to have one."""
        assert self.analysis
        return self.analysis


class VisitStore(Protocol):
    """The storage that comparisons use. `update_visits` calls it from the caller's thread."""

    def read_pixels(self, image_id: int) -> np.ndarray:
        """Return the upright RGB image, or raise `DrusenError` if its file is gone or changed."""

    def read_masks(self, image_id: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the current mask, and the model's own if it is stored."""

    def has_cached(self, key: str) -> bool:
        """Return whether `get_cached` would return a value."""

    def get_cached(self, key: str) -> bytes | None:
        """Return the value that `put_cached` stored."""

    def put_cached(self, key: str, value: bytes) -> None:
        """Store `value` under `key`."""


class PairOutcome(NamedTuple):
    """A pair's `COMPARISON_COLUMNS`, the result of `carry_grid`, and its view in the report."""

    row: dict[str, Any]
    carried_fields: dict[str, Any]
    view: str | None = None


class PairComparer:
    """Compares images through the store's cache, and records the cache keys in use."""

    def __init__(self, store: VisitStore, report_directory: Path | None) -> None:
        self.store = store
        self.report_directory = report_directory
        self.cache_keys: set[str] = set()
        # Pairs arrive by patient, so a few entries keep the baselines of both eyes.
        self._load_thumbnail = functools.lru_cache(6)(self._read_thumbnail)
        self._load_features = functools.lru_cache(6)(self._extract_features)

    def cache_thumbnail(self, image: VisitImage) -> None:
        """Store `image`'s thumbnail, so that it can be compared after its file has gone."""
        fov = image.get_analysis().fov
        key = get_thumbnail_key(image.content_hash, fov)
        self.cache_keys.add(key)
        # A field of view that is not isolated may show a patient's name.
        if fov.is_isolated and not self.store.has_cached(key):
            try:
                rgb = self.store.read_pixels(image.image_id)
            except DrusenError:
                return  # `compare_images` reports this, if a comparison needs the image.
            self.store.put_cached(key, encode_thumbnail(rgb, fov))

    def compare_images(self, baseline: VisitImage, later: VisitImage) -> PairOutcome:
        """Return the cached outcome of a pair, or compute and cache it."""
        registration_key = _make_key("registration", *map(_get_image_state, (baseline, later)))
        key = _make_key("change", registration_key, *map(_get_grading_state, (baseline, later)))
        self.cache_keys |= {registration_key, key}
        cached = self._read_outcome(key)
        if cached and not self._is_view_missing(cached, baseline, later):
            return cached
        try:
            outcome = self._compute_outcome(baseline, later, registration_key, key)
        except RegistrationError as error:
            outcome = PairOutcome(make_unregistered_row(str(error)), {})
        except WriteError:
            raise
        except DrusenError as error:  # Not cached, since an unreadable file may come back.
            return cached or PairOutcome(make_unregistered_row(str(error)), {})
        self.store.put_cached(key, json.dumps(outcome).encode())
        return outcome

    def _read_outcome(self, key: str) -> PairOutcome | None:
        if (content := self.store.get_cached(key)) is None:
            return None
        row, fields, view = json.loads(content)
        points = {name: to_point(fields[name]) for name in ("fovea", "disc") if name in fields}
        return PairOutcome(row, fields | points, view)

    def _is_view_missing(self, outcome: PairOutcome, *images: VisitImage) -> bool:
        if not (self.report_directory and outcome.row["status"] == "ok" and _are_isolated(*images)):
            return False
        return not (outcome.view and (self.report_directory / outcome.view).exists())

    def _compute_outcome(
        self, baseline: VisitImage, later: VisitImage, registration_key: str, key: str
    ) -> PairOutcome:
        registration = self._load_registration(baseline, later, registration_key)
        baseline_input, later_input = map(self._load_input, (baseline, later))
        result = compare_pair(baseline_input, later_input, registration)
        view = None
        if self.report_directory and _are_isolated(baseline, later):
            arrays = _render_view(baseline_input, later_input, registration, result)
            name = key.replace(":", "-")[:31]
            fov = baseline_input.analysis.fov
            view = write_change_view(self.report_directory, name, fov, *arrays)["view"]
        return PairOutcome(result.row, carry_grid(baseline_input, later_input, registration), view)

    def _load_registration(self, baseline: VisitImage, later: VisitImage, key: str) -> Registration:
        if content := self.store.get_cached(key):
            return Registration.from_dict(json.loads(content))
        registration = register_images(self._load_features(baseline), self._load_features(later))
        self.store.put_cached(key, json.dumps(registration.to_dict()).encode())
        return registration

    def _load_input(self, image: VisitImage) -> ComparisonInput:
        masks = self.store.read_masks(image.image_id)
        thumbnail = self._load_thumbnail(image)
        return ComparisonInput(image.get_analysis(), image.metadata, thumbnail, *masks)

    def _read_thumbnail(self, image: VisitImage) -> np.ndarray:
        fov = image.get_analysis().fov
        content = self.store.get_cached(get_thumbnail_key(image.content_hash, fov))
        content = content or encode_thumbnail(self.store.read_pixels(image.image_id), fov)
        return decode_thumbnail(content)

    def _extract_features(self, image: VisitImage) -> VesselFeatures:
        fov = image.get_analysis().fov
        return extract_features(self._load_thumbnail(image), fov, is_cropped=True)


def _make_key(kind: str, *values: Any) -> str:
    return f"{kind}:{hashlib.sha256(repr((__version__, values)).encode()).hexdigest()[:40]}"


def _get_image_state(image: VisitImage) -> tuple[Any, ...]:
    """Return what a registration depends on."""
    fov = image.get_analysis().fov
    outline_hash = hashlib.sha256(np.ascontiguousarray(fov.outline, float)).hexdigest()
    return image.content_hash, outline_hash, float(fov.pixel_aspect)


def _get_grading_state(image: VisitImage) -> tuple[Any, ...]:
    """Return what a comparison depends on, apart from its registration."""
    analysis, metadata = image.get_analysis(), image.metadata
    return (
        *(image.mask_hash, analysis.mask_source, image.row.get("model_id")),
        *(analysis.fovea, analysis.disc, analysis.header_um_per_px, analysis.header_eye),
        *(metadata.fovea, metadata.disc, metadata.um_per_px, metadata.eye),
        analysis.occlusion and hashlib.sha256(analysis.occlusion.labels.tobytes()).hexdigest(),
    )


def _are_isolated(*images: VisitImage) -> bool:
    return all(image.get_analysis().fov.is_isolated for image in images)


def _render_view(
    baseline: ComparisonInput,
    later: ComparisonInput,
    registration: Registration,
    result: PairResult,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the aligned image, the common retina, and the new and regressed masks."""
    shape = baseline.thumbnail.shape
    later_fov_mask = later.analysis.fov.get_box_mask(later.thumbnail.shape)
    common_mask = registration.warp_to_fixed(later_fov_mask, shape, is_cropped=True)
    common_mask &= baseline.analysis.fov.get_box_mask(shape)
    aligned_rgb = registration.warp_to_fixed(later.thumbnail, shape, is_cropped=True)
    return aligned_rgb, common_mask, *result.render_masks(registration.fixed_box, shape)
