"""The model card's table: a model against the graders' labels of the public collections.

Intervals are 95%, from resampling patients. Images that the model has seen are left out of the
test split.
"""

import argparse
import functools
import json
import math
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import torch
from scipy.stats import rankdata

import drusen
from benchmarks.perturbations import NARROWER_FIELD, get_narrower_field, perturb_image
from drusen.data.sources.public import PublicSource
from drusen.errors import UngradableError
from drusen.grading.stage import AMD_STAGES
from drusen.io.images import read_image
from drusen.metrics.bootstrap import bootstrap_statistic
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.perceptual_hash import compute_perceptual_hash, find_near_duplicates
from drusen.report.tables import format_interval, format_markdown

# Mask areas, as fractions of the image.
ONE_DRUSE = 0.005 / 100
MANY_DRUSEN = 0.3 / 100

load_segmenter = functools.cache(drusen.load)


def predict_unchecked(segmenter, rgb):
    """Predict even for an image that `drusen-predict` calls ungradable."""
    return segmenter.predict_preprocessed(segmenter.preprocess(rgb))


def compute_area_ratios(segmenter, rgb, fov, mask):
    """Return the area after each perturbation, over the area before it."""
    ratios = {}
    for name, copy in perturb_image(rgb, fov).items():
        before = (mask & get_narrower_field(fov) if name == NARROWER_FIELD else mask).mean()
        if before > ONE_DRUSE:
            ratios[name] = predict_unchecked(segmenter, copy).mask.mean() / before
    return ratios


def evaluate_image(checkpoint, device, sample, labels):
    """Return one image's labels, scores and row of results.csv."""
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    segmenter = load_segmenter(checkpoint, device)
    rgb = read_image(sample.image)
    fov = find_fov(rgb)
    try:
        measurement = drusen.measure(rgb, model=segmenter)
        row, mask = measurement.row, measurement.mask
        scores = row["drusen_score"], row["other_lesion_score"]
        widths = [x["width_um"] for x in measurement.lesions if x["subfield"] != "outside"]
    except UngradableError as error:
        row = {"status": "ungradable", "message": str(error), "drusen_stage_min": None}
        widths = []
    if row.get("drusen_score") is None:
        prediction = predict_unchecked(segmenter, rgb)
        mask = prediction.mask
        scores = prediction.drusen_score, prediction.other_lesion_score
    area = float(mask.mean())
    has_many = sample.label and ("many" in labels.get("drusen_grade", "") or area > MANY_DRUSEN)
    perceptual_hash = compute_perceptual_hash(rgb, fov)
    return {
        "image": sample.name,
        "collection": sample.name.partition("/")[0],
        "patient": sample.patient,
        "split": sample.split,
        "drusen": sample.label,
        "labels": labels,
        "is_seen": find_near_duplicates([perceptual_hash], segmenter.metadata.seen)[0],
        "score": scores[0],
        "other_lesion_score": scores[1],
        "area": area,
        "row": row,
        "widths_um": widths,
        "ratios": compute_area_ratios(segmenter, rgb, fov, mask) if has_many else {},
    }


def compute_auroc(labels, values):
    """The Mann-Whitney statistic; NaN without both labels."""
    positive_count = labels.sum()
    pair_count = positive_count * (len(labels) - positive_count)
    rank_sum = rankdata(values)[labels > 0].sum()
    return (rank_sum - positive_count * (positive_count + 1) / 2) / (pair_count or math.nan)


def compute_kappa(first, second):
    """Cohen's kappa of two binary ratings; NaN if both are constant."""
    expected = first.mean() * second.mean() + (1 - first.mean()) * (1 - second.mean())
    return ((first == second).mean() - expected) / ((1 - expected) or math.nan)


def summarize(name, results, get_values, statistic=np.mean):
    """Return a table row for `statistic` of the columns that `get_values` gives for each result."""
    values = np.array([np.atleast_1d(get_values(result)) for result in results], float)
    if not len(values) or np.isnan(values).any():
        return {"figure": name, "n": len(results)}
    interval = bootstrap_statistic(
        lambda indices: statistic(*values[indices].T), [result["patient"] for result in results]
    )
    value = format_interval(statistic(*values.T), *interval)
    return {"figure": name, "n": len(results), "value": value}


def select_collection(results, *names):
    return [result for result in results if result["collection"] in names]


def get_stage(result):
    return result["row"]["drusen_stage_min"]


def is_normal(result):
    labels = result["labels"]
    return labels.get("group") == "normal" or labels.get("diagnosis") == "Normal"


def summarize_detection(results):
    stare = select_collection(results, "stare")
    groups = {
        "ODIR": select_collection(results, "odir"),
        "ODIR with its look-alikes": select_collection(results, "odir", "odir-look-alikes"),
        "STARE, any drusen": stare,
        "STARE, large drusen": [r for r in stare if "fine" not in r["labels"]["drusen_grade"]],
    }
    for key in "score", "area":
        for name, group in groups.items():
            name = f"AUROC by {key}: {name}"
            yield summarize(name, group, lambda r, key=key: (r["drusen"], r[key]), compute_auroc)
    normal = [result for result in results if is_normal(result) and not result["drusen"]]
    positive = [result for result in results if result["drusen"]]
    look_alikes = select_collection(results, "odir-look-alikes")
    yield summarize("normal eyes clean", normal, lambda r: r["area"] < ONE_DRUSE)
    yield summarize("look-alikes clean", look_alikes, lambda r: r["area"] < ONE_DRUSE)
    yield summarize("eyes with drusen marked", positive, lambda r: r["area"] > ONE_DRUSE)
    yield summarize("eyes with drusen staged", positive, lambda r: get_stage(r) is not None)
    yield summarize(
        "staged normal eyes that are none or ageing",
        [result for result in normal if get_stage(result)],
        lambda r: get_stage(r) not in AMD_STAGES,
    )
    yield summarize(
        "staged dry AMD eyes that are early or intermediate",
        [r for r in positive if get_stage(r) and r["labels"].get("group") == "dry_amd"],
        lambda r: get_stage(r) in AMD_STAGES,
    )


def summarize_repeatability(results):
    eyes = defaultdict(list)
    for result in select_collection(results, "deepdrid"):
        eyes[result["patient"], result["labels"]["eye"]].append(result)
    pairs = [
        {"patient": patient, "stages": list(map(get_stage, fields))}
        for (patient, _), fields in eyes.items()
        if len(fields) == 2
    ]
    yield summarize("DeepDRiD pairs staged", pairs, lambda pair: all(pair["stages"]))
    yield summarize(
        "kappa of their two fields, for early or intermediate AMD",
        [pair for pair in pairs if all(pair["stages"])],
        lambda pair: [stage in AMD_STAGES for stage in pair["stages"]],
        compute_kappa,
    )
    for name in dict.fromkeys(name for result in results for name in result["ratios"]):
        yield summarize(
            f"area within 15% after {name}",
            [result for result in results if name in result["ratios"]],
            lambda r, name=name: abs(r["ratios"][name] - 1) < 0.15,
        )


def summarize_flags(results):
    fives = select_collection(results, "fives")
    late, normal = ([r for r in fives if r["labels"]["diagnosis"] == d] for d in ("amd", "normal"))
    yield summarize(
        "FIVES AMD eyes that are ok, none or ageing, with no message",
        late,
        lambda r: (
            r["row"]["status"] == "ok"
            and get_stage(r) not in AMD_STAGES
            and not r["row"]["message"]
        ),
    )
    yield summarize(
        "FIVES normal eyes with the late AMD message",
        normal,
        lambda r: "late AMD" in r["row"]["message"],
    )
    yield summarize(
        "AUROC of other_lesion_score: FIVES AMD against normal",
        late + normal,
        lambda r: (r["labels"]["diagnosis"] == "amd", r["other_lesion_score"]),
        compute_auroc,
    )
    for name, grades in ("4 or less", ("1", "4")), ("8 or more", ("8", "10")):
        yield summarize(
            f"DeepDRiD images with a clarity of {name} that are ok",
            [result for result in results if result["labels"].get("clarity") in grades],
            lambda r: r["row"]["status"] == "ok",
        )


def format_table(results):
    summaries = summarize_detection, summarize_repeatability, summarize_flags
    return format_markdown([row for summary in summaries for row in summary(results)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="holds the public collections")
    parser.add_argument("--checkpoint")
    parser.add_argument("--splits", nargs="+", default=["test"], choices=["train", "val", "test"])
    parser.add_argument("--collections", nargs="+", default=PublicSource.collections[:-1])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=torch.get_num_threads())
    parser.add_argument("--save", type=Path, help="write each image's results to this JSON file")
    arguments = parser.parse_args()
    source = PublicSource(arguments.root, collections=arguments.collections)
    images = [pair for pair in source.read_collections() if pair[0].split in arguments.splits]
    evaluate = functools.partial(evaluate_image, arguments.checkpoint, arguments.device)
    with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as pool:
        results = list(pool.map(evaluate, *zip(*images, strict=True)))
    if arguments.save:
        arguments.save.write_text(json.dumps(results))
    unseen = [result for result in results if result["split"] == "val" or not result["is_seen"]]
    print(f"Left out {len(results) - len(unseen)} of {len(results)} images as seen")
    print(format_table(unseen))


if __name__ == "__main__":
    main()
