"""Time to a validation AUPR: `drusen-train` with its defaults, against a plain U-Net pipeline.

The peer is segmentation_models.pytorch's U-Net on a pretrained ResNet-18, in a plain Lightning loop
with stock albumentations. It is given our splits, our preprocessed images in memory and our
validation metric, which all favour it. Each side tries the time limits in ascending order, with its
learning-rate schedule fitted to each, until one run reaches the target. That run's time counts,
with its validations and its first-step warm-up, and without preprocessing.
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from datetime import timedelta
from unittest import mock

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import cv2
import numpy as np
import pytorch_lightning as pl
import segmentation_models_pytorch as smp
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate, pad
from torch.utils.data import DataLoader, Dataset, get_worker_info

from drusen import train
from drusen.config import compose_config
from drusen.data.datasets import WholeImageDataset
from drusen.data.index import DatasetIndex, select_split
from drusen.metrics.pixel import PixelMetrics
from drusen.models.components.pretrained import load_imagenet_weights, load_matching_weights
from drusen.preprocessing.pipeline import Preprocessing

PEER_CROP_SIZE = 256
PEER_BATCH_SIZES = {"cpu": 2, "cuda": 16}  # As many pixels as in a batch of ours.
PEER_LEARNING_RATE = 1e-3


class TargetTimer(pl.Callback):
    """Stops a run when `val/aupr` reaches `target`, and appends its row to `rows`."""

    rows = []  # noqa: RUF012  (Hydra constructs the instance, so the result is on the class.)

    def __init__(self, target):
        self.target = target
        self.best_aupr = 0.0
        self.target_seconds = None
        self.utilisations = []

    def on_fit_start(self, trainer, module):
        self.start_time = time.perf_counter()
        self.is_finished = threading.Event()
        if module.device.type == "cuda":
            threading.Thread(target=self.sample_utilisation, daemon=True).start()

    def sample_utilisation(self):
        """Poll NVML for the percentage of time in which a kernel was running."""
        while not self.is_finished.wait(0.1):
            self.utilisations.append(torch.cuda.utilization())

    def on_validation_end(self, trainer, module):
        self.best_aupr = max(self.best_aupr, float(trainer.callback_metrics["val/aupr"]))
        if self.best_aupr >= self.target and self.target_seconds is None:
            self.target_seconds = time.perf_counter() - self.start_time
            trainer.should_stop = True

    def on_train_end(self, trainer, module):
        self.is_finished.set()
        row = {"to target, s": self.target_seconds, "best val AUPR": self.best_aupr}
        row |= {"ran for, s": time.perf_counter() - self.start_time, "steps": trainer.global_step}
        if self.utilisations:
            row["GPU busy, mean %"] = round(statistics.mean(self.utilisations))
            row["median %"] = round(statistics.median(self.utilisations))
        self.rows.append(row)


class PeerDataset(Dataset):
    """Random crops, of which 70% hold a lesion."""

    def __init__(self, samples, length, seed):
        self.arrays = [[np.array(array) for array in s.entry.map_pixels()] for s in samples]
        self.length = length
        size = PEER_CROP_SIZE
        crops = [A.CropNonEmptyMaskIfExists(size, size, p=0.7), A.RandomCrop(size, size, p=0.3)]
        transforms = [
            A.PadIfNeeded(size, size),
            A.OneOf(crops, p=1),
            A.D4(),
            A.Affine(scale=(0.8, 1.25), rotate=(-45, 45), p=0.5),
            A.RandomBrightnessContrast(0.1, 0.15),
            A.HueSaturationValue(5, 15, 10),
            A.GaussianBlur(p=0.2),
            A.Normalize(),
            A.ToTensorV2(),
        ]
        self.transform = A.Compose(transforms, seed=seed)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image, soft_mask = self.arrays[index % len(self.arrays)]
        crop = self.transform(image=image, mask=soft_mask)
        return crop["image"], crop["mask"][None] / 255


def initialise_worker(_):
    """Give each forked worker its own random stream, and one OpenCV thread."""
    cv2.setNumThreads(0)
    worker = get_worker_info()
    worker.dataset.transform.set_random_seed(worker.seed % 2**32)


class PeerModule(pl.LightningModule):
    def __init__(self, pretrained, time_limit):
        super().__init__()
        self.network = smp.Unet("resnet18", encoder_weights=None)
        if pretrained:
            weights = load_imagenet_weights("resnet18.a1_in1k", pretrained)
            load_matching_weights(self.network.encoder, weights, "ResNet-18")
        self.network.to(memory_format=torch.channels_last)
        self.dice_loss = smp.losses.DiceLoss("binary")
        self.metrics = PixelMetrics()
        self.time_limit = time_limit

    def training_step(self, batch):
        image, target = batch
        logits = self.network(image.contiguous(memory_format=torch.channels_last)).float()
        return binary_cross_entropy_with_logits(logits, target) + self.dice_loss(logits, target)

    def validation_step(self, batch):
        image, mask, fov_mask = batch
        height, width = image.shape[1:]
        logits = self.network(pad(image[None], (0, -width % 32, 0, -height % 32)))
        probability = logits[..., :height, :width].float().sigmoid()
        probability = interpolate(probability, mask.shape, mode="bilinear")[0, 0]
        self.metrics.update(probability, mask, fov_mask)

    def on_validation_epoch_end(self):
        self.log("val/aupr", self.metrics.compute()["aupr"])
        self.metrics.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), PEER_LEARNING_RATE, fused=True)
        start_time = time.perf_counter()

        def compute_factor(_):
            progress = (time.perf_counter() - start_time) / self.time_limit
            return max(min(0.01 + progress / 0.03, 1, (1 - progress) / 0.7), 0)  # As ours.

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_factor)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train_peer(overrides, device, target, time_limit, seed):
    config = compose_config(overrides)
    model_config = config["model"]
    index = DatasetIndex.from_config(config["dataset"])
    samples = index.prepare_splits(Preprocessing(**model_config["preprocessing"]))
    train_samples = select_split(samples, "train")
    pl.seed_everything(seed, verbose=False)

    # An epoch has as many pixels as one of ours, and so both sides validate equally often.
    patch_size = index.tiling.window + 2 * model_config["patches"]["margin"]
    patch_count = len(train_samples) * model_config["training"]["patches_per_photograph"]
    dataset = PeerDataset(train_samples, patch_count * patch_size**2 // PEER_CROP_SIZE**2, seed)
    is_gpu = device == "cuda"
    train_loader = DataLoader(
        dataset,
        PEER_BATCH_SIZES[device],
        shuffle=True,
        drop_last=True,
        num_workers=max(len(os.sched_getaffinity(0)) - 1, 1) if is_gpu else 0,
        worker_init_fn=initialise_worker,
        pin_memory=is_gpu,
        persistent_workers=is_gpu,
        multiprocessing_context="fork" if is_gpu else None,
    )
    val_dataset = WholeImageDataset(select_split(samples, "val"))
    normalise = A.Compose([A.Normalize(), A.ToTensorV2()])
    val_items = [
        (normalise(image=item["preprocessed"].image)["image"], item["mask"], item["fov_mask"])
        for item in map(val_dataset.__getitem__, range(len(val_dataset)))
    ]
    trainer = pl.Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-mixed" if is_gpu or torch.cpu._is_avx512_bf16_supported() else "32-true",
        max_time=timedelta(seconds=time_limit),
        max_epochs=-1,
        benchmark=True,
        callbacks=[TargetTimer(target)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    module = PeerModule(model_config["pretrained"], time_limit)
    trainer.fit(module, train_loader, DataLoader(val_items, None))
    return TargetTimer.rows.pop()


def train_drusen(overrides, device, target, time_limit, seed):
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = [
            *overrides,
            f"seed={seed}",
            f"output_dir={output_directory}",
            f"trainer.accelerator={device}",
            f"trainer.max_time=0:0:0:{time_limit}",
            "trainer.enable_progress_bar=false",
            "+trainer.limit_test_batches=1",
            f"+callbacks.target_timer={{_target_:{__name__}.TargetTimer,target:{target}}}",
        ]
        with mock.patch.object(sys, "argv", ["train", *arguments]):
            train.main()
    return TargetTimer.rows.pop()


def compare_training(overrides, device, target, time_limits, seeds, sides):
    """Yield a row for each run as it ends, then the speed-up of each seed."""
    # Loads the device's libraries, which the side that runs first would otherwise pay for.
    convolution = torch.nn.Conv2d(3, 8, 3, device=device)
    convolution(torch.rand(1, 3, 8, 8, device=device)).sum().backward()
    trainers = {"drusen": train_drusen, "peer": train_peer}
    for seed in seeds:
        seconds = {}
        for side in sides:
            for time_limit in sorted(time_limits):
                row = trainers[side](overrides, device, target, time_limit, seed)
                yield {"side": side, "seed": seed, "limit, s": time_limit} | row
                seconds[side] = row["to target, s"]
                if seconds[side]:
                    break
        if len(seconds) == 2:
            speed_up = format_speed_up(seconds["drusen"], seconds["peer"], max(time_limits))
            yield {"side": f"speed-up to {target}: {speed_up}", "seed": seed}


def format_speed_up(seconds, peer_seconds, max_limit):
    """A side that missed the target needs more than `max_limit`, which bounds the ratio."""
    if seconds and peer_seconds:
        return f"{peer_seconds / seconds:.1f}"
    if seconds:
        return f"over {max_limit / seconds:.1f}"
    return f"under {peer_seconds / max_limit:.1f}" if peer_seconds else "neither reached it"
