"""From pixel features to edge weights, and from edge weights to the walk's transition matrix.

On a 4-connected grid the sparse matrix W is two channels, `(B, 2, H, W)`: each pixel's edge to the
right and its edge downwards. Edges that would leave the grid are ignored.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


class Affinity(nn.Module):
    """Learned edge weights: a 1×1 convolution over each neighbouring pair, then exp.

    A pair is described by `[|fi - fj|; fi + fj]`. With the plain concatenation `[fi; fj]`, fi would
    cancel in the row normalisation, and the weights could not respond to an image edge.

    Args:
        features: The number of input channels.
        bound: The exponent is in `[-bound, bound]`.
        threshold: Smaller weights are set to 0.
    """

    def __init__(self, features: int, bound: float, threshold: float = 0.0) -> None:
        super().__init__()
        self.bound, self.threshold = bound, threshold
        # Initialised to exp(-mean|fi - fj|): an edge-stopping diffusion.
        self.difference = nn.Parameter(torch.full((features, 1, 1), -1 / features))
        self.sum = nn.Parameter(torch.zeros(features, 1, 1))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        """Compute float32 weights `(B, 2, H, W)` from features `(B, F, H, W)`."""
        features = features.float()
        unary = (features * self.sum).sum(1) + self.bias / 2
        right = (
            (features.diff(dim=3).abs() * self.difference).sum(1) + unary[..., 1:] + unary[..., :-1]
        )
        down = (features.diff(dim=2).abs() * self.difference).sum(1) + unary[:, 1:] + unary[:, :-1]
        exponent = torch.stack([pad(right, (0, 1)), pad(down, (0, 0, 0, 1))], dim=1)
        weights = torch.exp(self.bound * torch.tanh(exponent / self.bound))
        return weights * (weights >= self.threshold) if self.threshold else weights


class Transition:
    """The transition matrix T: the row-normalised weights. An isolated pixel has a self-loop.

    Pixels are indexed in row-major order, so T has four diagonals, at `offsets`.

    Attributes:
        diagonals: `(4, B, 1, H·W)`: T[i, i + offset] for each offset.
        degree: `(B, 1, H·W)`: the row sums of W.
    """

    def __init__(self, weights: Tensor) -> None:
        if weights.ndim != 4 or weights.shape[1] != 2:
            raise ValueError(f"weights must have shape (B, 2, H, W), got {tuple(weights.shape)}")
        height, width = weights.shape[2:]
        horizontal, vertical = weights[:, :1, :, :-1], weights[:, 1:, :-1]
        edges = weights.new_zeros(4, len(weights), 1, height, width)
        edges[0, ..., :-1], edges[1, ..., 1:] = horizontal, horizontal
        edges[2, ..., :-1, :], edges[3, ..., 1:, :] = vertical, vertical
        edges = edges.flatten(3)
        self.offsets = (1, -1, width, -width)
        self.degree = edges.sum(0)
        self.isolated = self.degree == 0
        self.diagonals = edges / (self.degree + self.isolated)

    def __matmul__(self, x: Tensor) -> Tensor:
        """Take one step of the walk, T·x, for x of shape `(B, C, H, W)`."""
        flat = x.flatten(2)
        result = flat * self.isolated
        for diagonal, offset in zip(self.diagonals, self.offsets, strict=True):
            result = result + diagonal * flat.roll(-offset, 2)  # Wrapped entries have weight 0.
        return result.view_as(x)

    def to_sparse(self) -> Tensor:
        """Convert T to a sparse COO tensor `(B, H·W, H·W)`."""
        values = torch.cat([self.diagonals, self.isolated[None]])[:, :, 0]
        diagonal, batch, row = values.nonzero(as_tuple=True)
        column = row + row.new_tensor([*self.offsets, 0])[diagonal]
        _, batch_size, pixel_count = values.shape
        return torch.sparse_coo_tensor(
            torch.stack([batch, row, column]),
            values[diagonal, batch, row],
            (batch_size, pixel_count, pixel_count),
            check_invariants=True,
        ).coalesce()
