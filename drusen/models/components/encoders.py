"""Encoders by name: torchvision's ResNet-18, or any timm model with a feature pyramid."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from drusen.errors import DrusenError, require
from drusen.models.components.pretrained import (
    load_imagenet_weights,
    load_matching_weights,
    load_timm_weights,
)
from drusen.models.components.torchvision_models import import_torchvision_model

resnet = import_torchvision_model("resnet")

DEFAULT_ENCODER = "resnet18"
_RESNET18_CHANNELS = (64, 64, 128, 256, 512)
# By stage count, with the decoder's convolutions included, rounded up to the stage's stride.
_RESNET18_RECEPTIVE_RADII = (32, 72, 144, 288)


class ResNet18Encoder(resnet.ResNet):  # type: ignore[name-defined]
    """The stem and the first `stage_count` stages of torchvision's ResNet-18.

    Attributes:
        channels: Of the feature maps that `forward` returns, at strides 2, 4, 8 and so on.
        receptive_radius: In input pixels.
    """

    def __init__(self, stage_count: int) -> None:
        block_counts = [2] * stage_count + [0] * (4 - stage_count)
        super().__init__(resnet.BasicBlock, block_counts, num_classes=1)
        del self.avgpool, self.fc
        self.channels = list(_RESNET18_CHANNELS[: stage_count + 1])
        self.receptive_radius = _RESNET18_RECEPTIVE_RADII[stage_count - 1]
        # From Kaiming's variance to Conv2d's default, for which the learning rates are tuned.
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.detach().mul_((module.out_channels / module.in_channels / 6) ** 0.5)

    def forward(self, image: Tensor) -> list[Tensor]:
        feature_maps = [self.relu(self.bn1(self.conv1(image)))]
        x = self.maxpool(feature_maps[0])
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4)[: len(self.channels) - 1]:
            x = stage(x)
            feature_maps.append(x)
        return feature_maps

    def load_pretrained(self, source: bool | str) -> None:
        """Load ImageNet weights from the Hugging Face hub (`True`) or a safetensors file."""
        load_matching_weights(self, load_imagenet_weights("resnet18.a1_in1k", source), "ResNet-18")

    def _make_layer(self, block: Any, planes: int, blocks: int, **options: Any) -> Any:
        return super()._make_layer(block, planes, blocks, **options) if blocks else None


class TimmEncoder(nn.Module):
    """A timm model, pruned after the stage with stride `2 ** (stage_count + 1)`.

    Where the model has no feature map at stride 2, as ConvNeXt has not, the downsampled image
    replaces it. The attributes are those of `ResNet18Encoder`.
    """

    def __init__(self, name: str, stage_count: int) -> None:
        super().__init__()
        import timm  # Takes seconds, which the default encoder avoids.

        validate_timm_name(name)
        strides = [2 ** (stage + 1) for stage in range(stage_count + 1)]
        self.name = name
        self.options: dict[str, Any] = {"features_only": True}
        try:
            with torch.device("meta"):
                whole_model: Any = timm.create_model(name, **self.options)
        except RuntimeError as error:
            raise DrusenError(f"model.encoder={name} gives no feature maps: {error}") from None
        pyramid = whole_model.feature_info.info
        index_by_stride = {level["reduction"]: index for index, level in enumerate(pyramid)}
        require(
            index_by_stride.keys() >= set(strides[1:]),
            f"model.encoder={name} must have feature maps at strides {strides[1:]}, "
            f"got {list(index_by_stride)}",
        )
        # Unlike timm's default wrapper, this one removes the later stages of every model.
        self.options["feature_cls"] = "getter"
        self.options["out_indices"] = [index_by_stride[s] for s in strides if s in index_by_stride]
        try:
            self.backbone: Any = timm.create_model(name, **self.options)
        except AttributeError:  # The model has no `forward_intermediates`.
            del self.options["feature_cls"]
            self.backbone = timm.create_model(name, **self.options)
        self.has_stride_2 = 2 in index_by_stride
        self.channels: list[int] = self.backbone.feature_info.channels()
        if not self.has_stride_2:
            self.channels.insert(0, 3)
        self.receptive_radius = 2 * _RESNET18_RECEPTIVE_RADII[stage_count - 1]
        self._validate_output(strides)

    def forward(self, image: Tensor) -> list[Tensor]:
        feature_maps = list(self.backbone(image))
        return feature_maps if self.has_stride_2 else [avg_pool2d(image, 2), *feature_maps]

    def load_pretrained(self, source: bool | str) -> None:
        """Load timm's published weights (`True`) or a file of them."""
        self.backbone.load_state_dict(load_timm_weights(self.name, source, **self.options))

    def _validate_output(self, strides: list[int]) -> None:
        """Reject a model with a fixed input size, unpadded convolutions or channels-last output."""
        expected = [(c, 64 // s, 96 // s) for c, s in zip(self.channels, strides, strict=True)]
        message = f"model.encoder={self.name} must be fully convolutional, with padded convolutions"
        try:
            with torch.no_grad():
                feature_maps = self.eval()(torch.zeros(1, 3, 64, 96))
        except (AssertionError, RuntimeError) as error:
            raise DrusenError(f"{message}: {error}") from None
        require([maps.shape[1:] for maps in feature_maps] == expected, message)
        self.train()


def build_encoder(name: str, stage_count: int) -> ResNet18Encoder | TimmEncoder:
    """Build the encoder that `model.encoder` names, with random weights."""
    if name == DEFAULT_ENCODER:
        return ResNet18Encoder(stage_count)
    return TimmEncoder(name, stage_count)


def validate_timm_name(name: str) -> None:
    """Accept timm's own models only: with a prefix such as `hf-hub:`, a name causes a download."""
    import timm

    require(
        ":" not in name and timm.is_model(name),
        f"model.encoder must be a name from timm.list_models(), got {name}",
    )
