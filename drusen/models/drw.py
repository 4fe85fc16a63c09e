"""A lightweight deep random walk network, after Yan et al. 2018."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from drusen.errors import require
from drusen.models.base import PRIOR_LOGIT, ModelOutput, Network
from drusen.models.components.context import ContextHead, HeadOutputs, pool_context
from drusen.models.components.encoders import DEFAULT_ENCODER
from drusen.models.components.gate import Gate, compute_image_logit, compute_joint_logit
from drusen.models.components.pretrained import Standardise
from drusen.models.components.semantic import SemanticBranch
from drusen.ops import Affinity, random_walk, sliding_window_inference

# Channel indices in the output of `_compute_maps`. The context head's three follow the edge
# weights. Only a model with a gate has the last three.
_SEED, _EDGE_WEIGHTS = slice(0, 1), slice(1, 3)
_STRICT, _PROBE, _GATE = -3, -2, -1


class DeepRandomWalk(Network):
    """Semantic and low-level features give seed logits and edge weights for a random walk.

    Both branches run at half resolution, and a pixel shuffle restores the full one. Training reads
    no tensor back to the host, and compiles as one graph.

    Args:
        widths: The semantic decoder's channels, finest first.
        low_level: The low-level branch's channels.
        affinity_features: The channels from which the edge weights are computed.
        alpha: The probability that the walk continues. 0 omits the walk and its edge weights.
        bound: Edge weights are in `[exp(-bound), exp(bound)]`.
        context: The hidden channels of a `ContextHead`, which learns from image labels. 0 omits it.
        gate: The hidden channels of a `Gate`, which the bundled model and label-trained checkpoints
            of 0.1.0 have. It gives the mask and the drusen logit in place of the context head's
            first channel. Nothing trains it.
        encoder: `resnet18`, or another of timm's model names.
    """

    def __init__(
        self,
        widths: Sequence[int] = (32, 48, 64),
        low_level: int = 16,
        affinity_features: int = 3,
        alpha: float = 0.5,
        bound: float = 3.0,
        context: int = 0,
        gate: int = 0,
        encoder: str = DEFAULT_ENCODER,
    ) -> None:
        super().__init__()
        require(0 <= alpha < 1, f"model.alpha must be in [0, 1), got {alpha}")
        require(0 < bound <= 20, f"model.bound must be in (0, 20], got {bound}")
        for name, value in ("low_level", low_level), ("affinity_features", affinity_features):
            require(value > 0, f"model.{name} must be positive, got {value}")
        require(context >= 0, f"model.context must be at least 0, got {context}")
        self.alpha = alpha
        # A pixel has 1 to 4 edges. This static bound fixes the walk's number of iterations.
        self.degree_ratio = 4 * math.exp(2 * bound)
        self.standardise = Standardise()
        self.semantic = SemanticBranch(widths, encoder)
        self.output_stride = self.semantic.output_stride
        self.receptive_radius = self.semantic.receptive_radius
        self.low_level = nn.Sequential(
            nn.Conv2d(3, low_level, 4, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(low_level, widths[0], 3, padding=1),
        )
        self.head = nn.Conv2d(widths[0], 4 * (1 + affinity_features if alpha else 1), 3, padding=1)
        self.affinity = Affinity(affinity_features, bound) if alpha else None
        self.gate = Gate(self.semantic.encoder_channels, gate, self.output_stride) if gate else None
        self.strict = nn.Conv2d(widths[0], 4, 3, padding=1) if gate else None
        self.context = ContextHead(self.semantic.encoder_channels, context) if context else None
        self._context_channels = slice(3, 6) if alpha else slice(1, 4)
        self.receptive_radius += 2 * self.output_stride if context or gate else 0

    def forward(self, image: Tensor) -> Tensor:
        return self.compute_heads(image).logits

    def compute_heads(self, image: Tensor) -> HeadOutputs:
        """Compute the segmentation logits, and the context head's input and output."""
        maps, features = self._compute_maps(image)
        logits = self._propagate_seed(maps)
        context = maps[:, :0] if self.context is None else maps[:, self._context_channels]
        if self.gate is not None:
            logits = compute_joint_logit(logits, maps[:, _GATE, None])
        elif self.context is not None:
            logits = compute_joint_logit(logits, context[:, :1])
        return HeadOutputs(logits, context, features)

    def probability(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        return self.predict(image, fov_mask).probability

    def predict(self, image: Tensor, fov_mask: Tensor) -> ModelOutput:
        # The walk and the image logit are global, so only the convolutions are tiled.
        maps = self._compute_tiled_maps(image)
        probability = self._propagate_seed(maps)[0, 0].sigmoid()
        output = ModelOutput(probability)
        if self.context is not None:
            context = maps[:, self._context_channels]
            image_logits = pool_context(context, fov_mask[None])[0]
            output = ModelOutput(probability * context[0, 0].sigmoid(), *image_logits)
        if self.gate is None:
            return output
        gate_logits = maps[0, _GATE]
        image_logit = compute_image_logit(maps[0, _STRICT].masked_fill(~fov_mask, -30), gate_logits)
        image_logit = image_logit + maps[0, _PROBE][fov_mask].mean()
        gate_probability = self.gate.shift_logits(gate_logits, image_logit).sigmoid()
        return output._replace(probability=probability * gate_probability, image_logit=image_logit)

    def compute_intermediate_maps(self, image: Tensor, fov_mask: Tensor) -> dict[str, Tensor]:
        maps = self._compute_tiled_maps(image)[0]
        named_maps = {"seed": maps[0].sigmoid()}
        if self.affinity is not None:
            log_weights = maps[_EDGE_WEIGHTS].amin(0).log()
            named_maps["affinities"] = log_weights / (2 * self.affinity.bound) + 0.5
        if self.context is not None:
            named_maps["context"] = maps[self._context_channels.start].sigmoid()
        if self.gate is not None:
            named_maps["gate"] = maps[_GATE].sigmoid()
        return named_maps

    def load_pretrained(self, source: bool | str) -> None:
        self.semantic.load_pretrained(source)

    def get_score_modules(self) -> list[nn.Module]:
        """Return the submodules that the image logits depend on."""
        modules: list[nn.Module | None] = [self.semantic.encoder, self.context]
        if self.gate is not None:  # Its image logit also reads the decoder.
            modules += [self.semantic, self.low_level, self.strict, self.gate]
        return [module for module in modules if module is not None]

    def _compute_tiled_maps(self, image: Tensor) -> Tensor:
        return sliding_window_inference(
            lambda tile: self._compute_maps(tile)[0],
            image,
            self.tile_size,
            self.receptive_radius,
            self.output_stride,
        )

    def _compute_maps(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the full-resolution channels in float32, and the context head's input."""
        standardised = self.standardise(image)
        semantic, deepest = self.semantic(standardised)
        features = self.low_level(standardised).add_(semantic).relu_()
        output = pixel_shuffle(self.head(features).contiguous(), 2).float()
        maps = [output[:, :1] + PRIOR_LOGIT]
        if self.affinity is not None:
            maps.append(self.affinity(output[:, 1:]))
        if self.context is not None:
            context_features = self._extract_context_features(image, deepest)
            maps.append(self.context(context_features, image.shape[2:]))
        if self.gate is not None and self.strict is not None:
            maps.append(pixel_shuffle(self.strict(features).contiguous(), 2).float() + PRIOR_LOGIT)
            maps.append(self.gate(deepest))
        return torch.cat(maps, dim=1), deepest if self.context is None else context_features

    def _extract_context_features(self, image: Tensor, deepest: Tensor) -> Tensor:
        return deepest

    def _propagate_seed(self, maps: Tensor) -> Tensor:
        if self.affinity is None:
            return maps[:, _SEED]
        tolerance = 1e-2 if self.training else 1e-4
        return random_walk(
            maps[:, _SEED], maps[:, _EDGE_WEIGHTS], self.alpha, tolerance, self.degree_ratio
        )
