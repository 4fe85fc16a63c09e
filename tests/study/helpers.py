"""Small studies, measured through the real command by a stand-in for the networks."""

import contextlib
import csv
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from PIL import Image

from drusen.errors import UngradableError
from drusen.inference.segmenter import Prediction
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.study.analysis import ImageAnalysis
from drusen.study.editing import USER_MASK_PROVENANCE
from drusen.study.record import Segmentation
from drusen.study.worker import Method
from tests.support import run_command, save_image

SIZE = 192
FOVEA = (90.0, 96.0)
DISC = (170.0, 96.0)  # 80 pixels from the fovea, which gives 59.5 micrometres a pixel.
_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
FOV = FieldOfView(95.5 + 94 * np.c_[np.cos(_ANGLES), np.sin(_ANGLES)], 188.0, (SIZE, SIZE))


class StandInAnalyzer:
    """Segments by the green level. Any model but the default dilates that mask."""

    def __init__(self, checkpoint=None):
        self.checkpoint = checkpoint

    def analyze(self, image):
        if image.rgb.max() < 40:
            raise UngradableError("the image is too dark")
        mask = image.rgb[..., 1] > 150
        if self.checkpoint:
            mask = cv2.dilate(mask.view(np.uint8), np.ones((3, 3))) > 0
        probability = mask * np.float32(0.8)
        analysis = ImageAnalysis(FOV, True, FOVEA, DISC, drusen_score=0.9)
        return analysis, Prediction(probability, mask, working_probability=probability[FOV.box])

    def analyze_mask(self, image, mask):
        return ImageAnalysis(FOV, True, FOVEA, DISC, mask_source="user"), Prediction(mask, mask)


def load_stand_in_method(request):
    if request.masks:
        return Method(StandInAnalyzer(), Segmentation("user", USER_MASK_PROVENANCE))
    model_id = request.checkpoint or "default"
    provenance = {"target": "drusen", "model_id": model_id, "version": "0"}
    template = Segmentation("model", provenance, model_id, threshold=0.5)
    return Method(StandInAnalyzer(request.checkpoint), template)


def make_mask(width):
    """One lesion beside the fovea, whose area is 4 × `width` pixels."""
    mask = np.zeros((SIZE, SIZE), bool)
    mask[100:104, 60 : 60 + width] = True
    return mask


def write_image(path, number):
    """An image in which the stand-in finds `make_mask(number)`, so that its area identifies it."""
    rgb = FOV.get_full_mask()[..., None] * np.uint8([170, 90, 40])
    rgb[make_mask(number)] = 220, 200, 80
    return save_image(Path(path), rgb)


def write_images(directory, count):
    """`1.png` and so on, each with its own number."""
    return [write_image(Path(directory, f"{n}.png"), n) for n in range(1, count + 1)]


def write_mask(path, width):
    return save_image(Path(path), make_mask(width))


def read_mask_area(path):
    return int(np.count_nonzero(np.asarray(Image.open(path))))


def read_csv(path="out/results.csv"):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with Path(path).open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)
    return path


def edit_results(edits, source="out/results.csv", target="out/results.csv"):
    """Change cells, which `edits` has by `image`, as a user does in a spreadsheet."""
    return write_csv(target, [row | edits.get(row["image"], {}) for row in read_csv(source)])


def use_stand_in():
    return mock.patch("drusen.study.run.load_method", load_stand_in_method)


def run_predict(*arguments, out="out", status=0):
    """Run the command with the stand-in, and return the rows of results.csv by `image`."""
    exit_status = 0
    with use_stand_in():
        try:
            run_command("predict", *arguments, "--out", out)
        except SystemExit as stop:
            exit_status = stop.code
    assert exit_status == status
    rows = read_csv(Path(out, "results.csv"))
    by_image = {row["image"]: row for row in rows}
    assert len(by_image) == len(rows), "an image is listed twice"
    return by_image


def run_refused(*arguments, out="out"):
    """The message with which the command stops."""
    with use_stand_in():
        try:
            run_command("predict", *arguments, "--out", out)
        except SystemExit as stop:
            assert isinstance(stop.code, str), "an exit status, not a message"
            return stop.code
    raise AssertionError("the command was not refused")


def make_study(directory, count, *arguments):
    """Measure `directory/photos/1.png` and so on; return the results directory, `directory/out`."""
    write_images(Path(directory, "photos"), count)
    with contextlib.chdir(directory):
        run_predict("photos", *arguments)
    return Path(directory, "out")


def get_column(rows, name):
    return [row.get(name, "") for row in rows.values()]
