"""The deep random walk network as Yan et al. 2018 describe it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, max_unpool2d

from drusen.errors import require
from drusen.models.base import Example, FitReport, Network
from drusen.models.baselines.zheng import Zheng
from drusen.models.components.pretrained import (
    Standardise,
    load_imagenet_weights,
    load_matching_weights,
)
from drusen.models.components.torchvision_models import import_torchvision_model
from drusen.ops import Affinity, Transition, predict_windows, random_walk
from drusen.ops.precision import use_full_precision

vgg = import_torchvision_model("vgg")

_SEMANTIC_CHANNELS = 64
_LOW_LEVEL_CHANNELS = 32
_AFFINITY_BOUND = 10.0


class SegNet(nn.Module):
    """torchvision's VGG16 features, and a mirrored decoder that reuses the pooling indices."""

    def __init__(self) -> None:
        super().__init__()
        self.features = vgg.make_layers(vgg.cfgs["D"])
        self.decoder = nn.ModuleList()
        stage = nn.Sequential()
        for layer in self.features:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
                out_channels = max(layer.in_channels, _SEMANTIC_CHANNELS)
                stage = nn.Sequential(
                    nn.Conv2d(layer.out_channels, out_channels, 3, padding=1, bias=False),
                    nn.BatchNorm2d(out_channels),
                    nn.ReLU(inplace=True),
                    *stage,
                )
            elif isinstance(layer, nn.MaxPool2d):
                self.decoder.insert(0, stage)
                stage = nn.Sequential()

    def forward(self, x: Tensor) -> Tensor:
        pooling_indices = []
        for layer in self.features:
            if isinstance(layer, nn.MaxPool2d):
                x, indices = max_pool2d(x, 2, return_indices=True)
                pooling_indices.append(indices)
            else:
                x = layer(x)
        for stage in self.decoder:
            x = stage(max_unpool2d(x, pooling_indices.pop(), (2, 2)))
        return x


class PaperRandomWalk(Network):
    """SegNet and three convolutions give the edge weights; Zheng's classifier gives the seed.

    With two classes, the paper's softmax after the walk equals a sigmoid after a walk on the logit.

    Args:
        window: The size of the windows, which the network processes independently.
        stride: The windows' spacing at inference.
        alpha: The probability that the walk continues, at inference. At 0.5 its mean length is
            the one step that training takes.
        threshold: Smaller edge weights are set to 0.
    """

    def __init__(
        self, window: int = 64, stride: int = 64, alpha: float = 0.5, threshold: float = 0.01
    ) -> None:
        super().__init__()
        require(
            window % 32 == 0,
            f"dataset.window must be a multiple of 32 for SegNet's poolings, got {window}",
        )
        require(0 <= alpha < 1, f"model.alpha must be in [0, 1), got {alpha}")
        self.window = window
        self.stride = stride
        self.alpha = alpha
        self.zheng = Zheng()
        self.standardise = Standardise()
        self.semantic = SegNet()
        self.low_level = nn.Sequential()
        for in_channels in 3, _LOW_LEVEL_CHANNELS, _LOW_LEVEL_CHANNELS:
            self.low_level.append(nn.Conv2d(in_channels, _LOW_LEVEL_CHANNELS, 3, padding=1))
            self.low_level.append(nn.ReLU())
        feature_count = _SEMANTIC_CHANNELS + _LOW_LEVEL_CHANNELS
        self.affinity = Affinity(feature_count, _AFFINITY_BOUND, threshold)

    def forward(self, image: Tensor, seed: Tensor | None = None) -> Tensor:
        """Take one step of the walk on each patch's central window, from `seed` or from Zheng's."""
        margin = (image.shape[2] - self.window) // 2
        seed = self._compute_seed(image, margin) if seed is None else seed
        window = image[..., margin : margin + self.window, margin : margin + self.window]
        return Transition(self._compute_edge_weights(window)) @ seed

    def probability(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        def propagate_seed(windows: Tensor) -> Tensor:
            weights = self._compute_edge_weights(windows[:, :3])
            return random_walk(windows[:, 3:], weights, self.alpha)

        image_and_seed = torch.cat([image, self._compute_seed(image)], dim=1)
        logits = predict_windows(propagate_seed, image_and_seed, self.window, self.stride)
        return logits[0, 0].sigmoid()

    def compute_intermediate_maps(self, image: Tensor, fov_mask: Tensor) -> dict[str, Tensor]:
        weights = predict_windows(self._compute_edge_weights, image, self.window, self.stride)
        weakest = weights[0].amin(0)
        return {
            "seed": self.zheng.probability(image, fov_mask),
            "affinities": weakest / weakest.max(),
        }

    def fit(self, examples: Sequence[Example], rng: np.random.Generator) -> FitReport:
        return self.zheng.fit(examples, rng)

    def load_pretrained(self, source: bool | str) -> None:
        weights = load_imagenet_weights("vgg16.tv_in1k", source)
        features = {key.removeprefix("features."): value for key, value in weights.items()}
        load_matching_weights(self.semantic.features, features, "VGG16")

    def _compute_seed(self, image: Tensor, margin: int = 0) -> Tensor:
        with torch.no_grad(), use_full_precision(image.device):
            return torch.logit(self.zheng(image, margin), eps=1e-6)

    def _compute_edge_weights(self, image: Tensor) -> Tensor:
        image = self.standardise(image).contiguous(memory_format=torch.channels_last)
        features = torch.cat([self.semantic(image), self.low_level(image)], dim=1)
        weights: Tensor = self.affinity(features)
        return weights
