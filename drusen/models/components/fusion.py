"""Folds batch normalisation into the convolutions before it, for inference."""

import copy
from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fuse_batch_norms[Module: nn.Module](model: Module) -> Module:
    """Return a copy of `model`, which is in evaluation mode, without its batch normalisation.

    Each `BatchNorm2d` must take the output of the `Conv2d` that is registered just before it, and
    be its only consumer. That holds for the ResNet-18 encoder, the decoder and the locator.
    """
    fused = copy.deepcopy(model)
    for parent in list(fused.modules()):
        for (name, layer), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, name, fuse_conv_bn_eval(layer, norm))
                setattr(parent, norm_name, nn.Identity())
    return fused
