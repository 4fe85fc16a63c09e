"""Ablation of the walk: `drw` with and without it on IDRiD's hard exudates, over three seeds.

Beside AUPR it gives a boundary F-score: the harmonic mean of the fractions of the predicted and the
target boundary that lie within 3 pixels of the other, pooled over the test images at full size.
"""

import argparse
import sys
from pathlib import Path
from unittest import mock

import cv2
import numpy as np

import drusen
from drusen import train
from drusen.config import compose_config
from drusen.data.index import DatasetIndex
from drusen.report.tables import format_markdown
from drusen.sweeps.jobs import read_job_records

_TOLERANCE_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))


def count_boundary_pixels(predicted, target):
    """Count the matched and the total boundary pixels, of the prediction and of the target."""
    masks = predicted.view(np.uint8), target.view(np.uint8)
    boundaries = [mask - cv2.erode(mask, np.ones((3, 3))) for mask in masks]
    return [
        [np.count_nonzero(a & cv2.dilate(b, _TOLERANCE_KERNEL)), np.count_nonzero(a)]
        for a, b in (boundaries, boundaries[::-1])
    ]


def main(idrid, steps, output_directory, overrides):
    overrides = ["dataset=idrid", f"dataset.root='{idrid}'", *overrides]
    sweep = "-m", "model.alpha=0.5,0", "seed=0,1,2", f"trainer.max_steps={steps}"
    arguments = "train", *sweep, *overrides, f"output_dir={output_directory}"
    with mock.patch.object(sys, "argv", list(arguments)):
        train.main()
    jobs = read_job_records(output_directory)
    segmenters = [drusen.load(job.directory / "checkpoints/best.ckpt") for job in jobs]
    index = DatasetIndex.from_config(compose_config(overrides)["dataset"])
    counts = np.zeros((len(jobs), 2, 2))
    for cached in index.prepare_test_samples(segmenters[0].metadata.preprocessing):
        preprocessed, target = cached.entry.load_preprocessed(), cached.entry.load_mask()
        masks = (segmenter.predict_preprocessed(preprocessed).mask for segmenter in segmenters)
        counts += [count_boundary_pixels(mask, target) for mask in masks]
    precision, recall = (counts[..., 0] / counts[..., 1]).T
    metrics = {
        key: np.array([job.read_metrics()[key] for job in jobs])
        for key in ("val/aupr", "test/aupr", "test/dice")
    }
    metrics["boundary F"] = 2 * precision * recall / (precision + recall)
    rows = [
        {"model": name}
        | {k: f"{v[part].mean():.4f} ± {v[part].std(ddof=1):.4f}" for k, v in metrics.items()}
        for name, part in (("with the walk", slice(3)), ("without", slice(3, 6)))
    ]
    print(format_markdown(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("idrid", help="the directory that holds A. Segmentation")
    add("--steps", type=int, default=1000)
    add("--override", dest="overrides", nargs="+", default=[], metavar="KEY=VALUE")
    add("--out", dest="output_directory", type=Path, default=Path("outputs/walk_gain"))
    main(**vars(parser.parse_args()))
