"""Give one image of a batch its segmentation. Threads share a worker."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from drusen.errors import DrusenError, WriteError, require
from drusen.inference.device import find_device
from drusen.inference.landmarks import LOCATOR_PATH
from drusen.inference.segmenter import Prediction, Segmenter, resolve_checkpoint_path
from drusen.io.files import hash_file, hash_values
from drusen.io.images import DecodedImage
from drusen.io.masks import load_mask
from drusen.study.analysis import ImageAnalysis
from drusen.study.analyzer import DEMONSTRATION_NOTE, ImageAnalyzer
from drusen.study.editing import (
    USER_MASK_PROVENANCE,
    LandmarkError,
    attach_segmentation,
    attach_user_mask,
    clear_undo_history,
    remeasure_record,
    reopen_review,
    set_values,
)
from drusen.study.identity import COMMAND_AUTHOR, read_source_image
from drusen.study.image_files import export_image_files
from drusen.study.merge import forget_fields
from drusen.study.outputs import ExportWriter
from drusen.study.parallel import print_notice
from drusen.study.record import LANDMARK_FIELDS, ImageRecord, Segmentation
from drusen.study.request import Request
from drusen.study.serialization import attach_blobs, encode_probability
from drusen.study.store import RevisionConflictError
from drusen.study.visit_store import cache_thumbnail
from drusen.version import __version__

# The masks of two eyes overlap far less than this, and a corrected mask and its original more.
_MIN_COPY_DICE = 0.5


@dataclass(frozen=True)
class Method:
    """How a batch segments. `template` has the provenance of each result."""

    analyzer: ImageAnalyzer
    template: Segmentation


@dataclass(frozen=True)
class Job:
    """One image to analyse.

    Attributes:
        mask_path: The user's mask; None to run the model.
        mask_key: Identifies that mask's content and format.
        mask_fingerprint: Identifies one save of its file.
        same_name_record: Another image, whose exported mask has the name of `mask_path`.
        origin: The manifest's line that supplied the landmarks in this run.
    """

    record: ImageRecord
    mask_path: Path | None = None
    mask_key: str = ""
    mask_fingerprint: str = ""
    same_name_record: ImageRecord | None = None
    origin: str = ""


@dataclass
class _Outcome:
    """What one attempt produced besides the record, for the export and the messages."""

    probability: np.ndarray | None = None
    errors: list[str] = field(default_factory=list)


def load_method(request: Request) -> Method:
    """Load the model, or only the locator for `--masks`."""
    if request.masks:
        analyzer = ImageAnalyzer(None, find_device(request.device))
        return Method(analyzer, Segmentation("user", USER_MASK_PROVENANCE))
    path = resolve_checkpoint_path(request.checkpoint)
    segmenter = Segmenter.load(path, request.device)
    metadata = segmenter.metadata
    if metadata.demonstration:
        print_notice(DEMONSTRATION_NOTE)
    provenance = {
        "target": metadata.target,
        "model_id": f"{metadata.model}-{hash_file(path)[:12]}",
        "version": __version__,
    }
    method = hash_values(provenance, hash_file(LOCATOR_PATH))[:32]
    template = Segmentation("model", provenance, method, threshold=float(metadata.threshold))
    return Method(ImageAnalyzer(segmenter, segmenter.device), template)


def needs_model(record: ImageRecord, method: Method) -> bool:
    """A signed-off or corrected eye keeps its result; any other follows the batch's model."""
    if record.correction or (record.model and record.review.status != "unreviewed"):
        return False
    return record.model is None or record.model.method != method.template.method


def needs_analysis(record: ImageRecord) -> bool:
    """Whether it is an unreviewed, migrated user mask, whose field of view may include text."""
    correction = record.correction
    is_migrated = (
        correction and correction.source == "user" and correction.mask and not correction.method
    )
    return bool(is_migrated) and record.review.status == "unreviewed"


class Worker:
    """Analyses, measures, stores and exports one image at a time in each thread."""

    def __init__(
        self, request: Request, method: Method, writer: ExportWriter, has_report: bool
    ) -> None:
        self.request = request
        self.method = method
        self.writer = writer
        self.study = writer.study
        self.has_report = has_report

    def run_job(self, job: Job) -> str:
        """Return the error, or "". An error never removes an earlier result."""
        outcome = _Outcome()
        try:
            image = read_source_image(job.record)
            change, action = self._choose_change(job, image, outcome)
            record = self.study.update_record(job.record.id, change, COMMAND_AUTHOR, action)
        except WriteError:
            raise  # The next image would fail in the same way.
        except (DrusenError, MemoryError, RuntimeError, ValueError, cv2.error) as error:
            return self.record_error(job.record, str(error) or type(error).__name__)
        # If a reviewer has edited the record meanwhile, the final export writes its files.
        with suppress(RevisionConflictError):
            export_image_files(self.writer, record, self.has_report, image.rgb, outcome.probability)
            cache_thumbnail(self.study, record, image.rgb)
        self.writer.save_entries()
        return outcome.errors[-1] if outcome.errors else ""

    def record_error(self, record: ImageRecord, message: str) -> str:
        """Put `message` in the row, unless there is an earlier result; return what to print."""

        def set_error(current: ImageRecord) -> ImageRecord:
            is_kept = current.result or current.error == message
            provenance = self.method.template.provenance
            return (
                current if is_kept else replace(current, error=message, error_provenance=provenance)
            )

        is_kept = self.study.update_record(record.id, set_error).result
        return f"{message}; its earlier result stands" if is_kept else message

    def _choose_change(
        self, job: Job, image: DecodedImage, outcome: _Outcome
    ) -> tuple[Callable[[ImageRecord], ImageRecord], str]:
        def apply_user_mask(record: ImageRecord) -> ImageRecord:
            assert job.mask_path
            mask = load_mask(job.mask_path, image, self.request.mask_format)
            self._check_mask_owner(job, mask)
            changed = attach_user_mask(record, self.method.analyzer, image, mask, "user")
            digest = changed.mask_hash or ""
            last_supplied = record.last_supplied | {
                "mask": job.mask_key,
                "mask_file": job.mask_fingerprint,
                "mask_pixels": digest,
            }
            # A copy of the exported correction, or another save of the mask that it corrected.
            known_digests = record.mask_hash, record.last_supplied.get("mask_pixels")
            if record.correction and digest in known_digests and not needs_analysis(record):
                return replace(record, last_supplied=last_supplied)
            if digest != record.mask_hash:
                changed = reopen_review(changed)
            changed = replace(clear_undo_history(changed), last_supplied=last_supplied)
            return self._measure_record(changed, job, outcome)

        def apply_stored_mask(record: ImageRecord) -> ImageRecord:
            if not needs_analysis(record):
                return record
            mask = self.study.read_mask(record)
            require(
                mask is not None and mask.shape == image.rgb.shape[:2], "its mask has another size"
            )
            assert mask is not None
            changed = attach_user_mask(record, self.method.analyzer, image, mask, "user")
            last_supplied = record.last_supplied | {"mask_pixels": changed.mask_hash or ""}
            changed = replace(changed, last_supplied=last_supplied)
            return self._measure_record(changed, job, outcome)

        def apply_model(record: ImageRecord) -> ImageRecord:
            # A reviewer may have corrected or signed off the eye since the batch was planned.
            if not needs_model(record, self.method):
                outcome.probability = None
                return record
            return self._measure_record(self._run_model(record, image, outcome), job, outcome)

        if job.mask_path:
            return apply_user_mask, f"mask from {job.mask_path.name}"
        if needs_analysis(job.record):
            return apply_stored_mask, "analysed the migrated mask"
        return apply_model, "segmented"

    def _check_mask_owner(self, job: Job, mask: np.ndarray) -> None:
        """Refuse the file that corrected the other image, or an edited copy of its mask."""
        if not (other := job.same_name_record):
            return
        if other.last_supplied.get("mask") == job.mask_key:
            is_foreign = other.last_supplied.get("mask_file") == job.mask_fingerprint
        else:
            own_dice, other_dice = (
                _compute_dice(mask, self.study.read_mask(self.study.get_record(one.id)))
                for one in (job.record, other)
            )
            is_foreign = other_dice > max(own_dice, _MIN_COPY_DICE)
        require(
            not is_foreign,
            f"{job.mask_path} is the mask of {other.image}. If it is right for this image, "
            f"save it as {job.record.name}.png in {self.request.masks}",
        )

    def _run_model(
        self, record: ImageRecord, image: DecodedImage, outcome: _Outcome
    ) -> ImageRecord:
        predictions: list[Prediction] = []

        def analyze_image() -> tuple[ImageAnalysis, np.ndarray]:
            analysis, prediction = self.method.analyzer.analyze(image)
            predictions.append(prediction)
            return analysis, prediction.mask

        record, model = attach_segmentation(record, self.method.template, image, analyze_image)
        if predictions and (working := predictions[0].working_probability) is not None:
            outcome.probability = predictions[0].probability
            levels = cv2.convertScaleAbs(working, alpha=255)
            record, digests = attach_blobs(record, probability=encode_probability(levels))
            model = replace(model, **digests)
        # A redo would restore a correction of the earlier model's mask over this one.
        return replace(record, model=model, redo_stack=())

    def _measure_record(self, record: ImageRecord, job: Job, outcome: _Outcome) -> ImageRecord:
        try:
            return remeasure_record(self.study, replace(record, error=""))
        except LandmarkError as error:
            message = f"{job.origin}: {error}" if job.origin else str(error)
        if record.result:  # The landmarks were accepted once, so only the user may discard them.
            message += ". Correct it, or use --discard landmarks"
            outcome.errors.append(message)
            return replace(
                record, result={"status": "error", "message": message}, unsaved_lesions=b""
            )
        outcome.errors.append(message)
        last_supplied = forget_fields(record.last_supplied, LANDMARK_FIELDS)
        record = replace(record, error=message, last_supplied=last_supplied)
        return set_values(self.study, record, dict.fromkeys(LANDMARK_FIELDS))


def _compute_dice(mask: np.ndarray, other: np.ndarray | None) -> float:
    if other is None or other.shape != mask.shape:
        return 0.0
    total = int(np.count_nonzero(mask) + np.count_nonzero(other))
    return float(2 * np.count_nonzero(mask & other) / max(total, 1))
