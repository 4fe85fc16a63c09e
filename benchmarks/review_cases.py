"""Images with an exact target mask and a model's mask to correct, for the smart brush.

`root` holds `idrid/` in its published layout, and the directories of `NORMAL_EYES`, each with a
`labels.csv`.
"""

import csv
import functools
from dataclasses import dataclass

import numpy as np

from drusen.data.simulation import simulate
from drusen.data.sources import IdridSource
from drusen.io.images import load_image, read_image
from drusen.io.masks import load_mask
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.resample import resize, scale_shape
from drusen.review.smart_brush import SmartBrush

MIN_TARGET_PIXELS = 100
# By directory, the column and the value that mark an eye without disease.
NORMAL_EYES = {
    "odir": ("group", "normal"),
    "fives": ("diagnosis", "normal"),
    "idrid-landmarks": ("retinopathy_grade", "0"),
}


@dataclass
class Case:
    """Arrays over the box of the field of view."""

    rgb: np.ndarray
    fov_mask: np.ndarray
    diameter: float
    target: np.ndarray
    mask: np.ndarray
    probability: np.ndarray | None

    @functools.cached_property
    def smart_brush(self):
        return SmartBrush(self.rgb, self.fov_mask, self.diameter, self.mask, self.probability)


def make_case(model, rgb, target):
    fov = find_fov(rgb)
    fov_mask = fov.get_box_mask()
    prediction = model.predict(rgb)
    scale = model.metadata.preprocessing.field_px / fov.diameter
    probability = resize(prediction.probability[fov.box], scale_shape(fov_mask.shape, scale))
    return Case(
        rgb[fov.box].copy(),
        fov_mask,
        fov.diameter,
        target[fov.box] & fov_mask,
        prediction.mask[fov.box].copy(),
        (255 * probability).round().astype(np.uint8),
    )


def select_evenly(items, count):
    indices = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[index] for index in indices]


def load_exudate_cases(root, model, is_test, count):
    """IDRiD's hard exudates, from its published training or test images."""
    samples = IdridSource(str(root / "idrid")).samples(root)
    for sample in select_evenly([s for s in samples if (s.split == "test") == is_test], count):
        image = load_image(sample.image)
        yield make_case(model, image.rgb, load_mask(sample.mask, image))


def load_simulated_cases(root, model, is_test, count):
    """Drusen simulated on normal eyes, 512, 896 and 1608 pixels wide in equal parts.

    The first half of each table's normal eyes is for training, and the second for testing.
    """
    rng = np.random.default_rng(int(is_test))
    for name, (column, normal_value) in NORMAL_EYES.items():
        with (root / name / "labels.csv").open(encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row[column] == normal_value]
        half = rows[len(rows) // 2 :] if is_test else rows[: len(rows) // 2]
        for row in select_evenly(half, count // len(NORMAL_EYES)):
            rgb, target = simulate(read_image(root / name / row["image"]), rng, 45)
            if np.count_nonzero(target) >= MIN_TARGET_PIXELS:
                yield make_case(model, rgb, target)
