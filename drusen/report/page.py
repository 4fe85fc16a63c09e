"""index.html: the study's rows in one file that opens from disk, and a view of each image.

A view is a script in `report/`, loaded on demand, because a page on disk cannot fetch a file.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from drusen.grading.grade import MEASURES
from drusen.io.discovery import OUTPUT_MARKER
from drusen.io.files import write_bytes
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.resample import resize, scale_shape

INDEX = "index.html"
TEMPLATE_DIRECTORY = Path(__file__).with_name("template")
PICTURE_PX = 1600
# The columns that the list, the timeline and the cohort figure read.
SUMMARY_COLUMNS = (
    *("image", "patient", "visit", "eye", "status", "message", "drusen_score"),
    *("review_priority", "review_status", "reviewer"),
    *("grid_area_mm2", "grid_count", "grid_seen_fraction", "drusen_stage_min"),
    *("fovea_x_px", "fovea_y_px", "disc_x_px", "disc_y_px", "um_per_px", "pixel_aspect"),
)
# Every column that the page reads. A manifest's other columns are not copied into it.
PAGE_COLUMNS = (
    *SUMMARY_COLUMNS,
    *(name for name in MEASURES if name not in SUMMARY_COLUMNS),
    *("area_px", "scale_source", "landmarks_eye", "other_lesion_score", "mask_source"),
    *("reviewed_at", "review_note", "pigment", "late_amd", "target", "model_id", "version"),
)
_SCRIPTS = ("dom", "study", "state", "list", "viewer", "gestures", "details", "visits", "cohort")
_EDITOR_SCRIPTS = ("client", "tools", "sign_off")

type Row = Mapping[str, Any]
# A row of results.csv, the path of its view if it has one, and optionally a stable identifier.
type Entry = tuple[Row, str | None] | tuple[Row, str | None, int | str]


def has_report(output_directory: Path) -> bool:
    """Whether any run has written a report in `output_directory`."""
    return (output_directory / "report" / OUTPUT_MARKER).exists()


def write_view(
    output_directory: Path,
    key: str,
    rgb: np.ndarray | None,
    fov: FieldOfView,
    mask: np.ndarray | None,
) -> dict[str, str]:
    """Write an image's picture and contours, and return their paths as `picture` and `view`.

    With `rgb=None` only the contours are rewritten.
    """
    picture = None if rgb is None else encode_picture(rgb[fov.box], fov)
    outlines = "" if mask is None else trace_contours(mask)
    return _write_view_files(output_directory, key, fov, picture, {"outlines": outlines})


def write_change_view(
    output_directory: Path,
    key: str,
    baseline_fov: FieldOfView,
    aligned_rgb: np.ndarray,
    aligned_fov_mask: np.ndarray,
    new_mask: np.ndarray,
    regressed_mask: np.ndarray,
) -> dict[str, str]:
    """Write a later visit aligned to its baseline, and return the paths as `write_view` does.

    The four arrays cover `baseline_fov.box`, at any resolution. Pixels outside
    `aligned_fov_mask` are blanked.
    """
    picture = encode_picture(aligned_rgb * aligned_fov_mask.astype(bool)[..., None], baseline_fov)
    box = get_view_box(baseline_fov)
    contours = {
        "new": trace_contours(new_mask, box),
        "regressed": trace_contours(regressed_mask, box),
    }
    return _write_view_files(output_directory, key, baseline_fov, picture, contours)


def write_index(
    output_directory: Path, entries: Iterable[Entry], changes: Iterable[Row] = ()
) -> None:
    """Write the read-only page. Each row of `changes` has its view's path under `view`."""
    write_bytes(output_directory / INDEX, render_page(entries, changes).encode())


def render_page(
    entries: Iterable[Entry], changes: Iterable[Row] = (), editor: Row | None = None
) -> str:
    """The page's HTML.

    With `editor`, the JSON values that the review server passes to its scripts, editing is switched
    on. That page holds only `SUMMARY_COLUMNS`, and requests the rest for each image.
    """
    is_editable = editor is not None
    entries = list(entries)
    present_columns = {"review_status"}.union(*(entry[0].keys() for entry in entries))
    candidates = SUMMARY_COLUMNS if is_editable else PAGE_COLUMNS
    columns = [name for name in candidates if name in present_columns]
    rows = [
        [str(image_id[0] if image_id else row["image"]), view, *_get_cells(row, columns)]
        for row, view, *image_id in entries
    ]
    data = {
        "editor": editor,
        "columns": columns,
        "rows": rows,
        "changes": [select_cells(change, list(change)) for change in changes],
    }
    scripts = (*_SCRIPTS, *(_EDITOR_SCRIPTS if is_editable else ()), "main")
    styles = ("style", "editor") if is_editable else ("style",)
    parts = {
        "style": _read_templates(f"{name}.css" for name in styles),
        "script": _read_templates(f"scripts/{name}.js" for name in scripts),
        # With every `<` escaped, no cell can close the script element.
        "data": encode_json(data).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _read_templates([INDEX]))


def select_cells(row: Row, columns: Sequence[str] = PAGE_COLUMNS) -> dict[str, Any]:
    """The cells of `row` in `columns`, with None for an absent or NaN value."""
    return dict(zip(columns, _get_cells(row, columns), strict=True))


def encode_json(content: Any) -> str:
    """Compact JSON, in which NumPy scalars are plain numbers."""
    return json.dumps(content, separators=(",", ":"), default=np.generic.item, allow_nan=False)


def get_view_box(fov: FieldOfView) -> tuple[float, float, int, int]:
    """The left, top, width and height of `fov.box`, where pixel centres are integers."""
    rows, columns = fov.box
    width, height = fov.box_size.tolist()
    return columns.start - 0.5, rows.start - 0.5, width, height


def encode_picture(crop: np.ndarray, fov: FieldOfView, max_px: int = PICTURE_PX) -> bytes:
    """A JPEG of `crop`, an RGB array that covers `fov.box`, with its longer side up to `max_px`.

    The background is blanked before resampling, since a patient's name may be burnt into it.
    """
    retina = cv2.copyTo(crop, fov.get_box_mask(crop.shape).view(np.uint8))
    if max(crop.shape) > max_px:
        retina = resize(retina, scale_shape(crop.shape, max_px / max(crop.shape)))
    bgr = cv2.cvtColor(retina, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def trace_contours(mask: np.ndarray, box: Sequence[float] | None = None) -> str:
    """The contours of a boolean mask as an SVG path, in its pixels or stretched over `box`."""
    height, width = mask.shape
    box = box or (-0.5, -0.5, width, height)
    pixels = np.ascontiguousarray(mask, bool).view(np.uint8)
    left, top, crop_width, crop_height = cv2.boundingRect(pixels)
    if not crop_width:
        return ""
    # OpenCV's contours join pixel centres. Upsampling moves them out towards the pixels' edges.
    factor = 2 if min(height, width) <= PICTURE_PX else 1
    crop = pixels[top : top + crop_height, left : left + crop_width]
    upsampled = cv2.resize(crop, None, fx=factor, fy=factor, interpolation=cv2.INTER_NEAREST)
    contours, _ = cv2.findContours(upsampled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    polygons = [cv2.approxPolyDP(contour, 0.7, closed=True)[:, 0] for contour in contours]
    points = (np.concatenate(polygons) + 0.5) / factor + (left, top)
    points = points * (box[2] / width, box[3] / height) + box[:2]
    template = "".join(f"M{' '.join(['%g'] * polygon.size)}Z" for polygon in polygons)
    return template % tuple(points.round(2).ravel().tolist())


def _write_view_files(
    output_directory: Path,
    key: str,
    fov: FieldOfView,
    picture: bytes | None,
    contours: Mapping[str, str],
) -> dict[str, str]:
    paths = {"picture": f"report/{key}.jpg", "view": f"report/{key}.js"}
    if picture is not None:
        write_bytes(output_directory / paths["picture"], picture)
    view = {"picture": paths["picture"], "box": get_view_box(fov), **contours}
    script = f"showView({encode_json(paths['view'])}, {encode_json(view)});\n"
    write_bytes(output_directory / paths["view"], script.encode())
    return paths


def _get_cells(row: Row, columns: Sequence[str]) -> list[Any]:
    # Only NaN differs from itself.
    return [value if value == value else None for value in map(row.get, columns)]


def _read_templates(names: Iterable[str]) -> str:
    return "\n".join((TEMPLATE_DIRECTORY / name).read_text("utf-8") for name in names)
