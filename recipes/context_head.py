"""Add a context head to a gated `drw`, on frozen features. It gives `other_lesion_score`.

The mask and `drusen_score` do not change. The head's drusen channel also learns, as the starting
point of `init=` with image labels. This needs no GPU.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, dropout2d, interpolate
from tqdm import tqdm

import drusen
from drusen.data.image_batches import LabelledImage, compute_sampling_weights, fit_to_square
from drusen.data.sample import AUXILIARY_LABELS
from drusen.data.sources.public import PublicSource
from drusen.io.images import read_image
from drusen.losses.weak_supervision import compute_label_loss
from drusen.models.base import to_model_input
from drusen.models.checkpoint import BUNDLED_DIRECTORY
from drusen.models.components.context import ContextHead, pool_context
from drusen.models.components.platt import fit_platt_scaling
from drusen.preprocessing.illumination import FUNDUS_COLOUR
from drusen.preprocessing.perceptual_hash import compute_perceptual_hash
from recipes.bundle import write_bundle

COLLECTIONS = "odir", "odir-look-alikes", "stare", "deepdrid", "fives"
SIZE = 640
POOLING_STRIDE = 4  # The maps are pooled at this reduced resolution, which is faster.
WIDTH = 48
STEP_COUNT = 700
BATCH_SIZE = 16


class FrozenImage(NamedTuple):
    """The frozen model's outputs. `fov_mask` and `lesion_px` have one value for each cell."""

    features: Tensor
    fov_mask: Tensor
    lesion_px: Tensor
    perceptual_hash: str


@torch.no_grad()
def freeze_image(segmenter, path):
    rgb = read_image(path)
    preprocessed = segmenter.preprocess(rgb)
    image = torch.from_numpy(fit_to_square(preprocessed.image, SIZE, FUNDUS_COLOUR))
    fov_mask = torch.from_numpy(fit_to_square(preprocessed.fov_mask, SIZE, False))
    model = segmenter.model
    maps, features = model._compute_maps(to_model_input(image[None]))
    is_lesion = (model._propagate_seed(maps)[0, 0] > 0) & fov_mask
    stride = model.output_stride
    return FrozenImage(
        features[0].half(),
        fov_mask[stride // 2 :: stride, stride // 2 :: stride],
        is_lesion.unflatten(0, (-1, stride)).unflatten(2, (-1, stride)).sum((1, 3)).float(),
        compute_perceptual_hash(rgb, preprocessed.fov),
    )


def get_labels(sample):
    return sample.label, *map(sample.auxiliary_labels.get, AUXILIARY_LABELS)


def run_head(head, images):
    """Return the context maps at the cells' resolution, and the image logits."""
    features, fov_mask = (torch.stack(column) for column in list(zip(*images, strict=True))[:2])
    features = features.contiguous(memory_format=torch.channels_last).float()
    cells = head(dropout2d(features, 0.3, head.training), fov_mask.shape[1:])
    size = SIZE // POOLING_STRIDE
    fov_mask = interpolate(fov_mask[:, None].float(), size)[:, 0] > 0
    image_logits = pool_context(interpolate(cells, size, mode="bilinear"), fov_mask)
    return cells, image_logits + torch.tensor([1, 1, 0]) * math.log(POOLING_STRIDE**2)


def train_head(samples, images):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    head = ContextHead(len(images[0].features), WIDTH).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEP_COUNT, pct_start=0.1)
    weights = compute_sampling_weights(
        [LabelledImage(None, (bool(s.label),), False, s.name.partition("/")[0]) for s in samples]
    )
    all_labels = torch.tensor(np.array([get_labels(sample) for sample in samples], np.float32))
    for _ in range(STEP_COUNT):
        indices = rng.choice(len(samples), BATCH_SIZE, p=weights)
        batch = [images[index] for index in indices]
        labels = all_labels[indices]
        cells, image_logits = run_head(head, batch)
        # Each segmented pixel takes its image's label, so that the map opens on all drusen.
        target = labels[:, 0, None, None].expand_as(cells[:, 0])
        lesion_px = torch.stack([image.lesion_px for image in batch]) * ~target.isnan()
        losses = binary_cross_entropy_with_logits(
            cells[:, 0], target.nan_to_num(), reduction="none"
        )
        cell_loss = ((losses * lesion_px).sum((1, 2)) / (lesion_px.sum((1, 2)) + 30)).mean()
        optimizer.zero_grad()
        (compute_label_loss(image_logits, labels) + cell_loss).backward()
        optimizer.step()
        scheduler.step()
    return head.eval()


@torch.no_grad()
def calibrate_other_lesion(head, samples, images):
    pairs = [
        (float(run_head(head, [image])[1][0, 1]), sample.auxiliary_labels["other_lesion"])
        for sample, image in zip(samples, images, strict=True)
        if "other_lesion" in sample.auxiliary_labels
    ]
    logits, labels = zip(*pairs, strict=True)
    print(f"Validation AUROC of other_lesion: {roc_auc_score(labels, logits):.3f}")
    return list(fit_platt_scaling(logits, labels))


def add_context_head(root, checkpoint, output_path):
    segmenter = drusen.load(checkpoint)
    samples = PublicSource(root, collections=COLLECTIONS).samples(Path())
    train, val = ([s for s in samples if s.split == split] for split in ("train", "val"))
    train_images, val_images = (
        [freeze_image(segmenter, sample.image) for sample in tqdm(split)] for split in (train, val)
    )
    head = train_head(train, train_images)
    metadata = segmenter.metadata
    metadata.arguments["context"] = WIDTH
    metadata.auxiliary_calibration = {"other_lesion": calibrate_other_lesion(head, val, val_images)}
    hashes = [image.perceptual_hash for image in train_images + val_images]
    metadata.seen = list(dict.fromkeys(metadata.seen + hashes))
    segmenter.model.context = head
    write_bundle(metadata, segmenter.model.state_dict(), output_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="holds the public collections")
    parser.add_argument("--checkpoint", help="a gated drw (default: the bundled one)")
    parser.add_argument("--out", type=Path, default=BUNDLED_DIRECTORY / "drw.ckpt")
    arguments = parser.parse_args()
    add_context_head(arguments.root, arguments.checkpoint, arguments.out)
