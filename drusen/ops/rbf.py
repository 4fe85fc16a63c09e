"""Sums of Gaussian kernels: the decision function of an RBF support vector machine."""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from drusen.ops.precision import use_full_precision

# The shape (rows, centres) of a block of kernel values: it fits a CPU's cache, or saturates a GPU.
_CPU_BLOCK, _GPU_BLOCK = (4096, 512), (32768, 4096)


def compute_rbf_decision(x: Tensor, centres: Tensor, coefficients: Tensor) -> Tensor:
    """Compute `Σ coefficient · exp(-‖x - centre‖²)` for each row of `x`."""
    # Expanding the square loses precision unless the features are centred.
    mean = centres.mean(0)
    feature_count = x.shape[1]
    centres = centres - mean
    # The exponent, to base 2, is one product: of [x, 1, ‖x‖²] and [2·centre, -‖centre‖², -1].
    squared_norms = centres.square().sum(1, keepdim=True)
    keys = (1 / math.log(2)) * torch.cat(
        [2 * centres, -squared_norms, -torch.ones_like(squared_norms)], dim=1
    )
    # Zero padding aligns both operands to whole vector registers.
    feature_padding, key_padding = -(feature_count + 2) % 16, -len(keys) % 64
    rows, columns = _CPU_BLOCK if x.is_cpu else _GPU_BLOCK
    filters = pad(keys, (0, feature_padding, 0, key_padding))[..., None, None].split(columns)
    weights = pad(coefficients, (0, key_padding)).split(columns)
    result = x.new_zeros(len(x))
    with use_full_precision(x.device):
        for start in range(0, len(x), rows):
            queries = pad(x[start : start + rows] - mean, (0, 2 + feature_padding))
            queries[:, feature_count + 1] = queries.square().sum(1)
            queries[:, feature_count] = 1
            # As a 1×1 convolution: on AMD processors, torch's mm runs at half its speed.
            block = queries[None, None].permute(0, 3, 1, 2)
            for kernel, weight in zip(filters, weights, strict=True):
                # The clamp avoids denormal numbers, which are very slow on a CPU.
                values = conv2d(block, kernel)[0, :, 0].T.clamp_(min=-60).exp2_()
                result[start : start + rows].addmv_(values, weight)
    return result
