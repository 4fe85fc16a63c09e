"""The exported files of one image: its masks, its probability map and its view in the report."""

from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np

from drusen.errors import DrusenError
from drusen.io.images import encode_png
from drusen.preprocessing.pipeline import upsample_probability
from drusen.report import page
from drusen.study.identity import read_source_image
from drusen.study.outputs import ExportWriter
from drusen.study.record import ImageRecord


def list_image_files(record: ImageRecord, has_report: bool) -> dict[str, str]:
    """By name, the source of each file that the record should have."""
    if not (segmentation := record.segmentation):
        return {}
    model = record.model
    sources = {f"masks/{record.name}.png": segmentation.mask}
    if model and record.correction:
        sources[f"model_masks/{record.name}.png"] = model.mask
    if model and record.exports_probability:
        sources[f"probabilities/{record.name}.png"] = model.probability
    if has_report and (view := record.view):
        sources[get_picture_name(view)] = segmentation.fov
        sources[view] = f"{segmentation.fov}:{segmentation.mask}"
    return {name: source for name, source in sources.items() if source}


def get_picture_name(view: str) -> str:
    """The JPEG that goes with a view's script."""
    return view.removesuffix(".js") + ".jpg"


def list_stale_files(writer: ExportWriter, record: ImageRecord, has_report: bool) -> dict[str, str]:
    """The part of `list_image_files` that is missing, outdated or edited."""
    files = list_image_files(record, has_report)
    return {name: source for name, source in files.items() if not writer.is_current(name, source)}


def export_image_files(
    writer: ExportWriter,
    record: ImageRecord,
    has_report: bool,
    rgb: np.ndarray | None = None,
    probability: np.ndarray | None = None,
) -> None:
    """Write the stale files. A caller that has the image or the full-size probability passes it."""
    study = writer.study
    stale = list_stale_files(writer, record, has_report)
    if not (stale and record.segmentation):
        return
    mask = study.read_mask(record)
    for name, source in stale.items():
        if name.startswith("report/"):
            continue
        if name.startswith("probabilities/"):
            if probability is None:
                probability = _upsample_stored_probability(writer, record)
            pixels = cv2.convertScaleAbs(probability, alpha=255)
        else:
            binary = mask if name.startswith("masks/") else study.read_model_mask(record)
            assert binary is not None
            pixels = binary * np.uint8(255)
        writer.write_file(name, encode_png(pixels, record.segmentation.orientation), source)

    view = record.view
    if not (view and (view in stale or get_picture_name(view) in stale)):
        return
    picture = get_picture_name(view)
    if picture not in stale:
        rgb = None
    elif rgb is None:
        with suppress(DrusenError):
            rgb = read_source_image(record).rgb
        if rgb is None:
            return  # The picture is written when the image is found again.
    fov = study.read_fov(record)
    assert fov
    key = view.removeprefix("report/").removesuffix(".js")
    page.write_view(writer.directory, key, rgb, fov, mask)
    for name in stale.keys() & {view, picture}:
        writer.record_file(name, stale[name])


def _upsample_stored_probability(writer: ExportWriter, record: ImageRecord) -> np.ndarray:
    # The map covers the model's field of view, which a correction's may differ from.
    model_record = replace(record, correction=None)
    levels = writer.study.read_probability(model_record)
    fov = writer.study.read_fov(model_record)
    assert levels is not None
    probability = levels.astype(np.float32) / 255
    # A map that was migrated without its field of view has the image's size.
    return upsample_probability(fov, probability) if fov else probability
