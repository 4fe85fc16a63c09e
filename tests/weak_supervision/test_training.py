"""Training from image labels, through the command."""

import pytest
import torch
from sklearn.metrics import roc_auc_score

import drusen
from drusen.data.batch_augmentation import augment_batch
from drusen.data.image_batches import ImageBatchDataset
from drusen.errors import DrusenError
from drusen.tasks.weak_supervision import WeakSupervisionTask
from tests.support import (
    ROOT,
    load_raw_checkpoint,
    make_fundus_image,
    read_metrics,
    read_rows,
    run_command,
    run_expecting_error,
    save_image,
)
from tests.weak_supervision.test_batches import make_labelled_image

TINY = (
    "dataset=manifest",
    "model.pretrained=false",
    "model.preprocessing.field_px=128",
    "model.widths=[16,16]",
)


def write_manifest(directory, masked=(), labels=(0, 1)):
    lines = ["image,mask,drusen,patient"]
    for index in range(24):
        label = labels[index % len(labels)]
        rgb, mask = make_fundus_image(index, lesions=12 * label)
        save_image(directory / f"{index}.png", rgb)
        mask_name = save_image(directory / f"mask{index}.png", mask).name if index in masked else ""
        lines.append(f"{index}.png,{mask_name},{label},{index}")
    (directory / "eyes.csv").write_text("\n".join(lines))
    return f"dataset.manifest={directory / 'eyes.csv'}"


def test_labels_and_a_few_masks_give_masks_and_a_calibrated_score(tmp_path):
    run = tmp_path / "run"
    data = write_manifest(tmp_path, masked=range(1, 9, 2)), "dataset.val_fraction=0.3"
    length = "trainer.max_steps=100", "+datamodule.passes_per_epoch=50", "model.training.lr=5e-3"
    run_command("train", *TINY, *data, *length, f"output_dir={run}")
    metrics = read_metrics(run)
    assert metrics["val/image_auroc"] == 1
    rows = read_rows(run / "per_image.csv")
    columns = ([float(row[key]) for row in rows] for key in ("label", "drusen_score"))
    assert metrics["test/image_auroc"] == roc_auc_score(*columns) == 1
    model = drusen.load(run / "checkpoints/best.ckpt")
    rgb, target = make_fundus_image(50)
    positive = model.predict(rgb)
    negative = model.predict(make_fundus_image(51, lesions=0)[0])
    assert positive.drusen_score > 0.5 > negative.drusen_score and not negative.mask.any()
    assert 2 * (positive.mask & target).sum() / (positive.mask.sum() + target.sum()) > 0.5
    assert positive.other_lesion_score is None, "no image had that label"


def test_masks_and_labels_train_together_on_two_ranks(tmp_path):
    run = tmp_path / "run"
    data = write_manifest(tmp_path, masked=range(1, 20, 2)), "dataset.val_fraction=0.4"
    ranks = "trainer=ddp", "trainer.accelerator=cpu", "dataset.workers=1"
    run_command("train", *TINY, *data, *ranks, "trainer.max_steps=3", f"output_dir={run}")
    assert {"val/aupr", "val/image_auroc"} <= read_metrics(run).keys()
    assert "unused" not in {row["split"] for row in read_rows(run / "splits.csv")}
    assert load_raw_checkpoint(run)["drusen"]["calibration"]


def test_unusable_labels_are_refused(tmp_path):
    message = run_expecting_error("train", *TINY, write_manifest(tmp_path, labels=[0]))
    assert "drusen=0 and drusen=1" in message
    message = run_expecting_error("train", *TINY, write_manifest(tmp_path), "model=unet")
    assert "Only model=drw" in message


def test_a_teacher_is_distilled_and_not_saved(tmp_path):
    run = tmp_path / "teacher"
    model = "+model.transformer=test_vit", "model.widths=[8,8,8]"
    settings = *TINY[:3], write_manifest(tmp_path), "trainer.max_steps=1"
    run_command("train", "experiment=teacher", *settings, *model, f"output_dir={run}")
    checkpoint = str(run / "checkpoints/last.ckpt")
    arguments = {"context": 8, "pretrained": False, "teacher": checkpoint}
    with pytest.raises(DrusenError, match="field_px=128"):
        WeakSupervisionTask(**arguments)
    teacher_metadata = drusen.load(checkpoint).metadata
    task = WeakSupervisionTask(preprocessing=teacher_metadata.preprocessing, **arguments)
    images = [make_labelled_image(0, None), make_labelled_image(1, None)]
    losses = task.compute_losses(augment_batch(ImageBatchDataset(images, 128, 2, [0])[0]))
    losses["distillation_loss"].backward()
    assert losses["mask_loss"] == 0, "the images have no mask"
    assert torch.any(task.model.semantic.encoder.conv1.weight.grad != 0)
    assert not any("transformer" in name for name in task.state_dict())
    assert set(teacher_metadata.seen) <= set(task.metadata.seen) != set()


def test_labels_replace_the_bundled_models_gate(tmp_path):
    bundled = drusen.load()
    task = WeakSupervisionTask(bundled.model, metadata=bundled.metadata)
    assert task.model.gate is None and task.metadata.arguments["gate"] == 0
    state = bundled.model.state_dict()
    assert all(tensor.equal(state[name]) for name, tensor in task.model.state_dict().items())

    run = tmp_path / "run"
    checkpoint = ROOT / "tests/models/stored/drw_labels.ckpt"
    settings = "experiment=bundled", "dataset=manifest", write_manifest(tmp_path)
    run_command(
        "train", *settings, f"init={checkpoint}", "trainer.max_steps=1", f"output_dir={run}"
    )
    model = drusen.load(run / "checkpoints/last.ckpt")
    assert model.model.gate is None and model.metadata.calibration
