"""The gradient tasks, on in-memory batches."""

from functools import partial

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from sklearn.metrics import average_precision_score, f1_score
from torch.nn.functional import binary_cross_entropy_with_logits

import drusen
from drusen.errors import DrusenError
from drusen.models.base import Network
from drusen.models.registry import build_model
from drusen.preprocessing.pipeline import Preprocessing
from drusen.tasks import BaselineTask, DeepRandomWalkTask, SegmentationTask, SFLTask
from tests.support import ROOT
from tests.training_support import (
    TINY_DRW,
    make_batch,
    make_loader,
    make_plain_module,
    make_trainer,
    shrink_drw_paper,
)

FAST_ADAM = partial(torch.optim.Adam, lr=0.03)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "make_task",
    [
        lambda **options: DeepRandomWalkTask(**TINY_DRW, **options),
        lambda **options: SegmentationTask("unet", pretrained=False, widths=[8], **options),
        lambda **options: SegmentationTask(make_plain_module(), **options),
    ],
    ids=["drw", "unet", "module"],
)
def test_task_learns_and_its_metrics_match_scikit_learn(make_task):
    task = make_task(optimizer=FAST_ADAM)
    trainer = make_trainer(max_epochs=1)
    trainer.fit(task, make_loader(50), make_loader(1, first_seed=5))
    assert trainer.callback_metrics["val/aupr"] > 0.7  # The lesion fraction is 0.07.
    (metrics,) = trainer.test(task, make_loader(1, first_seed=6), verbose=False)

    batch = make_batch(6)
    fov_mask = torch.ones(48, 48, dtype=torch.bool)
    with torch.no_grad():
        maps = [task.model.eval().probability(image[None], fov_mask) for image in batch["image"]]
    probability = torch.stack(maps).flatten()
    target = batch["mask"].flatten()
    expected_dice = f1_score(target, probability >= task.metadata.threshold)
    assert metrics["test/aupr"] == pytest.approx(
        average_precision_score(target, probability), abs=1e-3
    )
    assert metrics["test/dice"] == pytest.approx(expected_dice, abs=1e-5)
    (prediction,) = trainer.predict(task, make_loader(1, first_seed=6))
    torch.testing.assert_close(prediction["probability"].flatten(), probability)
    assert f1_score(target, prediction["mask"].flatten()) == pytest.approx(expected_dice)


def test_gradient_reaches_the_affinities_through_the_walk():
    task = DeepRandomWalkTask(**TINY_DRW)
    task.compute_losses(make_batch(0))["loss"].backward()
    assert task.model.affinity.difference.grad.abs().sum() > 0
    assert all(parameter.grad is not None for parameter in task.parameters())


def test_logits_of_the_centre_are_compared_with_the_centre_of_the_mask():
    class CentreOnly(Network):
        def forward(self, image):
            return image[:, 1:2, 8:-8, 8:-8]

    batch = make_batch(0)
    task = SegmentationTask(CentreOnly(), loss=binary_cross_entropy_with_logits)
    expected = binary_cross_entropy_with_logits(
        batch["image"][:, 1, 8:40, 8:40], batch["mask"][:, 0, 8:40, 8:40]
    )
    assert task.compute_losses(batch) == {"loss": pytest.approx(expected)}


def test_checkpoint_restores_the_model_and_its_threshold(tmp_path):
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))  # It has a buffer.
    task = DeepRandomWalkTask(**TINY_DRW, alpha=0.7, loss=loss)
    trainer = make_trainer(max_epochs=1)
    trainer.fit(task, make_loader(2), make_loader(1))
    trainer.save_checkpoint(tmp_path / "a.ckpt")

    loaded = DeepRandomWalkTask.load_from_checkpoint(tmp_path / "a.ckpt")
    assert loaded.hparams.alpha == loaded.model.alpha == 0.7
    assert loaded.metadata == task.metadata == drusen.load(tmp_path / "a.ckpt").metadata
    assert loaded.metadata.threshold != 0.5
    torch.testing.assert_close(loaded.model.state_dict(), task.model.state_dict())


def test_arguments_of_load_from_checkpoint_replace_the_stored_ones():
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))
    task = DeepRandomWalkTask.load_from_checkpoint(
        ROOT / "tests/models/stored/drw.ckpt", alpha=0.9, preprocessing=Preprocessing(96), loss=loss
    )
    assert task.model.alpha == task.metadata.arguments["alpha"] == 0.9
    assert task.metadata.preprocessing == Preprocessing(96) and task.loss.pos_weight == 3


@shrink_drw_paper()
def test_drw_paper_rejects_a_loader_that_cannot_fit_its_seed():
    with pytest.raises(DrusenError, match="seed model is not fitted"):
        make_trainer(max_steps=1).fit(
            DeepRandomWalkTask("drw_paper", pretrained=False), make_loader(1)
        )


def test_checkpoint_of_a_plain_module_needs_the_module(tmp_path):
    task = SegmentationTask(make_plain_module())
    trainer = make_trainer(max_epochs=1)
    trainer.fit(task, make_loader(2), make_loader(1))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    with pytest.raises(DrusenError, match="model=MODULE"):
        SegmentationTask.load_from_checkpoint(path)
    loaded = SegmentationTask.load_from_checkpoint(path, model=make_plain_module())
    torch.testing.assert_close(loaded.state_dict(), task.state_dict())


@pytest.mark.parametrize(
    ("task_class", "name"),
    [
        (DeepRandomWalkTask, "bundled"),
        (DeepRandomWalkTask, "drw"),
        (SegmentationTask, "unet"),
        (SFLTask, "sfl_paper"),
        (BaselineTask, "liu"),
    ],
)
def test_checkpoints_without_hyperparameters_load(task_class, name):
    checkpoint = name if name == "bundled" else ROOT / f"tests/models/stored/{name}.ckpt"
    task = task_class.load_from_checkpoint(checkpoint)
    torch.testing.assert_close(task.model.state_dict(), drusen.load(checkpoint).model.state_dict())


def test_model_from_the_registry_is_described_in_the_metadata():
    model, arguments = build_model("unet", {"widths": [8]})
    metadata = SegmentationTask(model).metadata
    assert (metadata.model, metadata.arguments) == ("unet", arguments)


@pytest.mark.parametrize(
    ("make_task", "message"),
    [
        (lambda: SegmentationTask("halt"), "not trained by gradient"),
        (lambda: DeepRandomWalkTask(make_plain_module()), "must be drw or drw_paper"),
        (lambda: DeepRandomWalkTask(depth=3), "model.depth is not a setting"),
        (lambda: SegmentationTask(make_plain_module(), width=3), "need a model name"),
    ],
)
def test_invalid_arguments_are_named(make_task, message):
    with pytest.raises(DrusenError, match=message):
        make_task()


def test_sanity_check_leaves_the_threshold_alone():
    task = DeepRandomWalkTask(**TINY_DRW)
    thresholds = []
    callback = LambdaCallback(on_train_start=lambda *_: thresholds.append(task.metadata.threshold))
    trainer = make_trainer(max_epochs=1, num_sanity_val_steps=1, callbacks=[callback])
    trainer.fit(task, make_loader(1), make_loader(1))
    assert thresholds == [0.5] and task.metadata.threshold != 0.5


@pytest.mark.parametrize("keep_score", [True, False])
def test_fine_tuning_freezes_what_computes_the_score(keep_score):
    task = DeepRandomWalkTask.load_from_checkpoint("bundled")
    threshold = task.metadata.threshold
    before = {name: tensor.clone() for name, tensor in task.model.state_dict().items()}
    if not keep_score:
        task.discard_calibration()
    options = {"batch_size": 2, "size": 64}
    make_trainer(max_epochs=2).fit(task, make_loader(2, **options), make_loader(1, **options))

    changed = [name for name, t in task.model.state_dict().items() if not t.equal(before[name])]
    score_names = "semantic.", "low_level.", "strict.", "gate.", "context.", "running_"
    assert "head.weight" in changed
    assert any(part in name for name in changed for part in score_names) != keep_score
    assert (task.metadata.calibration is not None) == keep_score
    assert (task.metadata.threshold == threshold) == keep_score


def test_score_cannot_rise_while_dice_is_below_the_initial_model():
    task = SegmentationTask(make_plain_module())
    scores = []
    for initial_dice in 0.0, 1.0:
        task.initial_metrics = {"aupr": 0.001, "dice": initial_dice}
        (metrics,) = make_trainer().validate(task, make_loader(1), verbose=False)
        scores.append(metrics["val/score"])
    assert scores == [metrics["val/aupr"], pytest.approx(0.001)]
    assert metrics["val/aupr"] > 0.001
