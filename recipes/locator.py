"""Train the bundled locator of the fovea and the optic disc.

It is trained on IDRiD's annotated landmarks. Twice during training it pseudo-labels the training
images of ODIR and STARE, and the confident ones join the data: they add cameras and diseases.
"""

import argparse
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from drusen.allocator import reuse_freed_memory
from drusen.callbacks import ProportionalEMA
from drusen.data.sources.public import PublicSource
from drusen.inference.landmarks import LandmarkFinder
from drusen.io.files import open_atomic
from drusen.io.images import read_image
from drusen.io.tables import read_table
from drusen.models.base import to_model_input
from drusen.models.checkpoint import BUNDLED_DIRECTORY
from drusen.models.locator import STRIDE, Locator, get_cell_centres
from drusen.preprocessing.pipeline import Preprocessing, preprocess_image
from drusen.tasks.schedulers import TrapezoidLR
from recipes.bundle import convert_to_float16
from recipes.locator_augmentation import LandmarkExample, augment_example

PREPROCESSING = Preprocessing(field_px=384, balance=0)
BATCH_SIZE = 8
PSEUDO_LABELS_PER_BATCH = 3
MIN_PSEUDO_LABEL_SUPPORT = 0.7
EPOCH_COUNT = 20
PSEUDO_LABEL_EPOCHS = 7, 12  # The pseudo-labels are updated after these many epochs.
SPLIT_BY_LAST_DIGIT = {"0": "test", "5": "test", "3": "val"}  # Of an image's name; else "train".
IDRID_WIDTH = 4288


def load_view(path):
    return preprocess_image(read_image(path), PREPROCESSING)


def list_idrid_landmarks(root, split):
    """Yield the path of each image of a split, with its fovea and disc as x and y."""
    directory = root / "idrid-landmarks"
    for row in read_table(directory / "labels.csv").values():
        if SPLIT_BY_LAST_DIGIT.get(Path(row["image"]).stem[-1], "train") == split:
            points = [[float(row[f"{name}_{axis}"]) for axis in "xy"] for name in ("fovea", "disc")]
            yield directory / row["image"], np.array(points)


def compute_mean_errors(finder, annotated_views):
    """Compute the mean errors of the fovea and the disc, in pixels at IDRiD's original width."""
    errors = [
        np.linalg.norm(finder.compute_votes(view)[0] - points, axis=1) / view.fov.shape[1]
        for view, points in annotated_views
    ]
    return IDRID_WIDTH * np.mean(errors, axis=0)


def make_example(view, points):
    """Stack a preprocessed image with its field of view, and map `points` to the working scale."""
    rows, columns = view.fov.box
    scale = np.array(view.image.shape[1::-1]) / view.fov.box_size
    pixels = np.dstack([view.image, view.fov_mask * np.uint8(255)])
    return LandmarkExample(pixels, (points - (columns.start, rows.start) + 0.5) * scale - 0.5)


def compute_pseudo_labels(finder, unlabelled_views):
    """Keep the confident predictions whose laterality agrees with that in ODIR's file names."""
    examples = []
    for name, view in unlabelled_views:
        points, supports = finder.compute_votes(view)
        landmarks = finder.find_landmarks(view)
        opposite_laterality = "left" if points[1, 0] > points[0, 0] else "right"
        is_confident = (
            landmarks.fovea and landmarks.disc and supports.min() > MIN_PSEUDO_LABEL_SUPPORT
        )
        if is_confident and opposite_laterality not in name:
            examples.append(make_example(view, points))
    return examples


def compute_loss(logits, votes, points, distances_outside):
    """Sum the cross-entropy against a Gaussian heat map, and the votes' weighted distance.

    `distances_outside` is how far each landmark lies outside the field of view, in disc radii.
    """
    points = points.float()[:, :, None]
    squared_distances = (get_cell_centres(points.device) - points).square().sum(-1)
    heat_map = (-squared_distances / (2 * STRIDE**2 * 0.8)).softmax(-1)
    # The disc is visible until its centre is most of a radius outside; the fovea is not.
    limits = distances_outside.new_tensor([0.2, 0.8])
    visibility = ((limits - distances_outside) / 0.2).clamp(0, 1).float()[..., None]
    target = torch.cat([heat_map * visibility, 1 - visibility], dim=2)
    vote_errors = ((votes - points).square().sum(-1) + 0.1).sqrt()
    cross_entropy = -(target * logits.log_softmax(-1)).sum(-1).mean()
    return cross_entropy + 0.5 * (target[..., :-1] * vote_errors).sum(-1).mean()


class LocatorTask(pl.LightningModule):
    def __init__(self, output_path):
        super().__init__()
        self.locator = Locator()
        self.locator.encoder.load_pretrained(True)
        self.locator.to(memory_format=torch.channels_last)
        self.output_path = output_path

    def training_step(self, batch):
        image, fov_mask, points, distances_outside = batch
        use_bfloat16 = self.device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=use_bfloat16):
            logits, votes = self.locator(to_model_input(image), fov_mask[:, None].float())
        return compute_loss(logits, votes, points, distances_outside)

    def validation_step(self, _):
        """Evaluate, pseudo-label and save, while the module holds the averaged weights."""
        data = self.trainer.datamodule
        finder = LandmarkFinder(self.locator, self.device)
        errors = compute_mean_errors(finder, data.val_views)
        self.print(f"Validation error of the fovea and the disc, px: {errors.round(1)}")
        if self.current_epoch + 1 in PSEUDO_LABEL_EPOCHS:
            data.pseudo_labelled = compute_pseudo_labels(finder, data.unlabelled_views)
            self.print(
                f"{len(data.pseudo_labelled)} of {len(data.unlabelled_views)} pseudo-labelled"
            )
        with open_atomic(self.output_path) as file:
            torch.save(convert_to_float16(self.locator.state_dict()), file)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 2.5e-3, weight_decay=0.05, fused=True)
        scheduler = TrapezoidLR(optimizer, warmup=0.03, decay=0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.progress = self.global_step / self.trainer.estimated_stepping_batches
        scheduler.step()

    def configure_gradient_clipping(self, optimizer, *_, **__):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 5)


class LocatorDataModule(pl.LightningDataModule):
    def __init__(self, root, steps_per_epoch):
        super().__init__()
        self.steps_per_epoch = steps_per_epoch
        self.rng = np.random.default_rng(0)
        self.annotated = [
            make_example(load_view(path), points)
            for path, points in list_idrid_landmarks(root, "train")
        ]
        self.pseudo_labelled = []
        self.val_views = [
            (load_view(path), points) for path, points in list_idrid_landmarks(root, "val")
        ]
        samples = PublicSource(str(root), collections=["odir", "stare"]).samples(root)
        self.unlabelled_views = [
            (s.name, load_view(s.image)) for s in samples if s.split == "train"
        ]

    def draw_batch(self, _):
        pools = [self.pseudo_labelled or self.annotated] * PSEUDO_LABELS_PER_BATCH
        pools += [self.annotated] * (BATCH_SIZE - PSEUDO_LABELS_PER_BATCH)
        examples = [augment_example(pool[self.rng.integers(len(pool))], self.rng) for pool in pools]
        return [torch.from_numpy(np.stack(part)) for part in zip(*examples, strict=True)]

    def train_dataloader(self):
        return DataLoader(range(self.steps_per_epoch), None, collate_fn=self.draw_batch)

    def val_dataloader(self):
        return DataLoader([0])  # One step evaluates the whole split.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="holds idrid-landmarks/, odir/ and stare/")
    parser.add_argument("--steps", type=int, default=5600)
    parser.add_argument("--out", type=Path, default=BUNDLED_DIRECTORY / "locator.pt")
    options = parser.parse_args()
    reuse_freed_memory()
    torch.manual_seed(0)
    trainer = pl.Trainer(
        devices=1,
        max_epochs=EPOCH_COUNT,
        callbacks=[ProportionalEMA(0.05)],
        logger=False,
        enable_checkpointing=False,
        num_sanity_val_steps=0,
    )
    datamodule = LocatorDataModule(options.root, max(options.steps // EPOCH_COUNT, 1))
    trainer.fit(LocatorTask(options.out), datamodule)
