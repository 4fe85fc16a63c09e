"""The comparisons of a whole study: each later image of an eye against that eye's baseline."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from drusen.study.metadata import ImageMetadata
from drusen.study.visits.comparison import (
    COMPARISON_COLUMNS,
    get_exclusion_reason,
    get_eye,
    judge_repeatability,
    make_unregistered_row,
)
from drusen.study.visits.order import (
    VisitOrder,
    VisitPosition,
    describe_unordered_visit,
    get_cell_text,
)
from drusen.study.visits.pairs import PairComparer, PairOutcome, VisitImage, VisitStore

CHANGE_COLUMNS = (
    *("patient", "eye", "visit", "baseline_image", "image"),
    *COMPARISON_COLUMNS,
    *("baseline_visit", "days_from_baseline"),
)
# Bounds the registrations for an image of unknown laterality, so that time stays linear.
_MAX_CANDIDATE_BASELINES = 4


@dataclass
class VisitResults:
    """What `update_visits` derives from a study.

    Attributes:
        changes: The rows of changes.csv. Each also has the path of its `view`, or None.
        metadata: By image, the user's values completed with those carried from the baseline.
        warnings: A line for each visit whose order is unknown or that did not register.
        cache_keys: The entries of the store's cache that are still in use.
    """

    changes: list[dict[str, Any]] = field(default_factory=list)
    metadata: dict[int, ImageMetadata] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    cache_keys: set[str] = field(default_factory=set)


def update_visits(
    images: Iterable[VisitImage],
    store: VisitStore,
    report_directory: Path | None = None,
    order: VisitOrder | None = None,
) -> VisitResults:
    """Compare every later image with its baseline, computing only what is not cached.

    Args:
        images: In the order in which they were added. Those without a `patient` are ignored.
        store: The images' pixels and masks, and the cache.
        report_directory: The results directory, if it has a report to write views for.
        order: Built from the whole study's labels, where `images` are only some of its patients.
            Nothing else depends on other patients.
    """
    patients: dict[str, list[VisitImage]] = defaultdict(list)
    labels = set()
    for image in images:
        if patient := get_cell_text(image.row, "patient"):
            patients[patient.casefold()].append(image)
            labels.add(_get_visit(image))
    order = order or VisitOrder(labels)
    comparer = PairComparer(store, report_directory)
    results = VisitResults(cache_keys=comparer.cache_keys)
    for patient_images in patients.values():
        if positions := order.sort_labels(map(_get_visit, patient_images)):
            _PatientTimeline(positions, comparer, results).add_images(patient_images)
    return results


class _PatientTimeline:
    """Assigns a patient's images to eyes in visit order, so that none affects an earlier one."""

    def __init__(
        self, positions: dict[str, VisitPosition], comparer: PairComparer, results: VisitResults
    ) -> None:
        self.positions = positions
        self.comparer = comparer
        self.results = results
        self.baselines: list[VisitImage] = []
        self.excluded_images: list[VisitImage] = []

    def add_images(self, images: Sequence[VisitImage]) -> None:
        ordered = [image for image in images if _get_visit(image) in self.positions]
        for image in sorted(ordered, key=lambda image: (self._get_rank(image), _get_cost(image))):
            if reason := _get_exclusion_reason(image):
                self._add_excluded_image(image, reason)
            else:
                self.comparer.cache_thumbnail(image)
                self._add_gradable_image(image)
        for image in images:
            if (label := _get_visit(image)) not in self.positions:
                if label and not _get_exclusion_reason(image):
                    self.comparer.cache_thumbnail(image)
                self._add_unregistered(None, image, describe_unordered_visit(label, self.positions))

    def _add_excluded_image(self, image: VisitImage, reason: str) -> None:
        if earlier := self._find_earlier_image(image, [*self.baselines, *self.excluded_images]):
            self._add_unregistered(earlier, image, f"the image {reason}")
        self.excluded_images.append(image)

    def _add_gradable_image(self, image: VisitImage) -> None:
        eye = _get_eye(image)
        same_eye = [baseline for baseline in self.baselines if eye and _get_eye(baseline) == eye]
        others = [
            baseline
            for baseline in self.baselines[:_MAX_CANDIDATE_BASELINES]
            if baseline not in same_eye and self._may_be_same_eye(baseline, image)
        ]
        outcomes = {}
        for baseline in *same_eye, *others:
            outcomes[baseline] = outcome = self.comparer.compare_images(baseline, image)
            if outcome.row["status"] == "ok":
                self.results.metadata[image.image_id] = replace(
                    image.metadata, **outcome.carried_fields
                )
                if self._get_rank(baseline) < self._get_rank(image):
                    self._add_row(baseline, image, outcome)
                return

        if earlier := self._find_earlier_image(image, list(outcomes)):
            self._add_row(earlier, image, outcomes[earlier])
        elif earlier := self._find_earlier_image(image, self.excluded_images):
            reason = f"the first visit's image {_get_exclusion_reason(earlier)}"
            self._add_unregistered(earlier, image, f"{reason}; this image is the baseline instead")
        # An earlier image of unknown laterality may have been of the other eye.
        if not same_eye and (eye or earlier not in outcomes):
            self.baselines.append(image)

    def _may_be_same_eye(self, baseline: VisitImage, image: VisitImage) -> bool:
        """Return whether two images that are not labelled as one eye are worth registering."""
        if not (_get_eye(baseline) and _get_eye(image)):
            return True
        is_stated = _get_stated_eye(baseline) and _get_stated_eye(image)
        return not is_stated and self._get_rank(baseline) < self._get_rank(image)

    def _find_earlier_image(
        self, image: VisitImage, candidates: Sequence[VisitImage]
    ) -> VisitImage | None:
        """Return the first candidate of an earlier visit that is not known to be the other eye."""
        eye, rank = _get_eye(image), self._get_rank(image)
        for candidate in candidates:
            is_other_eye = {eye, _get_eye(candidate)} == {"OD", "OS"}
            if not is_other_eye and self._get_rank(candidate) < rank:
                return candidate
        return None

    def _get_rank(self, image: VisitImage) -> int:
        return self.positions[_get_visit(image)].rank

    def _add_unregistered(
        self, baseline: VisitImage | None, image: VisitImage, reason: str
    ) -> None:
        self._add_row(baseline, image, PairOutcome(make_unregistered_row(reason), {}))

    def _add_row(
        self, baseline: VisitImage | None, image: VisitImage, outcome: PairOutcome
    ) -> None:
        row = dict.fromkeys(CHANGE_COLUMNS) | judge_repeatability(outcome.row)
        row |= {name: image.row.get(name) for name in ("patient", "visit", "image")}
        row |= {"eye": outcome.carried_fields.get("eye") or _get_eye(image), "view": outcome.view}
        if baseline:
            row |= {"baseline_image": baseline.row["image"], "baseline_visit": _get_visit(baseline)}
            start, end = (self.positions[_get_visit(one)].days for one in (baseline, image))
            if start is not None and end is not None:
                row["days_from_baseline"] = round(end - start)
            if row["status"] == "ok" and _differ_in_model(baseline, image):
                note = "the masks are from different models, which may explain a change"
                row["message"] = "; ".join(filter(None, (row["message"], note)))
        if row["status"] != "ok":
            self.results.warnings.append(f"unregistered: {row['image']}: {row['message']}")
        self.results.changes.append(row)


def _get_visit(image: VisitImage) -> str:
    return get_cell_text(image.row, "visit")


def _get_stated_eye(image: VisitImage) -> str | None:
    return image.metadata.eye or (image.analysis.header_eye if image.analysis else None)


def _get_eye(image: VisitImage) -> str | None:
    return get_eye(image.analysis, image.metadata) if image.analysis else image.metadata.eye


def _get_cost(image: VisitImage) -> tuple[bool, bool, float]:
    """Return a sort key that puts a visit's best baseline first: the one centred on the fovea.

    It does not read the row's measures, which may depend on a grid carried in an earlier run.
    """
    if not image.analysis:
        return True, True, 0
    landmarks, fov = image.analysis.get_landmarks(image.metadata), image.analysis.fov
    if not landmarks.fovea:
        return True, not landmarks.disc, 0
    height, width = fov.shape
    offset = abs(complex(*landmarks.fovea) - complex(width, height) / 2) / fov.diameter
    return False, not landmarks.disc, round(offset, 1)


def _get_exclusion_reason(image: VisitImage) -> str | None:
    """Return why `image` cannot be compared, as a predicate of "the image"."""
    if image.row.get("review_status") == "rejected":
        return "was rejected in review"
    if not image.analysis or image.row.get("status") == "error":
        return f"could not be graded ({image.row.get('message')})"
    return get_exclusion_reason(image.analysis)


def _differ_in_model(baseline: VisitImage, later: VisitImage) -> bool:
    has_user_mask = any(image.get_analysis().mask_source == "user" for image in (baseline, later))
    return not has_user_mask and baseline.row.get("model_id") != later.row.get("model_id")
