"""The patch pipeline: its speed against stock albumentations, start-up time and memory."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import default_collate

from benchmarks.timing import measure_peak_gigabytes, measure_seconds
from drusen.config import compose_config
from drusen.data import PatchDataModule
from drusen.data.index import DatasetIndex
from drusen.io.tables import write_csv

TRAIN_COMMAND = "-m", "drusen.train", "trainer.enable_progress_bar=false", "trainer=cpu"


def build_peer_transform(size, augmentation):
    """Build the fastest equivalent from stock albumentations, which warps only a crop."""
    crop_size = math.ceil(size * 1.5)
    crops = [A.CropNonEmptyMaskIfExists(crop_size, crop_size), A.RandomCrop(crop_size, crop_size)]
    scale = 1 + augmentation.scale
    transforms = [
        A.OneOf(crops, p=1),
        A.Affine(scale=(1 / scale, scale), rotate=(-180, 180), p=1),
        A.CenterCrop(size, size),
        A.HorizontalFlip(),
        A.Illumination(p=1),
        A.RandomBrightnessContrast(augmentation.colour, augmentation.colour, p=1),
        A.RGBShift(p=1),
        A.RandomGamma(p=1),
        A.GaussianBlur(p=augmentation.sharpness),
        A.GaussNoise((0.005, 0.02), p=augmentation.noise),
    ]
    return A.Compose(transforms, seed=0)


def compare_throughput(datamodule):
    """Print both pipelines' patches a second, and return ours."""
    batch_size = datamodule.sampling.batch_size
    arrays = [[np.array(a) for a in s.entry.map_pixels()] for s in datamodule.train_samples]
    transform = build_peer_transform(datamodule.patch_size, datamodule.augmentation)

    def load_batches():
        return [datamodule.train_dataset[index] for index in range(len(arrays))]

    def load_peer_batches():
        for image, mask in arrays:
            default_collate([transform(image=image, mask=mask) for _ in range(batch_size)])

    patch_count = len(arrays) * batch_size
    rate = patch_count / measure_seconds(load_batches, 7)[0]
    peer_rate = patch_count / measure_seconds(load_peer_batches, 3)[0]
    print(f"Patches a second: {rate:.0f} against {peer_rate:.0f}, {rate / peer_rate:.1f} times")
    return rate


def measure_training(overrides, step_count, batch_size, loading_rate, directory):
    logging = "trainer.log_every_n_steps=1", "+trainer.limit_test_batches=1"
    arguments = *overrides, *logging, f"trainer.max_steps={step_count}", f"output_dir={directory}"
    start_time = time.time()
    command = sys.executable, *TRAIN_COMMAND, *arguments
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    events = EventAccumulator(str(directory / "tensorboard")).Reload().Scalars("train/loss")
    first, last = events[step_count // 10], events[-1]
    rate = batch_size * (last.step - first.step) / (last.wall_time - first.wall_time)
    print(f"The first step ends {events[0].wall_time - start_time:.1f} s after the start")
    print(f"Training takes {rate:.0f} patches a second; loading is {rate / loading_rate:.1%} of it")


def measure_memory(samples, step_count, directory):
    rows = [{"image": s.image.absolute(), "mask": s.mask.absolute()} for s, *_ in samples]
    write_csv(manifest := directory / f"{len(rows)}.csv", rows)
    overrides = (
        "dataset=manifest",
        f"dataset.manifest={manifest}",
        f"trainer.max_steps={step_count}",
    )
    output = f"output_dir={directory / str(len(rows))}"
    gigabytes = measure_peak_gigabytes(*TRAIN_COMMAND, *overrides, output)
    print(f"Peak memory of a run on {len(rows)} images: {gigabytes:.2f} GB")


def main(idrid, steps):
    overrides = ["dataset=idrid", f"dataset.root='{idrid}'"]
    datamodule = PatchDataModule(DatasetIndex.from_config(compose_config(overrides)["dataset"]))
    datamodule.setup("fit")
    rate = compare_throughput(datamodule)
    with tempfile.TemporaryDirectory() as scratch:
        batch_size = datamodule.sampling.batch_size
        measure_training(overrides, steps, batch_size, rate, Path(scratch, "run"))
        for count in sorted({8, min(80, len(datamodule.samples))}):
            measure_memory(datamodule.samples[:count], steps, Path(scratch))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("idrid", help="the directory that holds A. Segmentation")
    parser.add_argument("--steps", type=int, default=100, help="of each training run")
    main(**vars(parser.parse_args()))
