"""Changes to one image's record: each is remeasured from the store, without the model."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from drusen.errors import DrusenError, UngradableError, require
from drusen.grading.grade import LESION_COLUMNS
from drusen.io.images import DecodedImage
from drusen.io.tables import encode_rows
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.fov_detection import find_isolated_fov
from drusen.preprocessing.landmarks import Point
from drusen.study.analysis import ImageAnalysis
from drusen.study.identity import read_source_image
from drusen.study.landmark_validation import validate_landmarks
from drusen.study.measurement import measure
from drusen.study.metadata import SCALE_TOLERANCE, ImageMetadata
from drusen.study.record import (
    COLUMN_PREFIX,
    LANDMARK_FIELDS,
    NOTE_FIELD,
    ImageRecord,
    Review,
    Segmentation,
    UndoState,
    get_supplied_values,
    update_metadata,
)
from drusen.study.serialization import attach_blobs, encode_json, encode_mask
from drusen.study.store import Study, get_timestamp
from drusen.version import __version__

if TYPE_CHECKING:
    from drusen.study.analyzer import ImageAnalyzer

MEASURED_FIELDS = frozenset((*LANDMARK_FIELDS, "eye", "um_per_px", "scale_source"))
USER_MASK_PROVENANCE = {"target": "drusen", "model_id": "user-masks", "version": __version__}
_MAX_UNDO_DEPTH = 50


class LandmarkError(DrusenError):
    """A supplied landmark cannot belong to its image."""


class _Unchanged(Enum):
    UNCHANGED = 0


UNCHANGED = _Unchanged.UNCHANGED


def remeasure_record(study: Study, record: ImageRecord) -> ImageRecord:
    """`record` with the result and lesions of its current mask and metadata.

    Raises:
        LandmarkError: A supplied landmark is refused.
    """
    segmentation = record.segmentation
    if segmentation is None:
        return replace(record, result={}, unsaved_lesions=b"")
    if reason := segmentation.ungradable_reason:
        result = {"status": "ungradable", "message": reason}
        return replace(record, result=result, unsaved_lesions=b"")
    analysis = study.read_analysis(record)
    mask = study.read_mask(record)
    if analysis is None or mask is None:  # Migrated without them; its next analysis measures it.
        return record
    try:
        if analysis.is_graded:
            validate_landmarks(analysis, record.metadata)
    except DrusenError as error:
        raise LandmarkError(str(error)) from None
    measurement = measure(analysis, mask, _get_effective_metadata(record, analysis))
    lesions = ([lesion[column] for column in LESION_COLUMNS] for lesion in measurement.lesions)
    return replace(record, result=measurement.row, unsaved_lesions=encode_rows(lesions))


def set_values(study: Study, record: ImageRecord, values: Mapping[str, Any]) -> ImageRecord:
    """`record` with flat supplied `values` set or, for None, cleared. A moved landmark reopens."""
    values = dict(values)
    if NOTE_FIELD in values:
        record = replace(record, review=replace(record.review, note=values.pop(NOTE_FIELD)))
    metadata = update_metadata(record.metadata, values)
    if (metadata.fovea, metadata.disc) != (record.metadata.fovea, record.metadata.disc):
        metadata = replace(metadata, landmarks_verified=False)
        record = reopen_review(clear_undo_history(record))
    if record.result and any(map(values.get, LANDMARK_FIELDS)):
        record = replace(record, error="")  # These landmarks replace those that were refused.
    record = replace(record, metadata=metadata)
    return remeasure_record(study, record) if MEASURED_FIELDS & values.keys() else record


def reopen_review(record: ImageRecord) -> ImageRecord:
    """`record` as unreviewed. The history keeps the decision."""
    return replace(record, review=Review(note=record.review.note))


def clear_undo_history(record: ImageRecord) -> ImageRecord:
    """After a change from outside the page, an undo would silently revert that change too."""
    return replace(record, undo_stack=(), redo_stack=())


def attach_segmentation(
    record: ImageRecord,
    template: Segmentation,
    image: DecodedImage,
    analyze: Callable[[], tuple[ImageAnalysis, np.ndarray]],
) -> tuple[ImageRecord, Segmentation]:
    """Run `analyze`; return `record` with the new blobs, and `template` completed with them."""
    contents: dict[str, bytes] = {}
    fov: FieldOfView | None
    try:
        analysis, mask = analyze()
    except UngradableError as error:
        template = replace(template, ungradable_reason=str(error))
        fov = find_isolated_fov(image.rgb)
    else:
        contents = {"analysis": encode_json(analysis.to_dict()), "mask": encode_mask(mask)}
        fov = analysis.fov
    if fov:
        contents["fov"] = encode_json(fov.to_dict())
    record, digests = attach_blobs(record, **contents)
    is_isolated = bool(fov and fov.is_isolated)
    return record, replace(
        template, orientation=image.orientation, is_isolated=is_isolated, **digests
    )


def attach_user_mask(
    record: ImageRecord, analyzer: ImageAnalyzer, image: DecodedImage, mask: np.ndarray, source: str
) -> ImageRecord:
    """`record` with `mask` as its correction, analysed without a model."""

    def analyze_mask() -> tuple[ImageAnalysis, np.ndarray]:
        analysis, prediction = analyzer.analyze_mask(image, mask)
        return analysis, prediction.mask

    template = Segmentation(source, USER_MASK_PROVENANCE, method=__version__)
    record, correction = attach_segmentation(record, template, image, analyze_mask)
    return replace(record, correction=correction)


def save_edit(
    study: Study,
    image_id: int,
    expected_revision: int,
    reviewer: str,
    action: str,
    *,
    mask: np.ndarray | None = None,
    editor_state: bytes | None = None,
    fovea: Point | None = None,
    disc: Point | None = None,
) -> ImageRecord:
    """Store a reviewer's mask or landmarks, remeasure, and reopen the eye.

    Args:
        action: What the history calls the edit.
        mask: Booleans of the image's size. None, here and for a landmark, leaves it unchanged.
        editor_state: Stored and undone with `mask`.

    Raises:
        RevisionConflictError: The image is no longer at `expected_revision`.
        LandmarkError: A landmark is refused.
    """
    points = {"fovea": fovea, "disc": disc}
    landmarks = {
        name: (round(float(point[0]), 1), round(float(point[1]), 1))
        for name, point in points.items()
        if point is not None
    }

    def apply_edit(record: ImageRecord) -> ImageRecord:
        undo_stack = (*record.undo_stack, _get_undo_state(record))[-_MAX_UNDO_DEPTH:]
        if mask is not None:
            record = _set_reviewer_mask(study, record, mask, editor_state)
        require(record.segmentation, f"{record.image} has no result to edit: {record.error}")
        if landmarks:
            metadata = update_metadata(record.metadata, landmarks | {"landmarks_verified": True})
            record = replace(record, metadata=metadata)
        record = replace(record, undo_stack=undo_stack, redo_stack=(), error="")
        return remeasure_record(study, reopen_review(record))

    return study.update_record(image_id, apply_edit, reviewer, action or "edit", expected_revision)


def undo_edit(study: Study, image_id: int, expected_revision: int, reviewer: str) -> ImageRecord:
    """Restore the mask and landmarks from before the last `save_edit`."""

    def apply_undo(record: ImageRecord) -> ImageRecord:
        require(record.undo_stack, f"{record.image} has no edit to undo")
        redo_stack = (*record.redo_stack, _get_undo_state(record))
        moved = replace(record, undo_stack=record.undo_stack[:-1], redo_stack=redo_stack)
        return _restore_state(study, moved, record.undo_stack[-1])

    return study.update_record(image_id, apply_undo, reviewer, "undo", expected_revision)


def redo_edit(study: Study, image_id: int, expected_revision: int, reviewer: str) -> ImageRecord:
    """Revert the last `undo_edit`."""

    def apply_redo(record: ImageRecord) -> ImageRecord:
        require(record.redo_stack, f"{record.image} has no edit to redo")
        undo_stack = (*record.undo_stack, _get_undo_state(record))
        moved = replace(record, undo_stack=undo_stack, redo_stack=record.redo_stack[:-1])
        return _restore_state(study, moved, record.redo_stack[-1])

    return study.update_record(image_id, apply_redo, reviewer, "redo", expected_revision)


def save_review(
    study: Study,
    image_id: int,
    expected_revision: int,
    reviewer: str,
    *,
    status: str | _Unchanged = UNCHANGED,
    note: str | _Unchanged | None = UNCHANGED,
    pigment: bool | _Unchanged | None = UNCHANGED,
    late_amd: bool | _Unchanged | None = UNCHANGED,
) -> ImageRecord:
    """Store a decision, a note or a grade. Without `status`, a changed grade reopens the eye."""
    statuses = "accepted", "rejected", "unreviewed"
    require(
        status is UNCHANGED or status in statuses,
        f"status must be one of {', '.join(statuses)}, not {status!r}",
    )
    is_signed = status in ("accepted", "rejected")
    require(reviewer.strip() or not is_signed, "a sign-off needs the reviewer's name")
    grades = {
        COLUMN_PREFIX + column: None if value is None else str(int(value))
        for column, value in {"pigment": pigment, "late_amd": late_amd}.items()
        if value is not UNCHANGED
    }

    def apply_review(record: ImageRecord) -> ImageRecord:
        require(
            status != "accepted" or (record.result and not record.error),
            f"{record.image} has no result to accept: {record.error}",
        )
        current = get_supplied_values(record.metadata)
        changed = {name: value for name, value in grades.items() if value != current.get(name)}
        review = record.review
        if isinstance(status, str) and is_signed:
            review = Review(status, reviewer.strip(), get_timestamp(), review.note)
        elif changed or status == "unreviewed":
            review = Review(note=review.note)
        if note is not UNCHANGED:
            review = replace(review, note=(note or "").strip() or None)
        return replace(record, review=review, metadata=update_metadata(record.metadata, changed))

    action = status if isinstance(status, str) else "grade" if grades else "note"
    return study.update_record(image_id, apply_review, reviewer, action, expected_revision)


def _get_effective_metadata(record: ImageRecord, analysis: ImageAnalysis) -> ImageMetadata:
    """The supplied values, completed with those that are carried from the eye's baseline."""
    metadata = record.metadata
    if metadata.scale_source == "dicom":  # From another study's table, where it may be edited.
        scales = metadata.um_per_px or 0, analysis.header_um_per_px or 0
        if not math.isclose(*scales, rel_tol=SCALE_TOLERANCE):
            metadata = replace(metadata, scale_source="manifest")
    supplied = get_supplied_values(metadata)
    carried = {name: value for name, value in record.carried_values.items() if name not in supplied}
    if "um_per_px" not in carried:
        carried.pop("scale_source", None)
    if not carried:
        return metadata
    metadata = update_metadata(metadata, carried | {"landmarks_verified": True})
    try:
        validate_landmarks(analysis, metadata)
    except DrusenError:  # The baseline's point maps to outside this image's retina.
        metadata = replace(metadata, fovea=record.metadata.fovea, disc=record.metadata.disc)
    return metadata


def _set_reviewer_mask(
    study: Study, record: ImageRecord, mask: np.ndarray, editor_state: bytes | None
) -> ImageRecord:
    mask = np.asarray(mask, bool)
    if not (record.segmentation and record.segmentation.analysis):
        image = read_source_image(record)
        _check_mask_shape(mask, image.rgb.shape[:2])
        record = attach_user_mask(record, _load_mask_analyzer(), image, mask, "reviewer")
        assert record.correction
        if reason := record.correction.ungradable_reason:
            raise UngradableError(f"{record.image} is ungradable: {reason}")
    fov = study.read_fov(record)
    assert fov and record.segmentation
    _check_mask_shape(mask, fov.shape)
    template = record.segmentation
    content = encode_mask(mask & fov.get_full_mask())
    record, digests = attach_blobs(record, mask=content, editor_state=editor_state)
    if record.model and digests["mask"] == record.model.mask and editor_state is None:
        return replace(record, correction=None)
    correction = replace(template, source="reviewer", probability=None, threshold=None, **digests)
    return replace(record, correction=correction)


def _check_mask_shape(mask: np.ndarray, shape: tuple[int, ...]) -> None:
    require(mask.shape == tuple(shape), f"mask has shape {mask.shape}, expected {tuple(shape)}")


@functools.cache
def _load_mask_analyzer() -> ImageAnalyzer:
    # Imported here, so that opening and editing a study does not load torch.
    import torch

    from drusen.study.analyzer import ImageAnalyzer

    return ImageAnalyzer(None, torch.device("cpu"))


def _get_undo_state(record: ImageRecord) -> UndoState:
    metadata = record.metadata
    return UndoState(record.correction, metadata.fovea, metadata.disc, metadata.landmarks_verified)


def _restore_state(study: Study, record: ImageRecord, state: UndoState) -> ImageRecord:
    metadata = replace(
        record.metadata,
        fovea=state.fovea,
        disc=state.disc,
        landmarks_verified=state.landmarks_verified,
    )
    record = replace(record, correction=state.correction, metadata=metadata)
    return remeasure_record(study, reopen_review(record))
