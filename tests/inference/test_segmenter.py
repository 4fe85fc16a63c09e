import numpy as np
import pytest
import torch

import drusen
from drusen.errors import UngradableError
from drusen.inference.segmenter import Segmenter
from drusen.models.base import Model, ModelOutput
from drusen.models.checkpoint import CheckpointMetadata
from drusen.preprocessing.pipeline import Preprocessing, upsample_probability
from tests.preprocessing.layouts import load_fundus
from tests.support import DEVICES, ROOT

FUNDUS = load_fundus(has_drusen=True)[0]


class GreenThreshold(Model):
    """Marks bright green, and returns fixed logits."""

    def __init__(self, **logits):
        super().__init__()
        self.logits = {name: torch.tensor(value) for name, value in logits.items()}

    def predict(self, image, fov_mask):
        return ModelOutput(torch.sigmoid(40 * (image[0, 1] - 0.45)), **self.logits)


def build_segmenter(field_px=400, device="cpu", **logits):
    preprocessing = Preprocessing(field_px)
    metadata = CheckpointMetadata("", {}, preprocessing, "drusen", False, "0", calibration=[2, 1])
    metadata.auxiliary_calibration = {"other_lesion": [0.5, 0], "ungradable": [1, -3]}
    return Segmenter(GreenThreshold(**logits), metadata, torch.device(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("field_px", [300, 700])
def test_every_entry_point_gives_the_same_prediction(field_px, device):
    segmenter = build_segmenter(field_px, device, image_logit=0.5)
    preprocessed = segmenter.preprocess(FUNDUS)
    expected = segmenter.predict(FUNDUS)
    assert expected.mask.any()
    assert expected.drusen_score == pytest.approx(1 / (1 + np.exp(-2)))
    np.testing.assert_array_equal(segmenter.predict_preprocessed(preprocessed).mask, expected.mask)
    np.testing.assert_array_equal(drusen.measure(FUNDUS, model=segmenter).mask, expected.mask)
    restored = upsample_probability(preprocessed.fov, expected.working_probability)
    np.testing.assert_array_equal(restored, expected.probability)
    probability, score = segmenter.predict_on_device(preprocessed)
    assert (probability.device.type, score) == (device, expected.drusen_score)
    expected_box = expected.probability[preprocessed.fov.box]
    np.testing.assert_allclose(probability.cpu(), expected_box, atol=1e-3)


@pytest.mark.parametrize(("logit", "score"), [(-2.0, 0.2689), (2.0, 0.7311)])
def test_a_high_other_lesion_score_is_reported(logit, score):
    row = drusen.measure(FUNDUS, model=build_segmenter(other_lesion_logit=logit)).row
    assert row["other_lesion_score"] == score
    assert ("late AMD is not excluded" in row["message"]) == (score > 0.5)


def test_the_model_can_declare_an_image_ungradable():
    segmenter = build_segmenter(image_logit=0.5, ungradable_logit=3.1)
    prediction = segmenter.predict(FUNDUS)
    assert "blurred" in prediction.ungradable and prediction.drusen_score is None
    with pytest.raises(UngradableError, match="blurred"):
        drusen.measure(FUNDUS, model=segmenter)
    row = drusen.measure(FUNDUS, model=build_segmenter(ungradable_logit=2.9)).row
    assert (row["status"], row["other_lesion_score"]) == ("ok", None)


@pytest.mark.parametrize("name", ["halt", "sfl_paper"])
def test_a_green_red_free_image_is_measured_by_a_model_that_needs_no_colour(name):
    model = drusen.load(ROOT / f"tests/models/stored/{name}.ckpt")
    green, grey = (FUNDUS[..., 1:2] * np.uint8(channels) for channels in ((0, 1, 0), (1, 1, 1)))
    area = drusen.measure(green, model=model).row["area_px"]
    assert area == drusen.measure(grey, model=model).row["area_px"] > 0
