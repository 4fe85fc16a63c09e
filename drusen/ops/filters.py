"""Image filters on `(B, C, H, W)` batches."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate, pad


def gaussian_blur(x: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian filter, truncated at 3 `sigma`, with replicate padding."""
    radius, channels = math.ceil(3 * sigma), x.shape[1]
    kernel = torch.arange(-radius, radius + 1, dtype=x.dtype, device=x.device)
    kernel = torch.softmax(-(kernel**2) / (2 * sigma**2), 0).expand(channels, 1, -1)
    x = pad(x, (radius,) * 4, mode="replicate")
    return conv2d(
        conv2d(x, kernel[:, :, None], groups=channels), kernel[..., None], groups=channels
    )


def compute_hessian_eigenvalues(x: Tensor) -> Tensor:
    """Compute the smaller, then the larger eigenvalue of each channel's Hessian."""
    padded = pad(x, (1, 1, 1, 1), mode="replicate")
    yy, xx = padded[..., 1:-1].diff(2, dim=2), padded[..., 1:-1, :].diff(2, dim=3)
    xy = (
        padded[..., 2:, 2:] + padded[..., :-2, :-2] - padded[..., 2:, :-2] - padded[..., :-2, 2:]
    ) / 4
    mean, half_gap = (xx + yy) / 2, torch.hypot((xx - yy) / 2, xy)
    return torch.cat([mean - half_gap, mean + half_gap], dim=1)


def median_blur(x: Tensor, size: int) -> Tensor:
    """Take the median of each `size`×`size` neighbourhood, with replicate padding."""
    windows = pad(x, (size // 2,) * 4, mode="replicate").unfold(2, size, 1).unfold(3, size, 1)
    return windows.flatten(4).median(4).values


def compute_local_contrast(image: Tensor, cell_size: int, cell_count: int = 9) -> Tensor:
    """Compute the Weber contrast against the local median, which is invariant to illumination.

    The median is over `cell_count`×`cell_count` cells, each the mean of `cell_size`² pixels.
    """
    height, width = image.shape[2:]
    coarse = median_blur(avg_pool2d(image, cell_size, ceil_mode=True), cell_count)
    illumination: Tensor = interpolate(
        gaussian_blur(coarse, 1), scale_factor=cell_size, mode="bilinear"
    )
    illumination = illumination[..., :height, :width]
    return (image - illumination) / (illumination.mean(1, keepdim=True) + 0.1)


def denoise_total_variation(x: Tensor, weight: Tensor, steps: int = 20) -> Tensor:
    """Minimise `‖u - x‖²/2 + weight·TV(u)` by Chambolle's projection, with a weight per channel.

    This removes blobs according to their size and contrast, and preserves edges.
    """
    u, right, down = x, torch.zeros_like(x[..., 1:]), torch.zeros_like(x[..., 1:, :])
    rate = 0.25 / weight.view(-1, 1, 1)
    for _ in range(steps):
        dx, dy = u.diff(dim=3), u.diff(dim=2)
        norm = pad(dx.square(), (0, 1)).add_(pad(dy.square(), (0, 0, 0, 1)))
        damping = norm.sqrt_().mul_(rate).add_(1)
        right.add_(dx, alpha=0.25).div_(damping[..., :-1])
        down.add_(dy, alpha=0.25).div_(damping[..., :-1, :])
        u = x + pad(right, (1, 1)).diff(dim=3) + pad(down, (0, 0, 1, 1)).diff(dim=2)
    return u
