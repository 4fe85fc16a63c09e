"""The values that a user supplies for an image: in a manifest, a flag or Python arguments."""

from dataclasses import asdict, dataclass, field
from typing import Any

from drusen.errors import require
from drusen.io.tables import is_missing, round_as_written
from drusen.preprocessing.landmarks import Point, to_point

# The scale of any fundus image is well within this range; a value outside it has another unit.
MIN_UM_PER_PX = 0.2
MAX_UM_PER_PX = 1000
# A spreadsheet may round a scale by this fraction when it saves the displayed value.
SCALE_TOLERANCE = 2e-3
LANDMARK_COLUMNS = ("fovea_x_px", "fovea_y_px", "disc_x_px", "disc_y_px")


@dataclass(frozen=True)
class ImageMetadata:
    """Each value that is not None overrides the file's header and the locator.

    Attributes:
        scale_source: The origin of `um_per_px`.
        extra_columns: The manifest's other columns.
        landmarks_verified: `fovea` and `disc` were placed on this very image, so they cannot come
            from an export of another size.
    """

    fovea: Point | None = None
    disc: Point | None = None
    eye: str | None = None
    um_per_px: float | None = None
    scale_source: str = "manifest"
    extra_columns: dict[str, str] = field(default_factory=dict)
    landmarks_verified: bool = False

    def get_identifier(self, column: str) -> str:
        """Return a case-folded cell such as the patient, or "" if it denotes a missing value."""
        text = self.extra_columns.get(column, "").casefold()
        return "" if is_missing(text) else text

    def to_row(self) -> dict[str, Any]:
        """Return the cells of results.csv that stand even where nothing could be measured."""
        return {
            "eye": self.eye,
            **get_landmark_cells(self.fovea, self.disc),
            "um_per_px": self.um_per_px,
            "scale_source": self.scale_source if self.um_per_px else None,
            "flag_um_per_px": self.um_per_px if self.scale_source == "flag" else None,
            **self.extra_columns,
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> ImageMetadata:
        """Invert `to_dict`, or read the `known` entry of a record in format 1."""
        fields = {"extra_columns" if key == "copied" else key: values[key] for key in values}
        fields |= {name: to_point(fields.get(name)) for name in ("fovea", "disc")}
        return cls(**fields)


def get_landmark_cells(fovea: Point | None, disc: Point | None) -> dict[str, float | None]:
    """Return the `LANDMARK_COLUMNS` of a row."""
    missing = None, None
    return dict(zip(LANDMARK_COLUMNS, [*(fovea or missing), *(disc or missing)], strict=True))


def validate_scale(um_per_px: float, name: str) -> float:
    """Return `um_per_px` rounded as in results.csv, which then gives the same rows as a manifest.

    Raises:
        DrusenError: It is out of range; the message calls it `name`.
    """
    require(
        MIN_UM_PER_PX <= um_per_px <= MAX_UM_PER_PX,
        f"{name} must be from {MIN_UM_PER_PX} to {MAX_UM_PER_PX} micrometres a pixel, "
        f"not {um_per_px:g}",
    )
    return round_as_written(um_per_px)
