"""A trained model applied to whole images.

Every caller takes one path, and enters it as far along as its data allows:

    predict               read the file, find the field of view and run the checks, then
    predict_inspected     resample and normalise, then
    predict_preprocessed  run the model, and map its output back to the image
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from drusen.errors import require
from drusen.inference.device import find_device, use_inference_mode
from drusen.io.images import ImageSource, load_image
from drusen.models.base import Model, ModelOutput, to_model_input
from drusen.models.checkpoint import BUNDLED_DIRECTORY, CheckpointMetadata, load_checkpoint
from drusen.models.components.encoders import DEFAULT_ENCODER
from drusen.models.components.fusion import fuse_batch_norms
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.inspection import InspectedImage, inspect_image
from drusen.preprocessing.pipeline import PreprocessedImage, preprocess_image, upsample_probability
from drusen.preprocessing.quality import BLURRED_REASON
from drusen.preprocessing.resample import resize

# An image is ungradable where the model's probability of poor clarity is over this.
UNGRADABLE_THRESHOLD = 0.5
# In a field of view with a smaller diameter, most drusen are smaller than a pixel.
_MIN_SCORED_DIAMETER_PX = 256


@dataclass(frozen=True)
class Prediction:
    """A model's output for one image.

    Attributes:
        probability: The lesion probability at the upright image's size; 0 outside the field of
            view.
        mask: `probability` at or over the model's threshold.
        drusen_score: The probability that the eye has drusen, if the model is calibrated for it.
        ungradable: Why the mask cannot be trusted, if it cannot. There are no scores then.
        other_lesion_score: The probability of a scar, bleeding or atrophy in the macula, if the
            model estimates it.
        working_probability: The map from which `upsample_probability` gives `probability`.
    """

    probability: np.ndarray
    mask: np.ndarray
    drusen_score: float | None = None
    ungradable: str | None = None
    other_lesion_score: float | None = None
    working_probability: np.ndarray | None = None


class Segmenter:
    """A model with its preprocessing and threshold. Threads may share one."""

    def __init__(self, model: Model, metadata: CheckpointMetadata, device: torch.device) -> None:
        self.model = model
        self.metadata = metadata
        self.device = device
        self._inference_model = model

    @classmethod
    def load(cls, checkpoint: str | Path | None, device: str = "cpu") -> Segmenter:
        """Load a checkpoint onto `device`: `cpu`, `cuda`, `cuda:1`, or `auto` for the best one."""
        model, metadata = load_checkpoint(resolve_checkpoint_path(checkpoint))
        torch_device = find_device(device)
        segmenter = cls(model.to(torch_device), metadata, torch_device)
        if metadata.model in ("drw", "unet") and metadata.arguments["encoder"] == DEFAULT_ENCODER:
            segmenter._inference_model = fuse_batch_norms(model)
        return segmenter

    def predict(self, photograph: ImageSource) -> Prediction:
        """Segment a path, a PIL image or an RGB array.

        Raises:
            UngradableError: The image is blank, or it has no colour and the model needs it.
        """
        image = load_image(photograph)
        return self.predict_inspected(inspect_image(image.rgb, image.pixel_aspect))

    def predict_inspected(self, inspected: InspectedImage) -> Prediction:
        """Segment an image whose field of view has been found and checked."""
        preprocessed = preprocess_image(inspected.rgb, self.metadata.preprocessing, inspected.fov)
        prediction = self.predict_preprocessed(preprocessed)
        if reason := inspected.ungradable_reason or prediction.ungradable:
            return replace(
                prediction, ungradable=reason, drusen_score=None, other_lesion_score=None
            )
        return prediction

    def predict_preprocessed(self, preprocessed: PreprocessedImage) -> Prediction:
        """Segment an image at the working scale. Its scores are kept even if it is `ungradable`."""
        output = self.run_model(preprocessed)
        working_probability = output.probability.cpu().numpy()
        probability = upsample_probability(preprocessed.fov, working_probability)
        mask = probability >= self.metadata.threshold
        ungradable_score = self._compute_auxiliary_score("ungradable", output.ungradable_logit)
        is_ungradable = (ungradable_score or 0) > UNGRADABLE_THRESHOLD
        other_lesion_score = self._compute_auxiliary_score(
            "other_lesion", output.other_lesion_logit
        )
        return Prediction(
            probability,
            mask,
            drusen_score=self._compute_drusen_score(output, preprocessed.fov, bool(mask.any())),
            ungradable=BLURRED_REASON if is_ungradable else None,
            other_lesion_score=other_lesion_score,
            working_probability=working_probability,
        )

    def predict_on_device(self, preprocessed: PreprocessedImage) -> tuple[Tensor, float | None]:
        """Return the prediction's `probability[fov.box]` as a tensor, and its `drusen_score`."""
        output = self.run_model(preprocessed)
        fov_mask = torch.from_numpy(preprocessed.fov.get_box_mask()).to(self.device)
        probability = _resize_tensor(output.probability, tuple(fov_mask.shape)) * fov_mask
        has_lesions = bool(probability.max() >= self.metadata.threshold)
        return probability, self._compute_drusen_score(output, preprocessed.fov, has_lesions)

    def preprocess(self, source: ImageSource) -> PreprocessedImage:
        """Return a path, a PIL image or an RGB array at the model's working scale."""
        image = load_image(source)
        fov = find_fov(image.rgb, image.pixel_aspect)
        return preprocess_image(image.rgb, self.metadata.preprocessing, fov)

    def run_model(self, preprocessed: PreprocessedImage) -> ModelOutput:
        """Return the output at the working scale, with `probability` 0 outside the eroded field."""
        inputs = make_model_inputs(preprocessed, self.device)
        with use_inference_mode(self.device):
            output = self._inference_model.predict(*inputs)
        require(output.probability.isfinite().all(), "the model's output is not a number (NaN)")
        eroded_fov_mask = torch.from_numpy(preprocessed.eroded_fov_mask).to(self.device)
        return output._replace(probability=output.probability.float() * eroded_fov_mask)

    def _compute_auxiliary_score(self, name: str, logit: Tensor | None) -> float | None:
        return None if logit is None else self.metadata.compute_auxiliary_score(name, float(logit))

    def _compute_drusen_score(
        self, output: ModelOutput, fov: FieldOfView, has_lesions: bool
    ) -> float | None:
        min_diameter = min(_MIN_SCORED_DIAMETER_PX, self.metadata.preprocessing.field_px / 2)
        if output.image_logit is None or fov.diameter <= min_diameter:
            return None
        score = self.metadata.compute_drusen_score(float(output.image_logit))
        # The score must not claim drusen that the mask does not show.
        return score if score is None or has_lesions else min(score, 0.5)


def make_model_inputs(
    preprocessed: PreprocessedImage, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the `image` and `fov_mask` arguments of a model."""
    image = to_model_input(torch.tensor(preprocessed.image, device=device)[None])
    return image, torch.from_numpy(preprocessed.fov_mask).to(device)


def resolve_checkpoint_path(checkpoint: str | Path | None) -> Path:
    """Return the path of `checkpoint`, where None and `bundled` mean the bundled model."""
    if checkpoint is None or checkpoint == "bundled":
        return BUNDLED_DIRECTORY / "drw.ckpt"
    return Path(checkpoint).expanduser()


def _resize_tensor(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Apply `resize` to an `(H, W)` tensor, on its device where it is enlarged."""
    if shape[0] < values.shape[0] or shape[1] < values.shape[1]:
        # torch has no equivalent of OpenCV's area resampling by a fractional factor.
        return torch.from_numpy(resize(values.cpu().numpy(), shape)).to(values.device)
    return interpolate(values[None, None], shape, mode="bilinear")[0, 0]
