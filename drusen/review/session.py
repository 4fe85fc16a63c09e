"""What the page shows of one image, and the edits that it makes, on an open study."""

from typing import Any

import numpy as np

from drusen.errors import DrusenError, require
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.pipeline import upsample_probability
from drusen.report import page
from drusen.review.edits import (
    BrushEdit,
    DeleteEdit,
    EditRequest,
    LandmarkEdit,
    LassoEdit,
    MaskEdit,
    RestoreEdit,
    ReviewEdit,
    ThresholdEdit,
)
from drusen.review.mask_state import MaskState, decode_threshold
from drusen.review.sources import SourceCache, has_probability, read_isolated_fov
from drusen.review.strokes import (
    Region,
    get_origin,
    rasterize_polygon,
    rasterize_stroke,
    select_lesion,
    shift_region,
)
from drusen.study.editing import redo_edit, save_edit, save_review, undo_edit
from drusen.study.identity import is_source_intact
from drusen.study.record import ImageRecord
from drusen.study.store import RevisionConflictError, Study

_DETAIL_PX = 4096


class ReviewSession:
    """Holds no state of its own but a cache, so that any number of tabs and servers agree."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.sources = SourceCache(study)

    def describe_image(self, record: ImageRecord) -> dict[str, Any]:
        """The record's row, view, history and editing state, as JSON values."""
        editor_state = self.study.read_editor_state(record)
        threshold = decode_threshold(editor_state) if editor_state else record.model_threshold
        return {
            "row": page.select_cells(record.to_row()),
            "view": self._describe_view(record),
            "version": record.version,
            "revision": record.revision,
            "can_undo": record.can_undo,
            "can_redo": record.can_redo,
            "can_reset": bool(record.correction and record.model and record.model.mask),
            "threshold": threshold if has_probability(record) else None,
            "missing_path": None if is_source_intact(record) else record.location,
            "history": self.study.read_history(record.id),
        }

    def encode_picture(self, record: ImageRecord, is_detailed: bool) -> bytes:
        """A JPEG of the retina: the report's own if there is one, unless `is_detailed`."""
        if record.view and not is_detailed:
            path = (self.study.directory / record.view).with_suffix(".jpg")
            if path.is_file():
                return path.read_bytes()
        source = self.sources.load_source(record)
        max_px = _DETAIL_PX if is_detailed else page.PICTURE_PX
        return page.encode_picture(source.crop, source.fov, max_px)

    def apply_edit(self, image_id: int, request: EditRequest) -> ImageRecord:
        """Save the edit, and return the new record; or the same one if it changes nothing."""
        record = self.study.get_record(image_id)
        if record.revision != request.revision:
            raise RevisionConflictError(f"{record.image} was changed elsewhere")
        target = self.study, image_id, request.revision, request.reviewer
        match edit := request.edit:
            case ReviewEdit():
                values = edit.model_dump(exclude={"kind"}, exclude_unset=True)
                return save_review(*target, **values)
            case RestoreEdit(kind="undo"):
                return undo_edit(*target)
            case RestoreEdit(kind="redo"):
                return redo_edit(*target)
            case RestoreEdit():
                mask = self.study.read_model_mask(record)
                require(mask is not None, f"{record.image} has no mask from a model")
                return save_edit(*target, "reset to the model's mask", mask=mask)
            case LandmarkEdit(kind="fovea"):
                return save_edit(*target, "move the fovea", fovea=edit.point)
            case LandmarkEdit():
                return save_edit(*target, "move the disc", disc=edit.point)
            case _:
                fov = read_isolated_fov(self.study, record)
                state = self._read_mask_state(record, fov)
                if action := self._edit_mask(record, fov, state, edit):
                    return save_edit(*target, action, mask=state.mask, editor_state=state.encode())
                return record

    def _describe_view(self, record: ImageRecord) -> dict[str, Any] | None:
        fov = self.study.read_fov(record)
        if not (fov and fov.is_isolated):
            return None
        mask = self.study.read_mask(record)
        has_detail = fov.box_size.max() > page.PICTURE_PX
        return {
            "picture": f"api/images/{record.id}/picture",
            "detail": f"api/images/{record.id}/detail" if has_detail else None,
            "box": page.get_view_box(fov),
            "diameter": fov.diameter,
            "outlines": "" if mask is None else page.trace_contours(mask),
        }

    def _read_mask_state(self, record: ImageRecord, fov: FieldOfView) -> MaskState:
        mask = self.study.read_mask(record)
        mask = np.zeros(fov.shape, bool) if mask is None else np.require(mask, requirements="W")
        if content := self.study.read_editor_state(record):
            return MaskState.decode(mask, content)
        # A supplied mask is a person's decision wherever it differs from the model's.
        model_mask = self.study.read_model_mask(record) if record.correction else None
        locked = np.zeros_like(mask) if model_mask is None else mask != model_mask
        return MaskState(mask, locked, record.model_threshold)

    def _edit_mask(
        self, record: ImageRecord, fov: FieldOfView, state: MaskState, edit: MaskEdit
    ) -> str | None:
        """Change `state`; return the history's name for the edit, or None if it has no effect."""
        region: Region | None
        match edit:
            case ThresholdEdit(threshold=threshold):
                state.apply_threshold(threshold, self._threshold_model(record, fov, threshold))
                return f"threshold {threshold:.2f}"
            case DeleteEdit():
                region = select_lesion(state.mask, np.array(edit.point), edit.radius)
                return "delete a lesion" if region and state.paint(region, False) else None
            case LassoEdit():
                region = rasterize_polygon(np.array(edit.points), fov.shape)
                return "delete a region" if state.paint(region, False) else None
            case BrushEdit():
                region = self._select_with_brush(record, fov, state.mask, edit)
                action = f"{'add' if edit.is_adding else 'erase'} with the {edit.kind}"
                return action if state.paint(region, edit.is_adding) else None

    def _select_with_brush(
        self, record: ImageRecord, fov: FieldOfView, mask: np.ndarray, edit: BrushEdit
    ) -> Region:
        origin = get_origin(fov.box)
        points = np.array(edit.points) - origin
        if edit.kind == "brush":
            fov_mask = fov.get_box_mask()
            box, pixels = rasterize_stroke(points, edit.radius, fov_mask.shape)
            region = Region(box, pixels & fov_mask[box])
        else:
            smart_brush = self.sources.load_smart_brush(record)
            region = smart_brush.select(
                mask[fov.box], points, edit.radius, edit.reach, edit.is_adding
            )
        return shift_region(region, origin)

    def _threshold_model(
        self, record: ImageRecord, fov: FieldOfView, threshold: float
    ) -> np.ndarray:
        levels = self.study.read_probability(record) if has_probability(record) else None
        if levels is None or record.model_threshold is None:
            raise DrusenError(f"the study has no probability map of {record.image}")
        # The stored map is rounded to 8 bits, so only the stored mask is exactly the model's.
        if round(threshold, 2) == round(record.model_threshold, 2):
            return np.asarray(self.study.read_model_mask(record))
        return upsample_probability(fov, levels.astype(np.float32)) >= 255 * threshold
