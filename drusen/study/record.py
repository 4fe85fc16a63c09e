"""The stored state of one image. These dataclasses' field names are part of the file format."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from drusen.io.files import hash_values
from drusen.io.tables import round_as_written
from drusen.preprocessing.landmarks import Point
from drusen.report.priority import compute_review_priority
from drusen.study.columns import RESULT_COLUMNS
from drusen.study.metadata import ImageMetadata

# In a flat mapping of supplied values, this prefix keeps a user's column named "fovea" apart from
# the landmark.
COLUMN_PREFIX = "column:"
LANDMARK_FIELDS = ("fovea", "disc")
NOTE_FIELD = "review_note"
ROW_ID_PATTERN = re.compile(r"r[0-9a-f]*-[0-9a-f]{8}")
_CONTENT_ID_LENGTH = 12
_EMPTY_ROW = dict.fromkeys(RESULT_COLUMNS)


@dataclass(frozen=True)
class Segmentation:
    """A mask with its analysis, or the reason why there is none.

    Attributes:
        source: `model`, `user` or `reviewer`.
        provenance: The `target`, `model_id` and `version` cells.
        method: Identifies the weights and the code. A model segmentation with another is renewed.
            It is empty in a migrated segmentation.
        orientation: The image's EXIF orientation.
        is_isolated: The retina can be cut out of the image, so the report may show it.
        threshold: The model's, which turned `probability` into `mask`.
        mask, analysis, fov, probability, editor_state: Blob digests.
    """

    source: str
    provenance: dict[str, str]
    method: str = ""
    ungradable_reason: str = ""
    orientation: int = 1
    is_isolated: bool = False
    threshold: float | None = None
    mask: str | None = None
    analysis: str | None = None
    fov: str | None = None
    probability: str | None = None
    editor_state: str | None = None


@dataclass(frozen=True)
class Review:
    """A reviewer's decision. `status` is `unreviewed`, `accepted` or `rejected`."""

    status: str = "unreviewed"
    reviewer: str | None = None
    time: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class UndoState:
    """What an undo or a redo restores."""

    correction: Segmentation | None
    fovea: Point | None
    disc: Point | None
    landmarks_verified: bool


@dataclass(frozen=True)
class ImageRecord:
    """One image of a study.

    Attributes:
        location: The absolute path.
        label: The path as the user gave it.
        name: The stem of the exported mask, below `masks/`. It never changes.
        content_hash: The file's SHA-256; None until the file has been read.
        signature: The file's status when it was hashed. While that holds, it is not hashed again.
        version: Counts the saves, to detect a concurrent one.
        revision: Counts the history events, to detect an edit that was made on an outdated view.
        is_replaced: `location` now holds other content.
        former_locations: Where the image was before it moved.
        stale_file_id: Supplied files up to this id describe earlier content at `location`.
        metadata: What the user supplied.
        carried_values: What the eye's baseline provides where `metadata` does not.
        last_supplied: By field, what an input file last gave. A repeat does not undo a correction.
        model: The model's own segmentation, which is kept beside `correction`.
        result: The measured cells of the row.
        error: Why the row has no measures. The next run tries again.
        error_provenance: That of the run that failed, for a record without a segmentation.
        view_key: The stem of the image's files in `report/`.
        format_1_source: For a migrated record without `content_hash`, what identifies its file.
        unsaved_blobs, unsaved_lesions: Content that the next save writes.
    """

    location: str
    label: str
    name: str
    content_hash: str | None = None
    signature: str | None = None
    id: int = 0
    version: int = 0
    revision: int = 0
    row_id: str = ""
    is_replaced: bool = False
    former_locations: tuple[str, ...] = ()
    stale_file_id: int = 0
    metadata: ImageMetadata = field(default_factory=ImageMetadata)
    carried_values: dict[str, Any] = field(default_factory=dict)
    last_supplied: dict[str, str] = field(default_factory=dict)
    model: Segmentation | None = None
    correction: Segmentation | None = None
    result: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    error_provenance: dict[str, str] = field(default_factory=dict)
    review: Review = Review()
    undo_stack: tuple[UndoState, ...] = ()
    redo_stack: tuple[UndoState, ...] = ()
    exports_probability: bool = False
    view_key: str = ""
    format_1_source: dict[str, str] | None = None
    unsaved_blobs: dict[str, bytes] = field(default_factory=dict, repr=False)
    unsaved_lesions: bytes | None = field(default=None, repr=False)

    @property
    def path(self) -> Path:
        """The image file."""
        return Path(self.location)

    @property
    def image(self) -> str:
        """The `image` cell, which is unique in the study."""
        return f"{self.label} (replaced {self.id})" if self.is_replaced else self.label

    @property
    def content_id(self) -> str:
        """The part of `row_id` that identifies the content. A spreadsheet keeps it as text."""
        return "r" + (self.content_hash or "")[:_CONTENT_ID_LENGTH]

    @property
    def segmentation(self) -> Segmentation | None:
        """The one that is measured."""
        return self.correction or self.model

    @property
    def mask_hash(self) -> str | None:
        """The digest of the measured mask."""
        return self.segmentation.mask if self.segmentation else None

    @property
    def model_threshold(self) -> float | None:
        """The threshold of the stored probability map."""
        return self.model.threshold if self.model else None

    @property
    def view(self) -> str | None:
        """The report's script for this image, relative to the study's directory."""
        if not (self.segmentation and self.segmentation.is_isolated):
            return None
        return f"report/{self.view_key or self.id}.js"

    @property
    def can_undo(self) -> bool:
        """Whether a reviewer's edit can be undone."""
        return bool(self.undo_stack)

    @property
    def can_redo(self) -> bool:
        """Whether an undone edit can be redone."""
        return bool(self.redo_stack)

    @property
    def has_row(self) -> bool:
        """False between registration and the first analysis."""
        return bool(self.result or self.error)

    @property
    def has_measures(self) -> bool:
        """Whether the exports show its result and lesions."""
        return bool(self.result) and not self.error and self.review.status != "rejected"

    def iterate_blob_digests(self) -> Iterator[str]:
        """Every blob that the record refers to."""
        corrections = [state.correction for state in (*self.undo_stack, *self.redo_stack)]
        for one in filter(None, [self.model, self.correction, *corrections]):
            digests = one.mask, one.analysis, one.fov, one.probability, one.editor_state
            yield from filter(None, digests)

    def get_status(self) -> str:
        """The `status` cell."""
        if self.has_measures:
            return str(self.result["status"])
        return "error" if self.error else "ungradable"

    def to_row(self) -> dict[str, Any]:
        """The row of results.csv."""
        row = _EMPTY_ROW | self.metadata.to_row()
        row |= self.segmentation.provenance if self.segmentation else self.error_provenance
        if self.has_measures:
            row |= self.result
            if self.mask_hash:
                row["mask"] = f"masks/{self.name}.png"
            if self.exports_probability and self.model and self.model.probability:
                row["probability"] = f"probabilities/{self.name}.png"
        else:
            row["status"] = self.get_status()
            row["message"] = self.error or "rejected in review"
        row["image"] = self.image
        row["review_status"] = self.review.status
        row["reviewer"] = self.review.reviewer
        row["reviewed_at"] = self.review.time
        row["review_note"] = self.review.note
        row["row_id"] = self.row_id
        row["review_priority"] = compute_review_priority(row)
        return row

    def get_supplied_cells(self) -> dict[str, Any]:
        """The editable cells of the row that a person supplied, as a flat mapping."""
        note = {NOTE_FIELD: self.review.note} if self.review.note else {}
        return get_supplied_values(self.metadata) | note

    def get_exported_values(self) -> dict[str, Any]:
        """The editable cells of the row, whether they were supplied or found."""
        values = self.get_supplied_cells()
        if self.has_measures:
            for name in LANDMARK_FIELDS:
                if self.result.get(f"{name}_x_px") is not None:
                    values[name] = self.result[f"{name}_x_px"], self.result[f"{name}_y_px"]
            values |= {
                key: self.result[key] for key in ("eye", "um_per_px") if self.result.get(key)
            }
        for name in values.keys() & LANDMARK_FIELDS:
            values[name] = tuple(round(float(coordinate), 1) for coordinate in values[name])
        if "um_per_px" in values:
            values["um_per_px"] = round_as_written(values["um_per_px"])
        return values

    def compute_row_id(self) -> str:
        """Identifies the content and the editable cells, so that an edited cell can be told."""
        return f"{self.content_id}-{hash_values(self.get_exported_values())[:8]}"


def is_replaced_label(image: str) -> bool:
    """Whether an `image` cell is that of a replaced image, and so names no file."""
    return bool(re.search(r" \(replaced \d+\)$", image))


def get_supplied_values(metadata: ImageMetadata) -> dict[str, Any]:
    """`metadata` as a flat mapping, without the empty values."""
    values = {
        "fovea": metadata.fovea,
        "disc": metadata.disc,
        "eye": metadata.eye,
        "um_per_px": metadata.um_per_px,
        **{COLUMN_PREFIX + column: text for column, text in metadata.extra_columns.items()},
    }
    return {name: value for name, value in values.items() if value}


def update_metadata(metadata: ImageMetadata, values: Mapping[str, Any]) -> ImageMetadata:
    """`metadata` with the flat `values` set. None clears a value."""
    attributes: dict[str, Any] = {"extra_columns": dict(metadata.extra_columns)}
    for name, value in values.items():
        if name.startswith(COLUMN_PREFIX):
            attributes["extra_columns"][name.removeprefix(COLUMN_PREFIX)] = value or ""
        else:
            attributes[name] = tuple(value) if isinstance(value, list) else value
    return replace(metadata, **attributes)
