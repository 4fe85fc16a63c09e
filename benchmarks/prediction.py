"""Checkpoints on one image: seconds from file to mask, peak memory, and the effect of tiling."""

import argparse
import tempfile

import numpy as np

import drusen
from benchmarks.timing import measure_peak_gigabytes, measure_seconds
from drusen.report.tables import format_markdown


def measure_checkpoint(checkpoint, image):
    segmenter = drusen.load(checkpoint)
    seconds, whole = measure_seconds(lambda: segmenter.predict(image), repeats=3)
    row = {"checkpoint": checkpoint, "model": segmenter.metadata.model, "seconds": seconds}
    if segmenter.metadata.model == "drw":
        segmenter.model.tile_size = 256
        difference = np.abs(segmenter.predict(image).probability - whole.probability).max()
        with tempfile.TemporaryDirectory() as output_directory:
            options = "--out", output_directory, "--checkpoint", checkpoint, "--device", "cpu"
            row["peak, GB"] = measure_peak_gigabytes("-m", "drusen.predict", image, *options)
        row["tiled minus whole"] = f"{difference:.0e}"
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("checkpoints", nargs="+")
    options = parser.parse_args()
    print(format_markdown([measure_checkpoint(c, options.image) for c in options.checkpoints]))
