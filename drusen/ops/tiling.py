"""Tiled inference: apply a function of `(B, C, H, W)` batches to an image of any size."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad


def sliding_window_inference(
    function: Callable[[Tensor], Tensor],
    image: Tensor,
    tile_size: int,
    margin: int,
    output_stride: int = 1,
) -> Tensor:
    """Apply a convolutional function tile by tile, with the same result as on the whole image.

    Args:
        function: Preserves height and width, and has a receptive radius of at most `margin`.
        image: `(B, C, H, W)`.
        tile_size: The largest height and width that one call contributes to the result.
        margin: The context around each tile, in pixels.
        output_stride: The function's total stride. Tile offsets and sizes are multiples of it.
    """
    height, width = image.shape[2:]
    tile_size, margin = (
        -(-length // output_stride) * output_stride for length in (tile_size, margin)
    )
    image = pad(image, (0, -width % output_stride, 0, -height % output_stride), mode="replicate")
    rows = []
    for y in range(0, height, tile_size):
        row = []
        for x in range(0, width, tile_size):
            top, left = max(y - margin, 0), max(x - margin, 0)
            result = function(
                image[..., top : y + tile_size + margin, left : x + tile_size + margin]
            )
            row.append(result[..., y - top : y - top + tile_size, x - left : x - left + tile_size])
        rows.append(torch.cat(row, dim=3))
    return torch.cat(rows, dim=2)[..., :height, :width]


def predict_windows(
    function: Callable[[Tensor], Tensor],
    image: Tensor,
    size: int,
    stride: int,
    batch_size: int = 32,
) -> Tensor:
    """Apply a function to each window of a `(1, C, H, W)` image, and average the overlaps."""
    height, width = image.shape[2:]
    bottom_padding, right_padding = (max(size - n, (size - n) % stride) for n in (height, width))
    image = pad(image, (0, right_padding, 0, bottom_padding), mode="replicate")
    starts = (range(0, n - size + 1, stride) for n in image.shape[2:])
    windows = [(..., slice(y, y + size), slice(x, x + size)) for y, x in itertools.product(*starts)]
    total = image.new_zeros(())
    count = torch.zeros_like(image[:, :1])
    for start in range(0, len(windows), batch_size):
        batch = windows[start : start + batch_size]
        results = function(torch.cat([image[window] for window in batch]))
        if not start:
            total = image.new_zeros(1, results.shape[1], *image.shape[2:])
        for window, result in zip(batch, results, strict=True):
            total[window] += result
            count[window] += 1
    return (total / count)[..., :height, :width]
