"""Generated fundus images, and helpers that run the commands."""

import csv
import functools
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pydicom
import pytest
import skimage.data
import torch
from PIL import Image

from drusen.data.simulation import simulate

ROOT = Path(__file__).parents[1]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
SMALL = "model.preprocessing.field_px=128"
# Settings that make each model's fit take a second or two.
FAST_OVERRIDES = {
    "drw": ["model.pretrained=false", "model.patches.margin=0", "trainer.max_steps=40"],
    "drw_paper": ["model.pretrained=false", "model.patches.batch_size=2", "trainer.max_steps=2"],
    "sfl": ["model.samples=400", "model.patch=9"],
    "sfl_paper": ["model.samples=400"],
    "halt": [],
    "liu": [],
    "zheng": ["model.samples=300"],
}
FAST_OVERRIDES["unet"] = FAST_OVERRIDES["drw"]


def make_fundus_image(seed, size=(150, 170), lesions=12, surround=(0, 0, 0)):
    """Return an image with random vessels and bright lesions, and the lesions' mask."""
    rng = np.random.default_rng(seed)
    height, width = size
    radius = 0.47 * min(size)
    shade = cv2.resize(rng.normal(1, 0.03, (12, 12)), (width, height))
    for _ in range(14):
        ends = (rng.random((2, 2)) * (width, height)).astype(int).tolist()
        cv2.line(shade, *ends, 0.75, max(round(radius / 50), 1))
    mask = np.zeros(size, np.uint8)
    for _ in range(lesions):
        x, y = np.array([width, height]) / 2 + rng.uniform(-0.55, 0.55, 2) * radius
        cv2.circle(mask, (int(x), int(y)), round(radius * rng.uniform(0.03, 0.06)), 1, -1)
    rgb = shade[..., None] * (170, 90, 40) + mask[..., None] * np.array([40, 65, 25])
    rgb = cv2.GaussianBlur(rgb, (0, 0), 0.7) + rng.normal(0, 1.5, rgb.shape)
    rgb[~make_fov_mask(size)] = surround
    return rgb.clip(0, 255).astype(np.uint8), mask.astype(bool)


def make_fov_mask(size):
    """Return the field of view that `make_fundus_image` draws."""
    y, x = np.indices(size)
    return np.hypot(y - (size[0] - 1) / 2, x - (size[1] - 1) / 2) < 0.47 * min(size)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels
    Image.fromarray(pixels).save(path, **options)
    return path


def save_dicom(path, pixels, colour="RGB"):
    file = pydicom.Dataset()
    file.PatientName, file.PatientID = "Secret^Name", "SECRET-4711"
    file.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    file.set_pixel_data(pixels, colour, 8 if pixels.dtype == np.uint8 else 12)
    file.save_as(path, enforce_file_format=True)
    return path


@functools.cache
def load_retina(drusen=False, side=700):
    """Return scikit-image's healthy left eye, optionally with simulated drusen, and its mask."""
    rgb = cv2.resize(skimage.data.retina(), (side, side), interpolation=cv2.INTER_AREA)
    if drusen:
        return simulate(rgb, np.random.default_rng(3), degrees=45)
    return rgb, np.zeros((side, side), bool)


def write_dataset(root, seeds, **options):
    for seed in seeds:
        rgb, mask = make_fundus_image(seed, **options)
        save_image(root / "images" / f"eye{seed}.png", rgb)
        save_image(root / "masks" / f"eye{seed}.png", mask)
    return root


def get_fast_overrides(root, model="drw"):
    return [
        "dataset=folder",
        f"dataset.root={root}",
        f"model={model}",
        SMALL,
        *FAST_OVERRIDES[model],
    ]


def run_command(command, *arguments):
    """Run a command's real entry point in this process, which avoids the import time."""
    with mock.patch.object(sys, "argv", [command, *map(str, arguments)]):
        importlib.import_module(f"drusen.{command}").main()


def run_expecting_error(command, *arguments):
    """Run a command that must fail, and return its error message."""
    with pytest.raises(SystemExit) as stop:
        run_command(command, *arguments)
    assert isinstance(stop.value.code, str), "a traceback, not a message"
    return stop.value.code


def start_command(command, *arguments, env=None, **options):
    """Start a command in a subprocess."""
    return subprocess.Popen(
        [sys.executable, "-m", f"drusen.{command}", *map(str, arguments)],
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_for_file(path, process):
    while not path.exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


def wait_for_exit(process, status=0):
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output


def read_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def load_raw_checkpoint(directory, name="last"):
    return torch.load(directory / "checkpoints" / f"{name}.ckpt", weights_only=True)


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
