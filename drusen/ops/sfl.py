"""The eigen-solver of supervised feature learning (Ren et al. 2018).

Orthonormal U and V maximise `mean ‖UᵀSᵢV‖² - γ Σ Mᵢⱼ ‖Uᵀ(Sᵢ - Sⱼ)V‖²` over patches S of r×c pixels.
Both terms are quadratic in the patch, so two rc×rc moment matrices are sufficient statistics, for
every iteration and for any ranks and γ: the data moment and the graph moment.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv2d, embedding_bag
from torch.nn.grad import conv2d_weight

from drusen.ops.precision import use_full_precision

_PARTITION_SIZE = 32768  # The most patches in one exact nearest-neighbour search.
# Queries whose distances are in memory at once: a block fits a CPU's cache, or saturates a GPU.
_CPU_QUERY_COUNT, _GPU_QUERY_COUNT = 256, 4096


class Graph(NamedTuple):
    """Patch i has edges to `neighbours[i]` with `weights[i]`; both are `(n, k)`.

    As a matrix W, this represents the symmetric M = (W + Wᵀ) / 2.
    """

    neighbours: Tensor
    weights: Tensor


class Projections(NamedTuple):
    """A batch of solutions.

    Attributes:
        u: `(B, r, r)`, with zeros in the columns past each member's rank.
        v: `(B, c, c)`, likewise.
        ranks: `(B, 2)`.
        objective: `(B, rounds)`.
    """

    u: Tensor
    v: Tensor
    ranks: Tensor
    objective: Tensor


def build_neighbour_graph(
    patches: Tensor, labels: Tensor, k: int, heat: float, partition_size: int = _PARTITION_SIZE
) -> Graph:
    """Build the symmetric k-nearest-neighbour graph, weighted by a heat kernel on the labels.

    The search is exact up to `partition_size` patches. More are split into interleaved partitions
    of at most that size, so that the time grows linearly.
    """
    flat = patches.flatten(1)
    indices = torch.arange(len(patches), device=patches.device)
    neighbours = indices.new_empty(len(indices), k)
    step = math.ceil(len(indices) / partition_size)
    for start in range(step):
        neighbours[start::step] = _find_nearest(flat[start::step], None, k) * step + start
    kernel = torch.exp((labels[neighbours] != labels[:, None]).to(flat.dtype) / -heat)
    # An edge that is not mutual is listed once, so it has the weight of both directions.
    is_mutual = (neighbours[neighbours] == indices[:, None, None]).any(2)
    return Graph(neighbours, torch.where(is_mutual, kernel, 2 * kernel))


def build_between_class_graph(patches: Tensor, labels: Tensor, k: int) -> Graph:
    """Join each patch to its k nearest in one partition of the other class, with weight 1."""
    flat = patches.flatten(1)
    neighbours = labels.new_empty(len(flat), k, dtype=torch.long)
    for in_class in labels, ~labels:
        others = (~in_class).nonzero()[:, 0]
        others = others[:: math.ceil(len(others) / _PARTITION_SIZE)]
        neighbours[in_class] = others[_find_nearest(flat[in_class], flat[others], k)]
    return Graph(neighbours, flat.new_ones(neighbours.shape))


def compute_moments(patches: Tensor, graphs: Sequence[Graph] = ()) -> list[Tensor]:
    """Compute the mean `s·sᵀ` of flattened patches, then each graph's `Σ Mᵢⱼ (sᵢ - sⱼ)(sᵢ - sⱼ)ᵀ`.

    A graph's moment is `2·SᵀLS`, with L its Laplacian: no n×n matrix is formed.
    """
    flat = patches.flatten(1)
    mean = flat.mean(0)
    flat = flat - mean  # Avoids cancellation in float32.
    covariance = _multiply_transposed(flat, flat) / len(flat)
    moments = [covariance + torch.outer(mean.double(), mean.double())]
    indices = torch.arange(len(flat), device=flat.device)[:, None]
    for neighbours, weights in graphs:
        degree = weights.sum(1).index_add_(0, neighbours.flatten(), weights.flatten())
        # The sparse rows of D - 2W, whose symmetric part is 2L; embedding_bag multiplies by them.
        columns = torch.cat([indices, neighbours], 1)
        values = torch.cat([degree[:, None], -2 * weights], 1)
        product = embedding_bag(columns, flat, mode="sum", per_sample_weights=values)
        moment = _multiply_transposed(flat, product)
        moments.append((moment + moment.T) / 2)
    return moments


def compute_label_moment(patches: Tensor, labels: Tensor) -> tuple[Tensor, int]:
    """Compute the moment of the graph of all same-label pairs, in closed form, and its ΣM."""
    classes = [patches[in_class].flatten(1) for in_class in (labels, ~labels)]
    positive, negative = (
        2 * len(flat) ** 2 * compute_moments(flat - flat.mean(0))[0] for flat in classes
    )
    return positive + negative, sum(len(flat) * (len(flat) - 1) for flat in classes)


def solve_projections(
    data_moment: Tensor,
    graph_moment: Tensor,
    row_count: int,
    ranks: Tensor,
    gamma: Tensor | float,
    rounds: int = 6,
) -> Projections:
    """Alternate eigen-decompositions from U = (I, 0)ᵀ, for a batch of ranks and γ.

    Args:
        data_moment: The first term's moment, `(rc, rc)`.
        graph_moment: The second term's.
        row_count: r.
        ranks: `(B, 2)`: the column counts of U and of V.
        gamma: `(B,)`, or one value for the whole batch.
        rounds: Each round solves for V, then for U.
    """
    device = data_moment.device
    column_count = len(data_moment) // row_count
    # Reordered so that the contraction with UUᵀ or with VVᵀ is one matrix product.
    terms = torch.stack([data_moment, -graph_moment]).double()
    terms = terms.view(2, row_count, column_count, row_count, column_count)
    terms = terms.transpose(2, 3).reshape(2, row_count**2, column_count**2)
    gamma = torch.as_tensor(gamma, dtype=torch.float64, device=device).expand(len(ranks))
    term_weights = torch.stack([torch.ones_like(gamma), gamma])[..., None]

    def solve_factor(fixed: Tensor, terms: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
        size = math.isqrt(terms.shape[2])
        matrix = (term_weights * ((fixed @ fixed.mT).flatten(1) @ terms)).sum(0)
        # The matrix is indefinite, so eigenvalues are ranked by signed value, not by magnitude.
        values, vectors = torch.linalg.eigh(matrix.view(-1, size, size))
        is_kept = torch.arange(size, device=device) < rank[:, None]
        vectors = vectors.flip(2)
        # A sign convention makes the filters the same on every device.
        signs = vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()
        return vectors * signs * is_kept[:, None], (values.flip(1) * is_kept).sum(1)

    ranks = ranks.to(device)
    u = torch.diag_embed(torch.arange(row_count, device=device) < ranks[:, :1]).to(terms)
    objective = []
    for _ in range(rounds):
        v, _ = solve_factor(u, terms, ranks[:, 1])
        u, value = solve_factor(v, terms.mT, ranks[:, 0])
        objective.append(value)
    return Projections(u, v, ranks, torch.stack(objective, dim=1))


def project_patches(patches: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Compute `UᵀSV`, flattened, for patches `(n, r, c)`."""
    return patches.flatten(1) @ torch.einsum("rm,cn->rcmn", u, v).flatten(2).flatten(0, 1)


def project_image(image: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Compute `UᵀSV` for every k×k patch of `(B, C, H, W)`, as `(B, H - k + 1, W - k + 1, m·n)`.

    A patch S stacks its channels' rows, so U is `(C·k, m)` and V is `(k, n)`.
    """
    batch_size, channel_count = image.shape[:2]
    patch_size, v_rank = v.shape
    horizontal = conv2d(image.flatten(0, 1)[:, None], v.T[:, None, None])
    horizontal = horizontal.unflatten(0, (batch_size, channel_count)).transpose(1, 2).flatten(0, 1)
    features = conv2d(horizontal, u.T.reshape(-1, channel_count, patch_size, 1))
    features = features.reshape(batch_size, v_rank, *features.shape[1:])
    return features.permute(0, 3, 4, 2, 1).flatten(3)


def _find_nearest(queries: Tensor, keys: Tensor | None, k: int) -> Tensor:
    """Find the indices `(n, k)` of each query's nearest keys; without keys, of other queries."""
    candidates = queries if keys is None else keys
    centre = candidates.mean(0)
    candidates = candidates - centre
    half_squared_norms = candidates.square().sum(1) / 2
    block_size = _CPU_QUERY_COUNT if queries.is_cpu else _GPU_QUERY_COUNT
    nearest = []
    for start in range(0, len(queries), block_size):
        block = queries[start : start + block_size] - centre
        # query·key - ‖key‖²/2 is highest for the nearest key.
        similarity = torch.addmm(half_squared_norms, block, candidates.T, beta=-1)
        if keys is None:
            similarity.diagonal(start).fill_(-torch.inf)
        nearest.append(similarity.topk(k, sorted=False).indices)
    return torch.cat(nearest)


def _multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Compute `leftᵀ·right` as a 1×1 convolution's weight gradient: twice as fast on AMD CPUs."""
    left, right = (rows[None, None].permute(0, 3, 1, 2) for rows in (left, right))
    with use_full_precision(left.device):
        product: Tensor = conv2d_weight(right, (left.shape[1], right.shape[1], 1, 1), left)
    return product.flatten(1).double()
