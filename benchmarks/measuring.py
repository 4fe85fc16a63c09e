"""The model card's figures for the landmarks, the checks and the stage.

ROOT holds odir/, stare/ and idrid-landmarks/. With `--baseline`, only the cost of the checks is
printed: how many eyes with drusen that an earlier release staged have no stage now.
"""

import argparse
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

import drusen
from drusen.allocator import reuse_freed_memory
from drusen.data.sources.public import PublicSource
from drusen.errors import UngradableError
from drusen.grading.stage import STAGES
from drusen.inference.landmarks import LandmarkFinder
from drusen.io.images import read_image
from drusen.io.tables import read_table
from drusen.preprocessing.inspection import inspect_image
from drusen.report.tables import format_markdown
from drusen.study.measurement import measure
from drusen.study.metadata import ImageMetadata
from drusen.study.single import get_analyzer
from recipes.locator import list_idrid_landmarks

IDRID_WIDTH = 4288
DEGRADATIONS = {
    "blurred": lambda rgb, level: cv2.GaussianBlur(rgb, (0, 0), 0.5 * level),
    "darkened": lambda rgb, level: np.uint8(rgb * 0.7**level),
}


class GradedImage(NamedTuple):
    collection: str
    path: Path
    split: str
    has_drusen: bool
    grade: str  # ODIR's group, or STARE's size and number of drusen.
    eye: str | None


def list_graded_images(root):
    return [
        GradedImage(
            sample.name.partition("/")[0],
            sample.image,
            sample.split,
            sample.label,
            row.get("group") or row["drusen_grade"],
            {"right": "OD", "left": "OS"}.get(row.get("eye")),
        )
        for sample, row in PublicSource(str(root), collections=["odir", "stare"]).read_collections()
    ]


def format_fraction(outcomes):
    """Format booleans as `91% (41 of 45)`."""
    outcomes = [bool(outcome) for outcome in outcomes]
    return f"{sum(outcomes) / max(len(outcomes), 1):.0%} ({sum(outcomes)} of {len(outcomes)})"


def print_landmark_errors(root, split):
    finder = LandmarkFinder.load(torch.device("cpu"))
    errors = []
    for path, targets in list_idrid_landmarks(root, split):
        view = inspect_image(read_image(path)).view
        landmarks = finder.find_landmarks(view)
        pairs = zip((landmarks.fovea, landmarks.disc), targets, strict=True)
        scale = IDRID_WIDTH / view.fov.shape[1]
        errors.append([math.dist(a, b) * scale if a else math.nan for a, b in pairs])
    for name, values in zip(("fovea", "disc"), np.transpose(errors), strict=True):
        print(
            f"IDRiD's {name}: found in {format_fraction(values >= 0)}, "
            f"mean {np.nanmean(values):.1f} px, median {np.nanmedian(values):.1f}"
        )


def measure_images(model, images):
    """Return the row of each image that is gradable."""
    rows = {}
    for image in images:
        with suppress(UngradableError):
            rows[image] = drusen.measure(image.path, model=model).row
    return rows


def print_stages(images, rows):
    odir = [image for image in images if image.collection == "odir"]
    gradable = [image for image in odir if image in rows]
    located = [image for image in gradable if rows[image]["eye"]]
    positives = [image for image in images if image.has_drusen]
    fractions = {
        "ODIR, gradable": (image in rows for image in odir),
        "  of those, with side and scale": (image in located for image in gradable),
        "  the side is right": (rows[image]["eye"] == image.eye for image in located),
        "STARE with drusen, with side and scale": (
            rows.get(image, {}).get("eye") for image in positives if image.collection == "stare"
        ),
        "with drusen, ungradable": (image not in rows for image in positives),
    }
    for name, outcomes in fractions.items():
        print(f"{name}: {format_fraction(outcomes)}")
    table = {}
    for image in sorted(images, key=lambda image: (image.collection, image.grade)):
        stage = rows[image]["drusen_stage_min"] or "not staged" if image in rows else "ungradable"
        table.setdefault(f"{image.collection} {image.grade}", Counter())[stage] += 1
    columns = *STAGES, "not staged", "ungradable"
    print(format_markdown([{"graders": k} | {c: v[c] for c in columns} for k, v in table.items()]))


def is_refused_in_time(model, rgb, degrade):
    """Return whether `degrade` makes the image ungradable before it halves the mask's area."""
    original_area = model.predict(rgb).mask.sum()
    with suppress(UngradableError):
        for level in range(1, 20):
            prediction = model.predict(degrade(rgb, level))
            if prediction.ungradable:
                break
            if prediction.mask.sum() <= original_area / 2:
                return False
    return True


def print_degradations(model, images):
    for name, degrade in DEGRADATIONS.items():
        outcomes = (is_refused_in_time(model, read_image(i.path), degrade) for i in images)
        print(f"{name}, ungradable before half the area is lost: {format_fraction(outcomes)}")


def get_unstaged_reason(path):
    """Return why the checks withhold the stage, with no segmenter.

    An empty mask is the worst case, since `none` needs more of the grid than any other stage.
    """
    rgb = read_image(path)
    mask = np.zeros(rgb.shape[:2], bool)
    try:
        analysis, _ = get_analyzer(None).analyze_mask(rgb, mask)
    except UngradableError as error:
        return str(error)
    row = measure(analysis, mask, ImageMetadata()).row
    return None if row["drusen_stage_min"] else row["message"]


def print_lost_stages(images, baseline):
    rows = read_table(baseline, ["image", "drusen_stage_min"]).values()
    staged_names = {Path(row["image"]).name for row in rows if row["drusen_stage_min"]}
    staged = [image for image in images if image.has_drusen and image.path.name in staged_names]
    reasons = {image: get_unstaged_reason(image.path) for image in staged}
    for image, reason in reasons.items():
        if reason:
            print(f"{image.path.name}: {reason}")
    for collection in "odir", "stare":
        is_lost = (reasons[image] for image in staged if image.collection == collection)
        print(f"{collection}, eyes with drusen that lose their stage: {format_fraction(is_lost)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--checkpoint")
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("--baseline", type=Path, help="an earlier release's results.csv of ROOT")
    arguments = parser.parse_args()
    reuse_freed_memory()
    images = list_graded_images(arguments.root)
    if arguments.baseline:
        print_lost_stages(images, arguments.baseline)
        return
    model = drusen.load(arguments.checkpoint)
    images = [image for image in images if image.split == arguments.split]
    print_landmark_errors(arguments.root, arguments.split)
    rows = measure_images(model, images)
    print_stages(images, rows)
    positives = [i for i in rows if i.has_drusen and (rows[i]["grid_area_mm2"] or 0) > 0.1]
    print_degradations(model, positives)


if __name__ == "__main__":
    main()
