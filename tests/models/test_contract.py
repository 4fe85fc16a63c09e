"""Every model config: train, save, load and predict, with the same result through each API."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve

import drusen
from drusen.inference.segmenter import make_model_inputs
from drusen.preprocessing.fov_detection import find_fov
from tests.support import (
    FAST_OVERRIDES,
    ROOT,
    get_fast_overrides,
    load_raw_checkpoint,
    make_fov_mask,
    make_fundus_image,
    read_metrics,
    read_rows,
    run_command,
)
from tests.training_support import shrink_drw_paper

MODELS = sorted(path.stem for path in (ROOT / "conf/model").glob("*.yaml"))
FAST_OVERRIDES.setdefault(
    "smp", [*FAST_OVERRIDES["unet"], "model.architecture=Linknet", "model.encoder=resnet10t"]
)
for_each_model = pytest.mark.parametrize("model", MODELS)


@pytest.fixture(autouse=True)
def _use_small_drw_paper():
    with shrink_drw_paper():
        yield


def predict_fov_pixels(segmenter, name):
    """Return the target, the probability and the mask within a generated image's field of view."""
    rgb, target = make_fundus_image(int(name.removeprefix("images/eye").removesuffix(".png")))
    prediction = segmenter.predict(rgb)
    fov_mask = find_fov(rgb).get_full_mask()
    return target[fov_mask], prediction.probability[fov_mask], prediction.mask[fov_mask]


def concatenate_pixels(pixels):
    return map(np.concatenate, zip(*pixels, strict=True))


@for_each_model
def test_model_learns_and_writes_its_files(model, trained):
    directory = trained(model)
    assert read_metrics(directory)["test/aupr"] > 0.6  # The prevalence is 0.03.
    overlays = list(directory.glob("overlays/*.jpg"))
    assert len(read_rows(directory / "per_image.csv")) == len(overlays) == 3
    assert list(directory.glob("tensorboard/events.*"))
    assert (directory / ".hydra/config.yaml").exists()
    assert (directory / "checkpoints/last.ckpt").exists()


@for_each_model
def test_threshold_maximises_the_validation_dice(model, trained):
    directory = trained(model)
    segmenter = drusen.load(directory / "checkpoints/best.ckpt")
    names = [row["image"] for row in read_rows(directory / "splits.csv") if row["split"] == "val"]
    target, probability, mask = concatenate_pixels(predict_fov_pixels(segmenter, n) for n in names)
    precision, recall, _ = precision_recall_curve(target, probability)
    best_dice = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
    assert f1_score(target, mask) == pytest.approx(best_dice, abs=1e-3)
    assert read_metrics(directory)["val/dice"] == pytest.approx(best_dice, abs=1e-3)
    assert read_metrics(directory)["threshold"] == segmenter.metadata.threshold != 0.5


@for_each_model
def test_metrics_are_those_of_the_checkpoints_predictions(model, trained, tmp_path):
    directory = trained(model)
    segmenter = drusen.load(shutil.copy(directory / "checkpoints/best.ckpt", tmp_path))
    pixels = []
    for row in read_rows(directory / "per_image.csv"):
        target, _, mask = image_pixels = predict_fov_pixels(segmenter, row["image"])
        assert float(row["test/dice"]) == pytest.approx(f1_score(target, mask), abs=1e-5)
        pixels.append(image_pixels)
    target, probability, mask = concatenate_pixels(pixels)
    expected_aupr = average_precision_score(target, probability)
    assert read_metrics(directory)["test/aupr"] == pytest.approx(expected_aupr, abs=1e-3)
    assert read_metrics(directory)["test/dice"] == pytest.approx(f1_score(target, mask))


@for_each_model
def test_any_image_size_and_no_mask_outside_the_fov(model, trained):
    segmenter = drusen.load(trained(model) / "checkpoints/best.ckpt")
    for size in (40, 37), (301, 450):
        rgb, _ = make_fundus_image(50, size, surround=(255, 255, 255))
        prediction = segmenter.predict(rgb)
        assert prediction.probability.shape == prediction.mask.shape == size
        assert 0 <= prediction.probability.min() <= prediction.probability.max() <= 1
        assert prediction.mask.any() and not prediction.mask[~make_fov_mask(size)].any()
    np.testing.assert_array_equal(segmenter.predict(Image.fromarray(rgb)).mask, prediction.mask)


def test_drw_paper_trains_its_network_and_predicts_with_it(trained):
    """Its seed alone would pass the tests above."""
    directory = trained("drw_paper")
    # Both are 0 at initialisation.
    state = load_raw_checkpoint(directory, "best")["state_dict"]
    assert state["model.affinity.sum"].any() and state["model.semantic.decoder.4.1.bias"].any()
    segmenter = drusen.load(directory / "checkpoints/best.ckpt")
    model = segmenter.model
    inputs = make_model_inputs(segmenter.preprocess(make_fundus_image(50)[0]), segmenter.device)
    with torch.no_grad():
        probability = model.probability(*inputs)
        assert (probability - model.zheng.probability(*inputs)).abs().max() > 0.1
        model.affinity.difference.mul_(200)
        assert (probability - model.probability(*inputs)).abs().max() > 0.01


@for_each_model
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_gpu_training_and_prediction(model, eyes, tmp_path):
    run_command("train", *get_fast_overrides(eyes, model), "trainer=gpu", f"output_dir={tmp_path}")
    assert read_metrics(tmp_path)["test/aupr"] > 0.6
    rgb, _ = make_fundus_image(50)
    on_cpu, on_gpu = (
        drusen.load(tmp_path / "checkpoints/best.ckpt", device).predict(rgb).probability
        for device in ("cpu", "cuda")
    )
    assert np.abs(on_cpu - on_gpu).mean() < 1e-3
