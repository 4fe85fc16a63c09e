"""The cache, the tiling, the patch batches and the data module."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from drusen.data import PatchDataModule, cache
from drusen.data.datasets import PatchBatchDataset, PatchSamplingConfig, WholeImageDataset
from drusen.data.sample import Sample
from drusen.data.tiling import TilingConfig
from drusen.data.transforms import AugmentationConfig
from drusen.errors import DrusenError
from drusen.io.images import read_image
from drusen.io.masks import MaskFormat
from drusen.preprocessing.pipeline import Preprocessing, preprocess_image
from tests.support import make_fundus_image, save_image, write_dataset

STRONG_AUGMENTATION = AugmentationConfig(180, 0.3, 0.2, 0.1, 0.1, 0.2, sharpness=0.5, noise=0.5)
TILING = TilingConfig(32, 16)


@pytest.fixture
def sample(tmp_path):
    write_dataset(tmp_path, [0], size=(300, 300), lesions=3)
    return Sample("eye", tmp_path / "images/eye0.png", tmp_path / "masks/eye0.png")


def get_entry(sample, field_px=280):
    directory = sample.image.parents[1] / "cache"
    image_cache = cache.ImageCache(directory, Preprocessing(field_px), MaskFormat(), TILING)
    return image_cache.get_entry(sample)


def make_datamodule(root, **options):
    return PatchDataModule.from_directory(root, preprocessing=Preprocessing(128), **options)


def test_image_is_decoded_once(sample, monkeypatch):
    first = get_entry(sample)
    monkeypatch.setattr(cache, "load_image", None)
    assert get_entry(sample) == first


def test_training_and_prediction_preprocess_alike(sample):
    expected = preprocess_image(read_image(sample.image), Preprocessing(280))
    cached = get_entry(sample).load_preprocessed()
    np.testing.assert_array_equal(cached.image, expected.image)
    np.testing.assert_array_equal(cached.fov_mask, expected.fov_mask)


def test_cache_is_never_stale(sample):
    first = get_entry(sample)
    assert get_entry(sample, field_px=140).shape[0] < 145 < first.shape[0]
    rgb, mask = make_fundus_image(1, (300, 300))
    save_image(sample.mask, mask)
    np.testing.assert_array_equal(get_entry(sample).load_mask(), mask)
    save_image(sample.image, rgb)
    assert get_entry(sample).perceptual_hash != first.perceptual_hash


@pytest.mark.parametrize("suffix", [".raw", ".npz"])
@pytest.mark.parametrize("is_truncated", [True, False])
def test_corrupt_entry_is_rewritten(sample, suffix, is_truncated):
    entry = get_entry(sample)
    image = entry.load_preprocessed().image
    path = entry.path.with_suffix(suffix)
    content = path.read_bytes()
    path.write_bytes(content[:500] + (b"" if is_truncated else b"\xff" * 100 + content[600:]))
    rewritten = get_entry(sample)
    np.testing.assert_array_equal(rewritten.load_preprocessed().image, image)


def test_windows_tile_the_field_of_view_and_count_their_lesion_pixels(sample):
    entry = get_entry(sample)
    _, soft_mask = entry.map_pixels()
    covered = np.zeros(entry.shape, bool)
    for x, y, lesion_px, _ in entry.load_windows():
        window = np.s_[y - 16 : y + 16, x - 16 : x + 16]
        covered[window] = True
        assert lesion_px == pytest.approx(soft_mask[window].sum() / 255, abs=1)
    assert covered[entry.load_preprocessed().fov_mask].all()


def test_masks_are_warped_with_their_images(sample):
    sampling = PatchSamplingConfig(64, margin=8, lesion_share=0.5, plaque_share=0.2)
    augmentation = AugmentationConfig(rotation=180, scale=0.3, stretch=0.2)
    batch = PatchBatchDataset([get_entry(sample)], TILING, sampling, augmentation, [0])[0]
    assert batch["image"].shape == (64, 48, 48, 3)
    green = batch["image"][..., 1].float()
    assert green[batch["mask"] == 255].quantile(0.01) > green[batch["mask"] == 0].quantile(0.999)


@pytest.mark.parametrize("setting", [{"sharpness": 2}, {"noise": 1.5}, {"scale": -1}])
def test_invalid_strength_is_named(setting):
    with pytest.raises(DrusenError, match=f"model.augmentation.{next(iter(setting))} must"):
        AugmentationConfig(**setting)


@pytest.mark.parametrize(("lesion_share", "low", "high"), [(1.0, 0.97, 1), (0.3, 0.29, 0.42)])
def test_lesion_share_sets_the_fraction_of_lesion_patches(sample, lesion_share, low, high):
    sampling = PatchSamplingConfig(200, 8, lesion_share)
    batch = PatchBatchDataset([get_entry(sample)], TILING, sampling, AugmentationConfig(), [0])[0]
    assert low < batch["mask"].flatten(1).any(1).float().mean() <= high


def test_batches_differ_by_index_and_seed_but_not_by_worker(sample):
    def make_dataset(seed):
        sampling = PatchSamplingConfig(4, 0, 0.5)
        return PatchBatchDataset([get_entry(sample)], TILING, sampling, STRONG_AUGMENTATION, seed)

    dataset = make_dataset([0, 0])
    loader = DataLoader(
        dataset, None, sampler=range(4), num_workers=2, multiprocessing_context="fork"
    )
    batches = [batch["image"] for batch in loader]
    assert all(images.equal(dataset[n]["image"]) for n, images in enumerate(batches))
    batches += [make_dataset(seed)[0]["image"] for seed in ([0, 1], [1, 0])]
    assert len({patch.numpy().tobytes() for images in batches for patch in images}) == 24


def test_data_module_works_without_a_trainer(eyes):
    datamodule = make_datamodule(eyes, window=32, margin=4, batch_size=5, patches_per_image=10)
    datamodule.prepare_data()
    datamodule.setup("fit")
    datamodule.setup("test")
    assert datamodule.index.tiling == TilingConfig(32, 32)
    loaders = datamodule.train_dataloader(), datamodule.val_dataloader()
    assert [len(loader) for loader in (*loaders, datamodule.test_dataloader())] == [18, 1, 3]
    batch = datamodule.on_after_batch_transfer(next(iter(loaders[0])), 0)
    assert (batch["image"].shape, batch["mask"].shape) == ((5, 3, 40, 40), (5, 1, 40, 40))
    assert batch["mask"].max() == 1 and 0.3 < batch["image"].max() <= 1


def test_data_module_rejects_a_task_with_other_preprocessing(eyes):
    with pytest.raises(DrusenError, match="pass preprocessing to the task only"):
        make_datamodule(eyes).configure(Preprocessing(256))


def test_ranks_draw_different_patches(eyes):
    datamodule = make_datamodule(eyes)
    patches = []
    for rank in 0, 1:
        datamodule.trainer = mock.Mock(
            global_rank=rank, world_size=2, global_step=0, accumulate_grad_batches=1
        )
        datamodule.setup("fit")
        patches += next(iter(datamodule.train_dataloader()))["image"]
    assert len({patch.numpy().tobytes() for patch in patches}) == 16


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_each_image_is_served_once_on_any_number_of_ranks(eyes, world_size):
    dataset = WholeImageDataset(make_datamodule(eyes).samples[:3], world_size)
    indices = [dataset[n]["index"] for n in range(len(dataset))]
    assert len(indices) % world_size == 0
    assert [index for index in indices if index is not None] == [0, 1, 2]
    assert dataset[0]["mask"].dtype == dataset[0]["fov_mask"].dtype == torch.bool
