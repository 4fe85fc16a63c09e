"""The edits that the page can request, as validated JSON. Coordinates are the image's pixels."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

MAX_POINT_COUNT = 10_000
MAX_NOTE_LENGTH = 2000

type Coordinate = Annotated[float, Field(ge=-1e5, le=1e5)]
type Point = tuple[Coordinate, Coordinate]
type Points = Annotated[list[Point], Field(min_length=1, max_length=MAX_POINT_COUNT)]
type Radius = Annotated[float, Field(gt=0, le=1e4)]


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class BrushEdit(_Message):
    """A stroke of the plain or the smart brush."""

    kind: Literal["brush", "smart brush"]
    points: Points
    radius: Radius
    reach: Annotated[float, Field(ge=0, le=1e4)] = 0  # The smart brush's.
    is_adding: bool


class LassoEdit(_Message):
    """Erase everything inside a polygon."""

    kind: Literal["lasso"]
    points: Points


class DeleteEdit(_Message):
    """Erase the connected lesion that is nearest to `point`, within `radius`."""

    kind: Literal["delete"]
    point: Point
    radius: Radius


class ThresholdEdit(_Message):
    """Threshold the model's probability again, except where the reviewer has edited."""

    kind: Literal["threshold"]
    threshold: Annotated[float, Field(ge=0.01, le=0.99)]


class LandmarkEdit(_Message):
    """Move the fovea or the disc."""

    kind: Literal["fovea", "disc"]
    point: Point


class RestoreEdit(_Message):
    """Return to an earlier or later state, or to the model's mask."""

    kind: Literal["undo", "redo", "reset"]


class ReviewEdit(_Message):
    """A decision, a note or a grade. A field that is not given is unchanged."""

    kind: Literal["review"]
    status: Literal["accepted", "rejected", "unreviewed"] = "unreviewed"
    note: Annotated[str, Field(max_length=MAX_NOTE_LENGTH)] = ""
    pigment: bool | None = None
    late_amd: bool | None = None


type MaskEdit = BrushEdit | LassoEdit | DeleteEdit | ThresholdEdit


class EditRequest(_Message):
    """An edit, its author, and the revision of the image on which it was made."""

    revision: int
    reviewer: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
    edit: Annotated[
        BrushEdit
        | LassoEdit
        | DeleteEdit
        | ThresholdEdit
        | LandmarkEdit
        | RestoreEdit
        | ReviewEdit,
        Field(discriminator="kind"),
    ]
