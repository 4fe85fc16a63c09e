"""In-memory batches, tiny models and quiet trainers for the tests of training."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from pytorch_lightning import Trainer
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from torch import nn
from torch.utils.data import DataLoader

from drusen.models import drw_paper
from drusen.models.base import Example, to_model_input
from tests.support import get_fast_overrides, make_fov_mask, make_fundus_image

TINY_DRW = {"pretrained": False, "widths": [8], "low_level": 4}


@contextmanager
def shrink_drw_paper():
    """Give `drw_paper` an eighth of VGG16's channels, and its seed model a tenth of its samples."""
    layers = [layer if layer == "M" else layer // 8 for layer in drw_paper.vgg.cfgs["D"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(drw_paper.vgg.cfgs, "D", layers)
        patch.setattr(drw_paper, "_SEMANTIC_CHANNELS", layers[0])
        patch.setattr(drw_paper, "Zheng", partial(drw_paper.Zheng, samples=300))
        yield


def make_batch(seed, batch_size=4, size=48):
    """Central crops of generated images, as a task receives them."""
    pairs = [make_fundus_image(seed * batch_size + n, (96, 96)) for n in range(batch_size)]
    crop = slice(48 - size // 2, 48 + size // 2)
    images = torch.stack([torch.from_numpy(rgb[crop, crop]) for rgb, _ in pairs])
    masks = torch.stack([torch.from_numpy(mask[crop, crop]) for _, mask in pairs])
    return {"image": to_model_input(images), "mask": masks[:, None].float()}


def make_loader(batch_count, first_seed=0, **options):
    """A loader that cycles through four batches."""
    batches = [make_batch(first_seed + n, **options) for n in range(min(batch_count, 4))]
    return DataLoader([batches[n % 4] for n in range(batch_count)], batch_size=None)


def make_examples(count, size=(96, 96)):
    pairs = [make_fundus_image(seed, size) for seed in range(count)]
    fov_mask = torch.from_numpy(make_fov_mask(size))
    return [
        Example(to_model_input(torch.from_numpy(rgb)[None]), fov_mask, torch.from_numpy(mask))
        for rgb, mask in pairs
    ]


def make_plain_module():
    """A torch module that knows nothing of this package."""
    return nn.Sequential(
        nn.Conv2d(3, 8, 5, padding=2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 1, 1)
    )


def make_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | options)


def get_tiny_overrides(root, *overrides):
    """The overrides of a `drw` run that takes a few milliseconds a step."""
    tiny = "model.widths=[8]", "model.low_level=4", "dataset.window=32", "trainer.max_steps=4"
    return [*get_fast_overrides(root), *tiny, "trainer.enable_progress_bar=false", *overrides]


def read_events(directory):
    accumulator = EventAccumulator(str(directory / "tensorboard"), {"tensors": 0})
    accumulator.Reload()
    return accumulator


def get_scalars(accumulator, tag):
    return [make_ndarray(event.tensor_proto).item() for event in accumulator.Tensors(tag)]
