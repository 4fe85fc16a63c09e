import copy
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit

import drusen
from drusen.errors import DrusenError
from drusen.models.base import to_model_input
from drusen.models.checkpoint import (
    BUNDLED_DIRECTORY,
    FORMAT,
    CheckpointMetadata,
    load_checkpoint,
    migrate_checkpoint,
    read_checkpoint,
)
from tests.support import make_fundus_image

# Release 0.1.0 wrote these files, in format 1: never regenerate them.
STORED_DIRECTORY = Path(__file__).with_name("stored")
EXPECTED_MEANS = json.loads((STORED_DIRECTORY / "expected.json").read_text())


class DirectoryCreator:
    """Creates a directory when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def read_stored_checkpoint(name):
    return torch.load(STORED_DIRECTORY / f"{name}.ckpt", weights_only=True)


def assert_output_is_unchanged(checkpoint_path, output_name):
    """Compare with the output of release 0.1.0 on a stored, preprocessed, generated image."""
    expected = np.load(STORED_DIRECTORY / f"{output_name}_output.npz")
    model, metadata = load_checkpoint(checkpoint_path)
    with torch.no_grad():
        image = to_model_input(torch.from_numpy(expected["image"])[None])
        output = model.predict(image, torch.from_numpy(expected["fov_mask"]))
    assert expected["mask"].any()
    np.testing.assert_array_equal(output.probability >= metadata.threshold, expected["mask"])
    np.testing.assert_allclose(output.probability, expected["probability"], atol=1e-3)
    assert output.image_logit.item() == pytest.approx(expected["image_logit"], abs=1e-3)
    drusen_score = metadata.compute_drusen_score(output.image_logit.item())
    assert drusen_score == pytest.approx(expected["drusen_score"], abs=1e-4)


def test_bundled_model_output_is_unchanged():
    assert_output_is_unchanged(BUNDLED_DIRECTORY / "drw.ckpt", "bundled")


def test_gated_checkpoint_output_is_unchanged():
    assert_output_is_unchanged(STORED_DIRECTORY / "drw_labels.ckpt", "drw_labels")


@pytest.mark.parametrize("name", EXPECTED_MEANS)
def test_format_1_checkpoint_predicts_the_same(name):
    """Each large tensor of drw_paper holds one repeated value, which keeps the file small."""
    rgb, target = make_fundus_image(50)
    probability = drusen.load(STORED_DIRECTORY / f"{name}.ckpt").predict(rgb).probability
    means = [probability[target].mean(), probability[~target].mean()]
    assert means == pytest.approx(EXPECTED_MEANS[name], rel=0.02, abs=1e-3)


def test_migration_renames_gate_buffers_under_any_prefix_and_is_idempotent():
    checkpoint = read_stored_checkpoint("drw_labels")
    state = checkpoint["state_dict"]
    state["student.gate.pivot"] = threshold = state["model.gate.pivot"]
    migrate_checkpoint(checkpoint)
    assert state["model.gate.image_threshold"] is state["student.gate.image_threshold"] is threshold
    assert not any(key.endswith(("pivot", "pull")) for key in state)
    assert checkpoint["drusen"]["format"] == FORMAT
    assert checkpoint["drusen"]["arguments"]["encoder"] == "resnet18"

    entry, keys = copy.deepcopy(checkpoint["drusen"]["arguments"]), list(state)
    migrate_checkpoint(checkpoint)
    assert (checkpoint["drusen"]["arguments"], list(state)) == (entry, keys)


def test_absent_argument_equals_its_default():
    metadata, _ = read_checkpoint(STORED_DIRECTORY / "liu.ckpt")
    assert metadata.has_same_model(replace(metadata, arguments={}))
    assert not metadata.has_same_model(replace(metadata, arguments={"steps": 3}))


def test_auxiliary_score_needs_a_calibration_and_a_logit():
    metadata, _ = read_checkpoint(STORED_DIRECTORY / "drw.ckpt")
    metadata.auxiliary_calibration["ungradable"] = [2.0, -1.0]
    metadata = CheckpointMetadata.from_dict(metadata.to_dict())
    assert metadata.compute_auxiliary_score("ungradable", 1.5) == pytest.approx(expit(2))
    assert metadata.compute_auxiliary_score("ungradable", None) is None
    assert metadata.compute_auxiliary_score("other_lesion", 1.5) is None


def test_loading_runs_no_pickled_code(tmp_path):
    checkpoint = read_stored_checkpoint("halt") | {"extra": DirectoryCreator(tmp_path / "created")}
    torch.save(checkpoint, tmp_path / "a.ckpt")
    with pytest.raises(DrusenError, match="more than tensors"):
        drusen.load(tmp_path / "a.ckpt")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": FORMAT + 1}, "newer format"),
        ({"model": "pathlib.Path"}, "no model named pathlib.Path"),
        ({"model": ""}, "not built from the registry"),
        ({"arguments": {"widths": [8, 8, 8]}}, "do not fit"),
        ({"arguments": {"depth": 8}}, "unexpected keyword argument 'depth'"),
    ],
)
def test_invalid_metadata_is_rejected(tmp_path, change, message):
    checkpoint = read_stored_checkpoint("drw")
    checkpoint["drusen"] |= change
    torch.save(checkpoint, tmp_path / "a.ckpt")
    with pytest.raises(DrusenError, match=message):
        drusen.load(tmp_path / "a.ckpt")


def test_invalid_files_are_rejected(tmp_path):
    path = tmp_path / "a.ckpt"
    with pytest.raises(DrusenError, match="no checkpoint file"):
        drusen.load(path)
    content = bytearray((STORED_DIRECTORY / "drw.ckpt").read_bytes())
    path.write_bytes(content[:9999])
    with pytest.raises(DrusenError, match="truncated"):
        drusen.load(path)
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(DrusenError, match="checksums do not match"):
        drusen.load(path)
    torch.save({"state_dict": {}}, path)
    with pytest.raises(DrusenError, match="not a drusen checkpoint"):
        drusen.load(path)
