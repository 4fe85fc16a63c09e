"""The stored outcome of analysing an image: with its mask, all that `measure` needs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drusen.grading.scale import get_disc_fovea_distance
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.landmarks import Landmarks, Point, to_point
from drusen.preprocessing.occlusion import Occlusion
from drusen.study.metadata import ImageMetadata

_FORMAT_1_NAMES = {"field": "fov", "graded": "is_graded"}


@dataclass(frozen=True)
class ImageAnalysis:
    """What was detected in an image, apart from its mask.

    Attributes:
        fov: The field of view.
        is_graded: The mask is of drusen, so it is measured in millimetres and staged.
        fovea: The locator's point.
        disc: The locator's point.
        drusen_score: The probability that the eye has drusen.
        other_lesion_score: The probability of a scar, bleeding or atrophy in the macula.
        low_clarity_score: The probability that haze or blur hides small drusen.
        detail_px: The size, in the image's pixels, of the pixels that the mask was computed in.
        note: Text for the row's `message`.
        mask_source: `model`, `user` or `reviewer`.
        occlusion: The parts of `fov` that cannot be graded, if there are any.
        unsupported_reason: Why the image cannot be staged, although a user supplied its mask.
        header_um_per_px: The scale in the file's header.
        header_eye: The laterality in the file's header.
    """

    fov: FieldOfView
    is_graded: bool
    fovea: Point | None = None
    disc: Point | None = None
    drusen_score: float | None = None
    other_lesion_score: float | None = None
    low_clarity_score: float | None = None
    detail_px: float = 1.0
    note: str = ""
    mask_source: str = "model"
    occlusion: Occlusion | None = None
    unsupported_reason: str | None = None
    header_um_per_px: float | None = None
    header_eye: str | None = None

    def get_landmarks(self, metadata: ImageMetadata) -> Landmarks:
        """Return the points in `metadata`, and the locator's for those that it lacks."""
        return Landmarks(metadata.fovea or self.fovea, metadata.disc or self.disc)

    def get_disc_fovea_distance(self, metadata: ImageMetadata) -> float | None:
        """Return the distance between `get_landmarks`, corrected for non-square pixels."""
        return get_disc_fovea_distance(self.get_landmarks(metadata), self.fov.pixel_aspect)

    def get_gradable_mask(self) -> np.ndarray:
        """Return the field of view less `occlusion`, as booleans of the image's size."""
        mask = self.fov.get_full_mask()
        return mask & ~self.occlusion.get_full_mask(self.fov.shape) if self.occlusion else mask

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        occlusion = self.occlusion.to_dict() if self.occlusion else None
        return vars(self) | {"fov": self.fov.to_dict(), "occlusion": occlusion}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> ImageAnalysis:
        """Invert `to_dict`, or read the `finding` entry of a record in format 1.

        Format 1 has no `mask_source`: add it to `values` where the mask was a user's.
        """
        fields = {_FORMAT_1_NAMES.get(key, key): value for key, value in values.items()}
        fields |= {name: to_point(fields.get(name)) for name in ("fovea", "disc")}
        fields["fov"] = FieldOfView.from_dict(fields["fov"])
        if fields.get("occlusion"):
            fields["occlusion"] = Occlusion.from_dict(fields["occlusion"])
        return cls(**fields)
