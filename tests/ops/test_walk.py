import numpy as np
import pytest
import scipy.sparse as sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import spsolve

from drusen.ops import Affinity, Transition, random_walk
from tests.support import DEVICES


def build_scipy_transition(weights):
    _, height, width = weights.shape
    index = np.arange(height * width).reshape(height, width)
    starts = np.r_[index[:, :-1].ravel(), index[:-1].ravel()]
    ends = np.r_[index[:, 1:].ravel(), index[1:].ravel()]
    values = np.r_[weights[0, :, :-1].ravel(), weights[1, :-1].ravel()].astype(float)
    w = sparse.coo_array((values, (starts, ends)), shape=(index.size, index.size))
    w = w + w.T
    w = w + sparse.diags_array((w.sum(1) == 0).astype(float))
    return sparse.diags_array(1 / w.sum(1)) @ w


def solve_with_scipy(seed, weights, alpha):
    t = build_scipy_transition(weights.numpy())
    system = (sparse.eye_array(t.shape[0]) - alpha * t).tocsc()
    return np.stack([spsolve(system, (1 - alpha) * s.ravel()) for s in seed.double().numpy()])


def make_weights(kind, height, width):
    noise = torch.rand(1, 2, height, width)
    if kind == "rough":
        return torch.exp(20 * noise - 10)
    if kind == "smooth":
        return torch.exp(10 * torch.sin(torch.arange(width) / 5)).expand_as(noise)
    if kind == "ramp":
        return torch.exp(torch.linspace(-10, 10, width)).expand_as(noise)
    return noise * (noise > 0.6) if kind == "sparse" else 0.1 + 0.9 * noise


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("alpha", [0.0, 0.5, 0.9, 0.99])
@pytest.mark.parametrize("kind", ["uniform", "rough", "smooth", "ramp", "sparse"])
def test_agrees_with_the_direct_solution(kind, alpha, device):
    torch.manual_seed(0)
    seed, weights = torch.rand(1, 2, 45, 60), make_weights(kind, 45, 60)
    seed[:, 1] = torch.arange(60) < 25
    y = random_walk(seed.to(device), weights.to(device), alpha).cpu()
    assert (
        np.abs(y[0].flatten(1).numpy() - solve_with_scipy(seed[0], weights[0], alpha)).max() < 1e-3
    )


@given(st.integers(1, 7), st.integers(1, 7), st.floats(0, 0.97), st.integers(0, 999))
def test_any_grid_and_batch(height, width, alpha, seed):
    torch.manual_seed(seed)
    x = torch.randn(2, 3, height, width)
    weights = torch.cat([make_weights(kind, height, width) for kind in ("sparse", "rough")])
    y = random_walk(x, weights, alpha)
    for i in range(2):
        assert (
            np.abs(y[i].flatten(1).numpy() - solve_with_scipy(x[i], weights[i], alpha)).max() < 2e-3
        )


@pytest.mark.parametrize("device", DEVICES)
def test_gradcheck(device):
    torch.manual_seed(0)
    seed = torch.rand(2, 2, 4, 5, dtype=torch.float64, device=device, requires_grad=True)
    raw = torch.rand(2, 2, 4, 5, dtype=torch.float64, device=device).add(0.1).requires_grad_()
    edges = torch.ones_like(raw)
    edges[0, :, 1, 1] = edges[0, 0, 1, 0] = edges[0, 1, 0, 1] = 0  # Isolates one pixel.
    assert torch.autograd.gradcheck(lambda s, w: random_walk(s, w * edges, 0.9), (seed, raw))


def test_saved_memory_does_not_depend_on_the_step_count():
    def measure_saved_bytes(alpha):
        sizes = []
        weights = torch.rand(1, 2, 30, 30, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes), lambda t: t
        ):
            random_walk(torch.rand(1, 1, 30, 30), weights, alpha)
        return sum(sizes)

    assert measure_saved_bytes(0.999) == measure_saved_bytes(0.5) > 0


def test_stays_in_float32_under_mixed_precision():
    seed, weights = torch.rand(1, 1, 9, 9).bfloat16(), torch.rand(1, 2, 9, 9).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = random_walk(seed, weights)
    assert torch.equal(y, random_walk(seed.float(), weights.float()))


@pytest.mark.parametrize(
    ("weights", "alpha", "message"),
    [
        (torch.ones(1, 2, 3, 3), 1.0, "alpha"),
        (torch.ones(1, 2, 3, 4), 0.9, "shape"),
        (-torch.ones(1, 2, 3, 3), 0.9, "at least 0"),
        (torch.full((1, 2, 3, 3), torch.nan), 0.9, "finite"),
    ],
)
def test_invalid_arguments_are_rejected(weights, alpha, message):
    with pytest.raises(ValueError, match=message):
        random_walk(torch.ones(1, 1, 3, 3), weights, alpha)


@pytest.mark.parametrize("shape", [(5, 6), (4, 1), (1, 4)])
def test_transition_is_the_sparse_matrix(shape):
    torch.manual_seed(1)
    weights, x = make_weights("sparse", *shape), torch.rand(1, 2, *shape)
    expected = build_scipy_transition(weights[0].numpy()).toarray()
    transition = Transition(weights)
    np.testing.assert_allclose(transition.to_sparse()[0].to_dense(), expected, atol=1e-6)
    product = x[0].flatten(1).numpy() @ expected.T
    np.testing.assert_allclose((transition @ x)[0].flatten(1), product, atol=1e-6)


def test_affinity_is_a_thresholded_exponent_of_each_pair():
    torch.manual_seed(0)
    layer, features = Affinity(3, bound=4, threshold=0.5), torch.randn(1, 3, 4, 5)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    weights = layer(features)[0]
    kernel = torch.cat([layer.difference.flatten(), layer.sum.flatten()])
    for channel, y, x in np.ndindex(2, 3, 4):
        a, b = features[0, :, y, x], features[0, :, y + channel, x + 1 - channel]
        raw = kernel @ torch.cat([(a - b).abs(), a + b]) + layer.bias
        weight = torch.exp(4 * torch.tanh(raw / 4)).item()
        assert weights[channel, y, x].item() == pytest.approx(weight * (weight >= 0.5), rel=1e-4)
