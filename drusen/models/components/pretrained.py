"""ImageNet weights, and the input normalisation that they expect."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from drusen.errors import DrusenError, require
from drusen.preprocessing.illumination import FUNDUS_COLOUR

log = logging.getLogger(__name__)

_WEIGHTS_FILE = "model.safetensors"


class Standardise(nn.Module):
    """Scale RGB to about unit variance, centred on the median colour of preprocessed images.

    A convolution's zero padding then equals healthy fundus; ImageNet's mean would be a grey lesion.
    """

    centre: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.tensor(FUNDUS_COLOUR).view(3, 1, 1) / 255)

    def forward(self, image: Tensor) -> Tensor:
        return (image - self.centre) / 0.15


def load_imagenet_weights(name: str, source: bool | str) -> dict[str, Tensor]:
    """Read the state dict of `timm/<name>` from the Hugging Face hub (`True`) or a local file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from safetensors.torch import load_file

    repository = f"timm/{name}"
    with translate_weight_errors(name, source):
        is_file = isinstance(source, str)
        path = source if is_file else try_to_load_from_cache(repository, _WEIGHTS_FILE)
        if not isinstance(path, str):
            log.info("Downloading the pretrained encoder %s from huggingface.co, once", repository)
            path = hf_hub_download(repository, _WEIGHTS_FILE)
        return load_file(path)


def load_timm_weights(name: str, source: bool | str, **options: Any) -> dict[str, Tensor]:
    """Return the pretrained state dict of `timm.create_model(name, **options)`."""
    import timm

    overlay = {"file": source} if isinstance(source, str) else None
    with translate_weight_errors(name, source):
        model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)
    return dict(model.state_dict())


def load_matching_weights(module: nn.Module, weights: Mapping[str, Tensor], name: str) -> None:
    """Load a module's state from that of the whole network `name`, of which it is a part."""
    state = module.state_dict()
    require(
        all(key in weights and weights[key].shape == state[key].shape for key in state),
        f"model.pretrained: the file does not hold the weights of {name}",
    )
    module.load_state_dict({key: weights[key] for key in state})


@contextmanager
def translate_weight_errors(name: str, source: bool | str) -> Iterator[None]:
    """Turn a failure to download or read the weights of `name` into a `DrusenError`."""
    if isinstance(source, str):
        require(Path(source).is_file(), f"model.pretrained: there is no file {source}")
    try:
        yield
    except Exception as error:  # The libraries raise many types, and the remedy is the same.
        if isinstance(source, str):
            raise DrusenError(
                f"model.pretrained: {source} is not a safetensors file with the weights of {name} "
                f"({type(error).__name__})"
            ) from None
        raise DrusenError(
            f"could not download timm/{name} ({type(error).__name__}). Train with "
            f"model.pretrained=false, or with model.pretrained=FILE for its {_WEIGHTS_FILE}"
        ) from None
