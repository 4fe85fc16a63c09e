"""The interface of a segmentation model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from drusen.errors import DrusenError
from drusen.ops import sliding_window_inference

# Added to an output layer, so that the initial probability is near the lesion pixel fraction.
PRIOR_LOGIT = -4.0
# Images are padded to this multiple for a network that declares no `output_stride`.
_DEFAULT_SIZE_MULTIPLE = 64


class Example(NamedTuple):
    """A preprocessed training image, on the model's device.

    Attributes:
        image: `(1, 3, H, W)`, in [0, 1].
        fov_mask: `(H, W)`, boolean: the field of view.
        target: `(H, W)`, boolean: the lesion mask.
    """

    image: Tensor
    fov_mask: Tensor
    target: Tensor


class ModelOutput(NamedTuple):
    """The prediction for one image. A model without an image-level head leaves its logit None.

    Attributes:
        probability: `(H, W)`, the lesion probability of each pixel.
        image_logit: Scalar, uncalibrated: the image shows drusen.
        other_lesion_logit: Scalar, uncalibrated: it shows a scar, bleeding or atrophy.
        ungradable_logit: Scalar, uncalibrated: it is too blurred or hazy to grade.
    """

    probability: Tensor
    image_logit: Tensor | None = None
    other_lesion_logit: Tensor | None = None
    ungradable_logit: Tensor | None = None


@dataclass
class FitReport:
    """Diagnostics of `Model.fit` for the logger: curves by iteration, `(N, 1, H, W)` filters."""

    curves: dict[str, list[float]] = field(default_factory=dict)
    filters: dict[str, Tensor] = field(default_factory=dict)


class DynamicBufferModule(nn.Module):
    """A module whose buffers, such as support vectors, take their shapes from the loaded state."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            if prefix + name in state:
                setattr(self, name, buffer.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *args)


class Model(DynamicBufferModule):
    """A lesion segmenter. Its constructor takes plain values, and does no I/O."""

    def probability(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        """Compute the lesion probability `(H, W)` of a whole preprocessed image.

        Args:
            image: `(1, 3, H, W)`, in [0, 1].
            fov_mask: `(H, W)`, boolean: the field of view.
        """
        raise NotImplementedError

    def predict(self, image: Tensor, fov_mask: Tensor) -> ModelOutput:
        """Compute `probability`, and the image-level logits of a model that has them."""
        return ModelOutput(self.probability(image, fov_mask))

    def compute_intermediate_maps(self, image: Tensor, fov_mask: Tensor) -> dict[str, Tensor]:
        """Compute named `(H, W)` maps in [0, 1], for image logging."""
        return {}

    def load_pretrained(self, source: bool | str) -> None:
        """Load the encoder's published weights (`True`) or a file of them, if the model has any."""

    def fit(self, examples: Sequence[Example], rng: np.random.Generator) -> FitReport:
        """Fit the parts that are not trained by gradient. A network does so before step 0."""
        return FitReport()


class Network(Model):
    """A model trained by gradient: `forward` maps patches `(B, 3, h, w)` to logits `(B, 1, h, w)`.

    A subclass need set no attribute. One that overrides `probability` may return the logits of
    the patch's centre only.

    Attributes:
        output_stride: The input's height and width must be multiples of it. At the default of 1,
            whole images are padded to a multiple of 64, which suits up to six poolings.
        receptive_radius: The context around each tile, in pixels.
        tile_size: Larger images are predicted in tiles of this size, to bound memory.
    """

    output_stride = 1
    receptive_radius = 128
    tile_size = 1536

    def probability(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        multiple = self.output_stride if self.output_stride > 1 else _DEFAULT_SIZE_MULTIPLE
        logits = sliding_window_inference(
            self, image, self.tile_size, self.receptive_radius, multiple
        )
        return logits[0, 0].sigmoid()


class ModuleAdapter(Network):
    """Any torch module as a `Network`.

    Args:
        module: Maps `(B, 3, h, w)` in [0, 1] to logits `(B, 1, h, w)` or `(B, h, w)`, or to a
            dict that holds them as `out`, as torchvision's segmentation models do.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, image: Tensor) -> Tensor:
        output = self.module(image.contiguous())  # `Tensor.view` fails on channels-last input.
        logits: Tensor = output["out"] if isinstance(output, Mapping) else output
        logits = logits[:, None] if logits.ndim == 3 else logits
        expected_shape = (len(image), 1, *image.shape[2:])
        if logits.shape != expected_shape:
            raise DrusenError(
                f"{type(self.module).__name__} must return one logit per pixel, of shape "
                f"{expected_shape}, got {tuple(logits.shape)}"
            )
        return logits


def as_model(module: nn.Module) -> Model:
    """Return a `Model` unchanged, and wrap any other module in a `ModuleAdapter`."""
    return module if isinstance(module, Model) else ModuleAdapter(module)


def to_model_input(pixels: Tensor) -> Tensor:
    """Convert uint8 `(B, H, W, 3)` to float `(B, 3, H, W)` in [0, 1], stored channels last."""
    return pixels.permute(0, 3, 1, 2) / 255
