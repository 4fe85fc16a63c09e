"""datapackage.json: every table's columns, types and units, as a Frictionless data package."""

from collections.abc import Mapping, Sequence
from typing import Any

from drusen.grading.grid import SUBFIELDS
from drusen.grading.lesions import SIZE_CLASSES
from drusen.grading.stage import STAGES
from drusen.version import __version__

_TABLE_TITLES = {
    "results.csv": "A row for each image",
    "lesions.csv": "A row for each druse",
    "subfields.csv": "A row for each image and ETDRS subfield",
    "changes.csv": "A row for each later image of an eye, compared with its baseline",
    "patients.csv": "A row for each patient and visit",
    "training_manifest.csv": "The reviewed images and their masks, as a training manifest",
}
_PRIMARY_KEYS = {
    "results.csv": ["image"],
    "subfields.csv": ["image", "subfield"],
    "changes.csv": ["image"],
}
# The first suffix that matches a column's name gives its unit.
_UNITS = {
    "um_per_px": "um/px",
    "_mm2": "mm2",
    "_um2": "um2",
    "_um": "um",
    "_px": "px",
    "days_from_baseline": "d",
}
_REGIONS = {"grid": "the 6 mm grid"} | {
    name: f"the {name.replace('_', ' ')} subfield" for name in SUBFIELDS
}
_DESCRIPTIONS_BY_TYPE = {
    "string": {
        "image": "The image's path.",
        "status": "The outcome; message gives the cause.",
        "message": "Why a value is missing or doubtful.",
        "mask": "The mask's path.",
        "probability": "The probability map's path.",
        "mask_source": "The mask's origin: model, user or reviewer.",
        "patient": "The patient's identifier.",
        "visit": "The visit's date or label.",
        "camera": "The camera's identifier.",
        "eye": "Laterality: OD is the right eye, and OS the left.",
        "pigment": "Whether a grader found a pigment abnormality.",
        "late_amd": "Whether a grader found late AMD.",
        "scale_source": "The origin of um_per_px.",
        "drusen_stage_min": "The Beckman stage from drusen alone: a lower bound.",
        "landmarks_eye": "The laterality that the landmarks imply.",
        "target": "The lesion that the model segments.",
        "model_id": "The model's name and the hash of its checkpoint.",
        "version": "The version of drusen that measured the image.",
        "review_status": "unreviewed, accepted or rejected.",
        "reviewer": "Who last reviewed the image.",
        "review_note": "The reviewer's note.",
        "row_id": "Identifies the row when the table is used as a manifest.",
        "size_class": "Small under 63 um, medium under 125 um, else large, by width_um.",
        "subfield": "The ETDRS subfield; for a druse, that of its centre.",
        "baseline_image": "The eye's first gradable image.",
        "baseline_visit": "The visit of baseline_image.",
        "od_stage": "The right eye's drusen_stage_min.",
        "os_stage": "The left eye's drusen_stage_min.",
        "worse_stage": "The higher stage of the eyes that are staged.",
        "od_image": "The image that gave od_stage.",
        "os_image": "The image that gave os_stage.",
    },
    "datetime": {"reviewed_at": "The time of the review, in UTC."},
    "integer": {
        "area_px": "The number of pixels in the mask.",
        "count": "The number of drusen whose centre is in the subfield.",
        **{f"{name}_count": f"The number of drusen in {text}." for name, text in _REGIONS.items()},
        **{f"{size}_count": f"The number of {size} drusen in the grid." for size in SIZE_CLASSES},
        "drusen": "1 if the mask has drusen, else 0.",
        "exceeds_repeatability": "1 if |area_change_mm2| is over repeatability_limit_mm2, else 0.",
        "days_from_baseline": "The time since baseline_visit.",
        "areds_simplified_min": "The AREDS simplified scale from drusen alone: a lower bound.",
        "areds_simplified": "The AREDS simplified scale, with pigment graded in both eyes.",
    },
    "number": {
        "drusen_score": "The probability that the eye has drusen.",
        "other_lesion_score": "The probability of a scar, bleeding or atrophy in the macula.",
        "review_priority": "From 0 to 1: higher values need review first.",
        **{
            f"{name}_{axis}_px": f"The {name} centre's {axis}, from the top left pixel."
            for name in ("fovea", "disc")
            for axis in "xy"
        },
        "um_per_px": "The scale: the geometric mean of a pixel's width and height.",
        "landmarks_um_per_px": "The scale that the landmarks imply.",
        "flag_um_per_px": "The scale that --um-per-px gave.",
        "pixel_aspect": "A pixel's height divided by its width.",
        "resolution_um": "The coarser of the image's scale and the model's.",
        "area_mm2": "The drusen area: of the subfield, or in changes.csv of the later image.",
        **{f"{name}_area_mm2": f"The drusen area in {text}." for name, text in _REGIONS.items()},
        "seen_fraction": "The fraction of the subfield that can be graded.",
        **{
            f"{name}_seen_fraction": f"The fraction of {text} that can be graded."
            for name, text in _REGIONS.items()
        },
        "largest_um": "The width of the widest druse in the grid.",
        "x_px": "The centroid's x, from the top left pixel.",
        "y_px": "The centroid's y, from the top left pixel.",
        "area_um2": "The druse's area.",
        "width_um": "The diameter of the largest inscribed circle.",
        "equivalent_diameter_um": "The diameter of a circle of equal area.",
        "fovea_distance_um": "The distance from the centroid to the fovea.",
        "registration_error_um": "The median residual of vessel points that the fit did not use.",
        "common_grid_fraction": "The fraction of the baseline's grid that both images show.",
        "baseline_area_mm2": "The baseline's drusen area in the common part of the grid.",
        "area_change_mm2": "area_mm2 minus baseline_area_mm2.",
        "new_area_mm2": "The area that is drusen only in the later image.",
        "regressed_area_mm2": "The area that is drusen only in the baseline.",
        "repeatability_limit_mm2": "The smallest detectable change for this pair.",
        "unconfirmed_area_mm2": "The area in which the masks differ although the images do not.",
    },
}
_FIELDS = {
    name: {"type": field_type, "description": description}
    for field_type, descriptions in _DESCRIPTIONS_BY_TYPE.items()
    for name, description in descriptions.items()
}
_STAGE_COLUMNS = ("drusen_stage_min", "od_stage", "os_stage", "worse_stage")


def build_data_package(table_columns: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Return the descriptor of the tables in `table_columns`, which maps file names to headers."""
    return {
        "name": "drusen-results",
        "profile": "tabular-data-package",
        "description": f"Written by drusen {__version__}. methods.md describes the methods.",
        "resources": [_describe_table(name, columns) for name, columns in table_columns.items()],
    }


def _describe_table(file_name: str, columns: Sequence[str]) -> dict[str, Any]:
    schema = {"fields": list(map(_describe_column, columns)), "missingValues": [""]}
    if file_name in _PRIMARY_KEYS:
        schema["primaryKey"] = _PRIMARY_KEYS[file_name]
    return {
        "name": file_name.removesuffix(".csv"),
        "path": file_name,
        "title": _TABLE_TITLES[file_name],
        "profile": "tabular-data-resource",
        "format": "csv",
        "mediatype": "text/csv",
        "encoding": "utf-8",
        "schema": schema,
    }


def _describe_column(name: str) -> dict[str, Any]:
    if name not in _FIELDS:
        return {"name": name, "type": "string", "description": "A column that the user added."}
    field: dict[str, Any] = {"name": name, **_FIELDS[name]}
    if unit := next((unit for suffix, unit in _UNITS.items() if name.endswith(suffix)), None):
        field["unit"] = unit
    if name in _STAGE_COLUMNS:
        field["constraints"] = {"enum": list(STAGES)}
    return field
