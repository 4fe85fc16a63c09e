"""The teacher that `WeakSupervisionTask` can distil."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import interpolate

from drusen.models.components.context import ContextHead
from drusen.models.components.encoders import validate_timm_name
from drusen.models.components.pretrained import load_timm_weights
from drusen.models.drw import DeepRandomWalk

TOKEN_STRIDE = 16
_IMAGENET_MEAN = 0.485, 0.456, 0.406
_INPUT_STD = 0.2


class Teacher(DeepRandomWalk):
    """A `drw` whose context head reads a vision transformer's tokens. It sees whole images only.

    Args:
        transformer: The timm name of a vision transformer.
        context: The hidden channels of the context head.
        widths: As for `DeepRandomWalk`, like the other arguments.
    """

    tile_size = 8192

    def __init__(
        self,
        transformer: str = "vit_small_patch14_reg4_dinov2",
        context: int = 128,
        widths: Sequence[int] = (32, 48, 64),
        low_level: int = 16,
        affinity_features: int = 3,
        alpha: float = 0.0,
        bound: float = 3.0,
        encoder: str = "resnet18",
    ) -> None:
        super().__init__(widths, low_level, affinity_features, alpha, bound, encoder=encoder)
        import timm  # Takes seconds, which a run without a teacher avoids.

        validate_timm_name(transformer)
        self.transformer_name = transformer
        self.transformer: Any = timm.create_model(
            transformer, num_classes=0, dynamic_img_size=True, drop_path_rate=0.1
        )
        self.context = ContextHead(self.transformer.num_features, context)

    def load_pretrained(self, source: bool | str) -> None:
        """`source` is the convolutional encoder's. The transformer's weights come from the hub."""
        super().load_pretrained(source)
        weights = load_timm_weights(self.transformer_name, True, num_classes=0)
        self.transformer.load_state_dict(weights)

    def get_score_modules(self) -> list[nn.Module]:
        return [*super().get_score_modules(), self.transformer]

    def compute_context(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the `context` and `features` of `compute_heads`, without the segmentation."""
        assert self.context is not None
        features = self._compute_tokens(image)
        return self.context(features, image.shape[2:]), features

    def _extract_context_features(self, image: Tensor, deepest: Tensor) -> Tensor:
        return self._compute_tokens(image)

    def _compute_tokens(self, image: Tensor) -> Tensor:
        """Return `(B, C, H / 16, W / 16)`, whatever the transformer's patch size."""
        grid = [length // TOKEN_STRIDE for length in image.shape[2:]]
        size = [count * self.transformer.patch_embed.patch_size[0] for count in grid]
        mean = image.new_tensor(_IMAGENET_MEAN).view(3, 1, 1)
        image = (interpolate(image, size, mode="bicubic") - mean) / _INPUT_STD
        tokens: Tensor = self.transformer.forward_features(image)
        tokens = tokens[:, self.transformer.num_prefix_tokens :]
        return tokens.mT.reshape(len(tokens), -1, *grid)
