"""Augmentation of whole-image batches, on the device that trains.

Images are `(B, 3, H, W)` from 0 to 1 and masks `(B, 1, H, W)`. Lengths are in working pixels.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import (
    affine_grid,
    avg_pool2d,
    conv2d,
    grid_sample,
    interpolate,
    max_pool2d,
    pad,
)

from drusen.preprocessing.illumination import FUNDUS_COLOUR

_ZOOM_RANGE = 0.72, 1.9  # A 45° image then looks like one of 62° to 24°.
_MAX_STRETCH = 1.2
_MIN_LESION_PX = 30
# Beyond these, a degraded image no longer has the quality grade of its original.
_MILD_BLUR_SIGMA = 1.4
_MILD_HAZE_OPACITY = 0.3
_RGB_TO_YCBCR = (0.299, 0.587, 0.114), (-0.1687, -0.3313, 0.5), (0.5, -0.4187, -0.0813)


def augment_batch(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Augment a batch of `ImageBatchDataset`, and update its labels to what is still true.

    Returns:
        `image`; `clean_image`, the same before degradation; `mask`; `fov_mask`; `labels`;
        `has_mask`; and `is_synthetic`, for images whose drusen were painted or transplanted.
    """
    original_mask = batch["mask"][:, None] / 255
    image = batch["image"].permute(0, 3, 1, 2).contiguous() / 255
    image, mask, fov_mask = warp_batch(image, original_mask, batch["fov_mask"][:, None])
    is_donor = (mask.sum((1, 2, 3)) > _MIN_LESION_PX) & ~batch["is_simulated"]
    donors = (is_donor + torch.rand(len(image), len(image), device=image.device)).argmax(1)
    is_host = batch["is_host"] & is_donor[donors]
    transplanted_image, transplanted_mask = transplant_lesions(image, mask, fov_mask, donors)
    image = torch.where(is_host.view(-1, 1, 1, 1), transplanted_image, image)
    mask = torch.where(is_host.view(-1, 1, 1, 1), transplanted_mask, mask)
    degraded_image, is_mild = degrade_batch(image, fov_mask)

    is_synthetic = is_host | batch["is_simulated"]
    drusen, other_lesion, ungradable = batch["labels"].unbind(1)
    # Where the crop left none of a mask's lesions, the label is no longer known.
    follows_mask = is_synthetic | (batch["has_mask"] & (drusen == 1))
    visible_label = torch.where(mask.sum((1, 2, 3)) > _MIN_LESION_PX, 1, torch.nan)
    drusen = torch.where(follows_mask, visible_label, drusen)
    ungradable = torch.where(is_mild | (ungradable == 1), ungradable, torch.nan)
    return {
        "image": degraded_image,
        "clean_image": fill_background(image, fov_mask),
        "mask": mask,
        "fov_mask": fov_mask,
        "labels": torch.stack([drusen, other_lesion, ungradable], dim=1),
        "has_mask": batch["has_mask"],
        "is_synthetic": is_synthetic,
    }


def warp_batch(image: Tensor, mask: Tensor, fov_mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate, mirror, stretch, zoom and shift each square image, as another camera would.

    A magnified image is cut to a round field of view again.
    """
    batch_size, _, size, _ = image.shape
    angle = _draw_uniform(image, -math.pi, math.pi).flatten()
    is_zoomed = _draw_bernoulli(image, 0.55)
    log_zoom = _draw_uniform(image, *map(math.log, _ZOOM_RANGE))
    zoom = torch.where(is_zoomed, log_zoom, _draw_normal(image, 0.05)).exp().flatten()
    stretch = (_MAX_STRETCH ** _draw_uniform(image, -0.5, 0.5)).flatten()
    mirror = torch.where(_draw_bernoulli(image, 0.5), -1, 1).flatten()
    scale = torch.stack([mirror * stretch, 1 / stretch], dim=1) / zoom[:, None]
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1)
    max_shift = 0.5 * (1 - 1 / zoom).clamp(min=0) + 0.03
    shift = (2 * torch.rand_like(scale) - 1) * max_shift[:, None]
    matrix = torch.cat([rotation.view(-1, 2, 2) * scale[:, None], shift[..., None]], dim=2)
    grid = affine_grid(matrix, [batch_size, 1, size, size], align_corners=False)
    colour = _get_fundus_colour(image)
    # Bilinear sampling would blur every training image, and no image at inference.
    warped = grid_sample(image - colour, grid, mode="bicubic", align_corners=False) + colour
    masks = grid_sample(torch.cat([mask, fov_mask.float()], dim=1), grid, align_corners=False)
    fov_mask = (masks[:, 1:] > 0.5) & (_compute_distance(image, 0, 0) < 1)
    return warped, masks[:, :1] * fov_mask, fov_mask


def transplant_lesions(
    image: Tensor, mask: Tensor, fov_mask: Tensor, donors: Tensor
) -> tuple[Tensor, Tensor]:
    """Add the lesions of image `donors[i]` to image `i`; return the images and the added masks.

    This shows real drusen under cameras, and beside diseases, for which no positive is labelled.
    A lesion is its excess over the inpainted background, scaled by the host's local brightness.
    """
    support = max_pool2d(mask, 5, 1, 2)
    background = _inpaint(image, fov_mask * (1 - max_pool2d(support, 5, 1, 2)))
    excess = (image - background) / (background[:, 1:2] + 0.05)
    excess = excess * (excess[:, 1:2] > 0) * avg_pool2d(support, 3, 1, 1)
    # Vessels, the optic disc and deep shadow hide drusen.
    green = background[:, 1:2]
    relative_green = green / _get_fundus_colour(image)[:, 1:2]
    visibility = (
        ((image[:, 1:2] / (green + 0.01) - 0.78) / 0.12).clamp(0, 1)
        * ((1.75 - relative_green) / 0.15).clamp(0, 1)
        * ((relative_green - 0.35) / 0.15).clamp(0, 1)
        * fov_mask
    )
    gain = _draw_uniform(image, 0.8, 1.3) * visibility * (green + 0.05)
    return image + gain * excess[donors], mask[donors] * (visibility > 0.55)


def degrade_batch(image: Tensor, fov_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Apply another camera's colour, optics, noise and compression.

    Returns:
        The images, and whether each `(B,)` is still of about its original quality.
    """
    image = _jitter_colour(image)
    opacity = _draw_bernoulli(image, 0.3) * _draw_uniform(image, 0, 0.5)
    image = _add_flare(_add_haze(image, opacity))
    sigma = _draw_uniform(image, 0.4, 2.0)
    is_blurred = _draw_bernoulli(image, 0.35)
    sharpening = _draw_bernoulli(image, 0.35) * _draw_uniform(image, 0.3, 1.5)
    image = image.lerp(_blur(image, sigma, radius=5), torch.where(is_blurred, 1, -sharpening))
    noise = torch.randn_like(image[:, :1]) + 0.5 * torch.randn_like(image)
    image = image + noise * _draw_bernoulli(image, 0.35) * _draw_uniform(image, 0, 0.018)
    compressed = compress_jpeg(image, _draw_uniform(image, 0.1, 1.0))
    image = torch.where(_draw_bernoulli(image, 0.45), compressed, image)
    is_mild = (is_blurred * sigma < _MILD_BLUR_SIGMA) & (opacity < _MILD_HAZE_OPACITY)
    return fill_background(image, fov_mask), is_mild.flatten()


def fill_background(image: Tensor, fov_mask: Tensor) -> Tensor:
    """Clip to [0, 1], and fill the pixels outside `fov_mask` as preprocessing does."""
    filled = torch.where(fov_mask, image.clamp(0, 1), _get_fundus_colour(image))
    return filled.contiguous(memory_format=torch.channels_last)


def compress_jpeg(image: Tensor, strength: Tensor) -> Tensor:
    """Quantise 8×8 DCT blocks, with 4:2:0 chroma. Height and width must be multiples of 16.

    A `strength` `(B, 1, 1, 1)` of 1 approximates JPEG quality 50, and 0.5 quality 75.
    """
    to_ycbcr = image.new_tensor(_RGB_TO_YCBCR)
    index = torch.arange(8, device=image.device)
    basis = torch.cos((index + 0.5) * index[:, None] * math.pi / 8) / 2
    basis = torch.where(index[:, None] == 0, math.sqrt(1 / 8), basis)
    frequency = index + index[:, None]

    def quantise(channels: Tensor, steps: Tensor) -> Tensor:
        blocks = channels.unflatten(3, (-1, 8)).unflatten(2, (-1, 8))
        steps = (strength[..., None, None] * steps[:, None] / 255).clamp(min=1 / 255)
        coefficients = torch.einsum("ui,bcyixj,vj->bcyuxv", basis, blocks, basis)
        coefficients = (coefficients / steps).round() * steps
        blocks = torch.einsum("ui,bcyuxv,vj->bcyixj", basis, coefficients, basis)
        return blocks.reshape(channels.shape)

    ycbcr = torch.einsum("oc,bchw->bohw", to_ycbcr, image)
    luma = quantise(ycbcr[:, :1], (11 + 1.1 * frequency**2).clamp(max=105))
    chroma = quantise(avg_pool2d(ycbcr[:, 1:], 2), (17 + 3.0 * frequency**2).clamp(max=99))
    ycbcr = torch.cat([luma, interpolate(chroma, scale_factor=2, mode="bilinear")], dim=1)
    return torch.einsum("oc,bchw->bohw", torch.linalg.inv_ex(to_ycbcr)[0], ycbcr)


def _jitter_colour(image: Tensor) -> Tensor:
    """Gamma, a bias field, contrast and channel mixing, all about the standard fundus colour."""
    colour = _get_fundus_colour(image)
    image = colour * (image.clamp(min=1e-3) / colour) ** _draw_normal(image, 0.15).exp()
    image = image * (0.1 * _draw_field(image, 4)).exp()
    channel_gain = (_draw_normal(image, 0.2) + _draw_normal(image, 0.13, channels=3)).exp()
    mixing = channel_gain.flatten(1).diag_embed() + _draw_normal(image, 0.05, 9).view(-1, 3, 3)
    offset = colour * _draw_normal(image, 0.07).exp() + _draw_normal(image, 0.02, channels=3)
    return torch.einsum("boc,bchw->bohw", mixing, image - colour) + offset


def _add_haze(image: Tensor, opacity: Tensor) -> Tensor:
    veil = _get_fundus_colour(image) + _draw_uniform(image, 0, 0.15)
    return image.lerp(veil, (opacity * (1 + 0.35 * _draw_field(image, 5))).clamp(0, 0.8))


def _add_flare(image: Tensor) -> Tensor:
    """A bright crescent at the rim, and a broad reflection anywhere."""
    distance = _compute_distance(image, _draw_normal(image, 0.12), _draw_normal(image, 0.12))
    crescent = ((distance - 1) / _draw_uniform(image, 0.03, 0.15)).sigmoid()
    distance = _compute_distance(image, _draw_normal(image, 0.35), _draw_normal(image, 0.35))
    reflection = (-((distance / _draw_uniform(image, 0.08, 0.4)) ** 2)).exp()
    light = (
        _draw_bernoulli(image, 0.15) * _draw_uniform(image, 0.1, 0.6) * crescent
        + _draw_bernoulli(image, 0.15) * _draw_uniform(image, 0.03, 0.2) * reflection
    )
    return image + light * (1 + _draw_normal(image, 0.2, channels=3))


def _inpaint(image: Tensor, weight: Tensor) -> Tensor:
    """The local mean of the pixels that have `weight`, from the finest scale that has any."""
    weighted = avg_pool2d(torch.cat([image * weight, weight], dim=1), 4)
    sigma = torch.ones_like(image[:, :1, :1, :1])
    total = _blur(weighted, 1.5 * sigma, radius=4) + 0.02 * _blur(weighted, 8 * sigma, radius=20)
    total = total + 1e-4 * weighted.mean((2, 3), keepdim=True)
    return interpolate(total[:, :3] / (total[:, 3:] + 1e-9), image.shape[2:], mode="bilinear")


def _blur(image: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """A Gaussian blur with its own `sigma` for each image."""
    offsets = torch.arange(-radius, radius + 1, device=image.device)
    kernels = (-0.5 * (offsets / sigma) ** 2).softmax(-1).repeat_interleave(image.shape[1], dim=0)
    channels = pad(image.reshape(1, -1, *image.shape[2:]), [radius] * 4, mode="replicate")
    channels = conv2d(channels, kernels, groups=len(kernels))
    return conv2d(channels, kernels.mT, groups=len(kernels)).view(image.shape)


def _compute_distance(image: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    """Each pixel's distance from (x, y), in coordinates that run from -1 to 1."""
    axis = torch.linspace(-1, 1, image.shape[3], device=image.device)
    return ((axis - x) ** 2 + (axis[:, None] - y) ** 2).sqrt()


def _get_fundus_colour(image: Tensor) -> Tensor:
    return torch.cat([image.new_full((1, 1, 1, 1), level / 255) for level in FUNDUS_COLOUR], dim=1)


def _draw_field(image: Tensor, cell_count: int) -> Tensor:
    cells = torch.randn(len(image), 1, cell_count, cell_count, device=image.device)
    coarse = interpolate(cells, 8 * cell_count, mode="bicubic")
    return interpolate(coarse, image.shape[2:], mode="bilinear")


def _draw_uniform(image: Tensor, low: float, high: float) -> Tensor:
    return image.new_empty(len(image), 1, 1, 1).uniform_(low, high)


def _draw_normal(image: Tensor, std: float, channels: int = 1) -> Tensor:
    return image.new_empty(len(image), channels, 1, 1).normal_(0, std)


def _draw_bernoulli(image: Tensor, probability: float) -> Tensor:
    return _draw_uniform(image, 0, 1) < probability
