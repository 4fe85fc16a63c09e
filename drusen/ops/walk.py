"""The random walk with restart, by Chebyshev iteration on the grid's four diagonals."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from drusen.ops.transition import Transition


def random_walk(
    seed: Tensor,
    weights: Tensor,
    alpha: float = 0.9,
    tolerance: float | None = None,
    degree_ratio: float | None = None,
) -> Tensor:
    """Solve `y = alpha·T·y + (1 - alpha)·seed`, where T is the row-normalised weights.

    The gradient is one more solve, so memory does not grow with the number of steps.

    Args:
        seed: `(B, C, H, W)`.
        weights: `(B, 2, H, W)`, at least 0: each pixel's edge to the right, and downwards.
        alpha: The probability that the walk continues, in [0, 1).
        tolerance: The maximum error, as a fraction of the seed's range. By default 1e-4, or
            1e-10 in float64.
        degree_ratio: A bound on the largest over the smallest non-zero row sum of the weights.
            With it, the weights are not validated and no tensor is read back to the host, so the
            walk compiles with `fullgraph=True`.

    Returns:
        y, in float64 if an input is, else in float32.
    """
    if not 0 <= alpha < 1:
        raise ValueError(f"alpha must be in [0, 1), got {alpha}")
    if seed.ndim != 4 or weights.shape != (len(seed), 2, *seed.shape[2:]):
        raise ValueError(
            "seed must have shape (B, C, H, W) and weights (B, 2, H, W), "
            f"got {tuple(seed.shape)} and {tuple(weights.shape)}"
        )
    is_double = torch.float64 in (seed.dtype, weights.dtype)
    dtype = torch.float64 if is_double else torch.float32
    tolerance = tolerance or (1e-10 if is_double else 1e-4)
    result: Tensor = _RandomWalk.apply(
        seed.to(dtype), weights.to(dtype), alpha, tolerance, degree_ratio
    )
    return result


def _compute_degree_ratio(weights: Tensor, transition: Transition) -> float:
    largest = transition.degree.max()
    smallest = torch.where(transition.isolated, largest, transition.degree).min()
    min_weight, min_degree, max_degree = torch.stack([weights.min(), smallest, largest]).tolist()
    if not (min_weight >= 0 and math.isfinite(max_degree)):
        raise ValueError(
            f"weights must be finite and at least 0, got a minimum of {min_weight} and a maximum "
            f"row sum of {max_degree}"
        )
    return float(max_degree / min_degree) if max_degree else 1.0


def _compute_step_count(alpha: float, tolerance: float, degree_ratio: float) -> int:
    # T is symmetric only after scaling by √degree, which can magnify the error by that much.
    reduction = max(math.sqrt(degree_ratio) / tolerance, 1)
    return math.ceil(math.acosh(reduction) / math.acosh(1 / alpha)) if alpha else 1


def _solve(
    diagonals: Tensor, width: int, rhs: Tensor, start: Tensor, alpha: float, steps: int
) -> Tensor:
    """Solve `x = A·x + rhs`, where A has T's sparsity and real eigenvalues within ±alpha.

    In red-black ordering each parity depends only on the other, so a step updates one of them, at
    half the cost (Golub and Varga's cyclic Chebyshev iteration).
    """
    height = rhs.shape[-1] // width
    stride = width + 1 - width % 2
    diagonals, rhs, start = (_split_red_black(x, width) for x in (diagonals, rhs, start))
    # Each parity is zero-padded, so that its neighbours are shifted views.
    x = pad(start, (stride, stride))
    cell_count = start.shape[-1]
    interior = x.narrow(-1, stride, cell_count)
    # In `Transition`'s order. The neighbour of pixel 2j + parity is at j + offset // 2 + parity.
    offsets = 1, -1, stride, -stride
    neighbours = [
        [x[1 - parity].narrow(-1, stride + offset // 2 + parity, cell_count) for offset in offsets]
        for parity in (0, 1)
    ]
    half_steps = [
        (interior[parity], rhs[parity], [*zip(diagonals[parity], neighbours[parity], strict=True)])
        for parity in (0, 1)
    ]
    update = torch.empty_like(rhs[0])
    omega = 1.0
    for step in range(steps + 1):
        iterate, constant, (first, *others) = half_steps[step % 2]
        torch.addcmul(constant, *first, out=update)
        for diagonal, neighbour in others:
            update.addcmul_(diagonal, neighbour)
        iterate.lerp_(update, omega)
        omega = 1 / (1 - alpha**2 * omega / (4 if step else 2))
    grid: Tensor = torch.stack([*interior], dim=-1).flatten(-2).unflatten(-1, (-1, stride))
    return grid[..., :height, :width].flatten(-2).contiguous()


def _split_red_black(pixels: Tensor, width: int) -> Tensor:
    """Reorder `(..., H·W)` as `(2, ..., n)`. Padded to an odd width, the parities alternate."""
    grid: Tensor = pixels.unflatten(-1, (-1, width))
    grid = pad(grid, (0, 1 - width % 2, 0, grid.shape[-2] % 2))
    return torch.unflatten(grid.flatten(-2), -1, (-1, 2)).movedim(-1, 0).contiguous()


class _RandomWalk(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, seed: Tensor, weights: Tensor, alpha: float, tolerance: float, ratio: float | None
    ) -> Tensor:
        transition = Transition(weights)
        steps = _compute_step_count(
            alpha, tolerance, ratio or _compute_degree_ratio(weights, transition)
        )
        diagonals = transition.diagonals.mul_(alpha)
        # An isolated pixel restarts with probability 1, which is equivalent to its self-loop.
        restart = torch.full_like(transition.degree, 1 - alpha).masked_fill_(transition.isolated, 1)
        start = seed.flatten(2).contiguous()
        y = _solve(diagonals, seed.shape[-1], start * restart, start, alpha, steps)
        y = y.view(seed.shape)
        ctx.save_for_backward(seed, y, diagonals, transition.degree, restart)
        ctx.settings = transition.offsets, alpha, steps
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        seed, y, diagonals, degree, restart = ctx.saved_tensors
        offsets, alpha, steps = ctx.settings
        opposite = diagonals[1], diagonals[0], diagonals[3], diagonals[2]
        transposed = torch.stack([d.roll(-o, -1) for d, o in zip(opposite, offsets, strict=True)])
        grad = grad.flatten(2).contiguous()
        adjoint = _solve(transposed, seed.shape[-1], grad, grad / restart, alpha, steps)
        grad_seed = (adjoint * restart).view(seed.shape)
        if not ctx.needs_input_grad[1]:
            return grad_seed, None, None, None, None

        # For an edge (i, j), d(T·y)[i] / dw = (y[j] - (T·y)[i]) / degree[i], and likewise for j.
        scaled_adjoint = torch.where(degree > 0, adjoint / degree, 0).view(seed.shape)
        scaled_y = alpha * y
        scaled_mean = y - (1 - alpha) * seed  # Equals alpha·T·y.
        grad_weights = y.new_zeros(len(y), 2, *y.shape[2:])
        for channel, (i, j) in enumerate(_EDGE_ENDPOINTS):
            edge_gradient = scaled_adjoint[i] * (scaled_y[j] - scaled_mean[i]) + scaled_adjoint[
                j
            ] * (scaled_y[i] - scaled_mean[j])
            grad_weights[:, channel][i] = edge_gradient.sum(1)
        return grad_seed, grad_weights, None, None, None


_ALL, _HEAD, _TAIL = slice(None), slice(None, -1), slice(1, None)
_EDGE_ENDPOINTS = ((..., _ALL, _HEAD), (..., _ALL, _TAIL)), ((..., _HEAD, _ALL), (..., _TAIL, _ALL))
