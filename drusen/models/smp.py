"""The architectures of segmentation_models.pytorch, on timm's encoders."""

from torch import Tensor

from drusen.errors import DrusenError, require
from drusen.models.base import PRIOR_LOGIT, Network
from drusen.models.components.encoders import DEFAULT_ENCODER, validate_timm_name
from drusen.models.components.pretrained import Standardise, translate_weight_errors


class SMPNetwork(Network):
    """A model of segmentation_models.pytorch, which the `smp` extra installs.

    Args:
        architecture: A class name such as `Unet`, `FPN` or `DeepLabV3Plus`, in any case.
        encoder: One of timm's model names.
    """

    output_stride = 32
    receptive_radius = 256

    def __init__(self, architecture: str = "Unet", encoder: str = DEFAULT_ENCODER) -> None:
        super().__init__()
        try:
            import segmentation_models_pytorch as smp
        except ImportError:
            raise DrusenError("model=smp needs an extra: pip install 'drusen[smp]'") from None

        classes = smp.MODEL_ARCHITECTURES_MAPPING
        require(
            architecture.lower() in classes,
            f"model.architecture must be one of {', '.join(c.__name__ for c in classes.values())}, "
            f"got {architecture}",
        )
        validate_timm_name(encoder)
        self.architecture = architecture
        self.encoder_name = encoder
        self.standardise = Standardise()
        try:
            self.network = smp.create_model(architecture, f"tu-{encoder}", encoder_weights=None)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise DrusenError(
                f"model.architecture={architecture} cannot use model.encoder={encoder}: {error}"
            ) from None

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.network(self.standardise(image))
        return logits.float() + PRIOR_LOGIT

    def load_pretrained(self, source: bool | str) -> None:
        from segmentation_models_pytorch.encoders import get_encoder

        overlay = {"file": source} if isinstance(source, str) else None
        with translate_weight_errors(self.encoder_name, source):
            pretrained = get_encoder(
                f"tu-{self.encoder_name}", weights=True, pretrained_cfg_overlay=overlay
            )
        state = pretrained.state_dict()
        encoder = self.network.encoder
        encoder.load_state_dict({key: state[key] for key in encoder.state_dict()})
