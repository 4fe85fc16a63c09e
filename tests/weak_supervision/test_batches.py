"""Sampling and augmentation of whole-image batches."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from drusen.data.batch_augmentation import (
    augment_batch,
    compress_jpeg,
    transplant_lesions,
    warp_batch,
)
from drusen.data.image_batches import ImageBatchDataset, LabelledImage, compute_sampling_weights
from drusen.preprocessing.pipeline import Preprocessing, preprocess_image
from tests.support import DEVICES, load_retina, make_fundus_image

SIZE = 128


def make_labelled_image(seed, label, camera=0):
    rgb, mask = make_fundus_image(seed, lesions=12 if label else 0)
    preprocessed = preprocess_image(rgb, Preprocessing(SIZE))
    pixels = preprocessed.image, preprocessed.downsample_mask(mask), preprocessed.fov_mask
    return LabelledImage(lambda: pixels, (label, None, False), label is not None, camera)


def make_tensors(*labels):
    images = [make_labelled_image(seed, label) for seed, label in enumerate(labels)]
    columns = zip(*(image.load_pixels() for image in images), strict=True)
    image, mask, fov_mask = (torch.tensor(np.stack([x[:126, :126] for x in c])) for c in columns)
    return image.permute(0, 3, 1, 2) / 255, mask[:, None] / 255, fov_mask[:, None]


@pytest.fixture(scope="module")
def dataset():
    images = [make_labelled_image(n, label) for n, label in enumerate([True, False, None] * 2)]
    return ImageBatchDataset(images, SIZE, 16, [0])


@given(st.lists(st.tuples(st.sampled_from([True, False, None]), st.integers(0, 2)), min_size=1))
def test_sampling_weights_are_a_distribution_over_every_image(pairs):
    images = [LabelledImage(None, (label,), False, camera) for label, camera in pairs]
    weights = compute_sampling_weights(images)
    assert weights.sum() == pytest.approx(1) and weights.min() > 0


def test_a_rare_label_and_a_rare_camera_are_oversampled():
    groups = [(True, 0)] + [(False, 0)] * 81 + [(False, 1)] * 9
    weights = compute_sampling_weights([LabelledImage(None, (x,), False, c) for x, c in groups])
    assert weights[0] == pytest.approx(0.27 / (0.27 + 0.58))
    assert weights[1:82].sum() / weights[82:].sum() == pytest.approx(3)


def test_a_batch_depends_on_its_index_alone(dataset):
    assert torch.equal(dataset[3]["image"], dataset[3]["image"])
    assert not torch.equal(dataset[3]["image"], dataset[4]["image"])


@pytest.mark.parametrize("device", DEVICES)
def test_augmented_labels_agree_with_the_masks(dataset, device):
    torch.manual_seed(0)
    synthetic_count = 0
    for index in range(4):
        batch = augment_batch({name: x.to(device) for name, x in dataset[index].items()})
        area = batch["mask"].sum((1, 2, 3))
        drusen = batch["labels"][:, 0]
        assert (area[drusen == 1] > 30).all() and (area[drusen == 0] == 0).all()
        assert drusen[~batch["has_mask"]].isnan().all() and batch["labels"][:, 1].isnan().all()
        assert not (batch["mask"] * ~batch["fov_mask"]).any()
        assert batch["image"].min() >= 0 and batch["image"].max() <= 1
        synthetic_count += int((batch["is_synthetic"] & (drusen == 1)).sum())
    assert synthetic_count >= 5


def test_a_warped_mask_stays_on_its_lesions():
    torch.manual_seed(0)
    image, mask, fov_mask = warp_batch(*make_tensors(*[True] * 8))
    green = image[:, 1:2]
    assert green[mask > 0.9].quantile(0.05) > green[fov_mask & (mask == 0)].quantile(0.99)


def test_a_transplant_keeps_the_lesions_contrast_and_changes_nothing_else():
    torch.manual_seed(0)
    image, mask, fov_mask = make_tensors(True, False)
    result, added_mask = transplant_lesions(image, mask, fov_mask, torch.tensor([0, 0]))
    is_lesion = added_mask[1, 0] > 0.9
    assert is_lesion.sum() > 0.7 * (mask[0] > 0.9).sum()
    contrast = image[0, 1][is_lesion].mean() - image[0, 1][fov_mask[0, 0]].median()
    change = (result - image)[1, 1]
    assert change[is_lesion].mean().item() == pytest.approx(contrast.item(), rel=0.35)
    assert not change[torch.nn.functional.max_pool2d(mask[0], 7, 1, 3)[0] == 0].any()


def test_compression_has_the_error_of_real_jpeg():
    rgb = load_retina()[0][200:456, 200:456]
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, "JPEG", quality=75)
    expected_error = (np.asarray(Image.open(file)) - rgb.astype(float))[..., 1]
    image = torch.tensor(rgb).permute(2, 0, 1)[None] / 255
    error = 255 * (compress_jpeg(image, torch.full((1, 1, 1, 1), 0.5)) - image)[0, 1].numpy()
    assert error.std() == pytest.approx(expected_error.std(), rel=0.25)
    assert np.corrcoef(error.ravel(), expected_error.ravel())[0, 1] > 0.4
