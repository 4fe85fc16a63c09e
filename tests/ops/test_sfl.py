import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph

from drusen.ops import sfl
from drusen.ops.rbf import compute_rbf_decision
from tests.support import DEVICES


def make_patches(seed=0, n=80, rows=7, columns=6):
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % 3 == 0
    patches = rng.normal(size=(n, rows, columns)).cumsum(1).cumsum(2) + 5
    patches[labels, 2:5, 2:4] += 3
    return torch.tensor(patches), torch.tensor(labels)


def build_reference_graph(patches, labels, k, heat):
    adjacency = kneighbors_graph(patches.flatten(1), k).toarray()
    y = labels.double().numpy()
    return np.maximum(adjacency, adjacency.T) * np.exp(-((y[:, None] - y) ** 2) / heat)


def solve_reference(s, m, ranks, gamma, rounds):
    """Apply the paper's equations 9, 11 and 12, one patch and one pair at a time."""
    pairs = list(zip(*m.nonzero(), strict=True))

    def solve_factor(s, other, rank):
        x = sum(p @ other @ other.T @ p.T for p in s) / len(s)
        for i, j in pairs:
            x = x - gamma * m[i, j] * (s[i] - s[j]) @ other @ other.T @ (s[i] - s[j]).T
        return np.linalg.eigh(x)[1][:, -rank:]

    u = np.eye(s.shape[1], ranks[0])
    for _ in range(rounds):
        v = solve_factor(s.transpose(0, 2, 1), u, ranks[1])
        u = solve_factor(s, v, ranks[0])
    a = u.T @ s @ v
    value = (a**2).sum() / len(s) - gamma * sum(
        m[i, j] * ((a[i] - a[j]) ** 2).sum() for i, j in pairs
    )
    return u, v, value


def solve_batch(patches, labels, ranks, gammas):
    graph = sfl.build_neighbour_graph(patches, labels, 4, heat=0.5)
    moments = sfl.compute_moments(patches, [graph])
    gammas = torch.tensor(gammas, dtype=torch.float64)
    return sfl.solve_projections(*moments, patches.shape[1], torch.tensor(ranks), gammas)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("gamma", [0.0, 0.002, 1.0])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_same_subspaces_as_the_papers_equations(gamma, dtype, device):
    patches, labels = make_patches()
    u, v, value = solve_reference(
        patches.numpy(), build_reference_graph(patches, labels, 4, 0.5), (4, 3), gamma, 6
    )
    projections = solve_batch(patches.to(device, dtype), labels.to(device), [(4, 3)], [gamma])
    tolerance = 1e-8 if dtype == torch.float64 else 1e-3
    for actual, expected in (projections.u[0].cpu(), u), (projections.v[0].cpu(), v):
        np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=tolerance)
    assert projections.objective[0, -1].item() == pytest.approx(value, rel=tolerance)


@given(
    st.integers(0, 99),
    st.lists(
        st.tuples(st.integers(1, 7), st.integers(1, 6), st.floats(0, 2)), min_size=1, max_size=4
    ),
)
def test_batch_equals_single_solves_and_the_objective_never_decreases(seed, members):
    patches, labels = make_patches(seed)
    batch = solve_batch(patches, labels, [m[:2] for m in members], [m[2] for m in members])
    assert (batch.objective.diff(dim=1) >= -1e-9 * batch.objective.abs().max()).all()
    for i, (m, n, gamma) in enumerate(members):
        for batched, single in zip(
            batch, solve_batch(patches, labels, [(m, n)], [gamma]), strict=True
        ):
            torch.testing.assert_close(batched[i], single[0], atol=1e-6, rtol=1e-6)
        expected_gram = torch.diag((torch.arange(7) < m).double())
        torch.testing.assert_close(batch.u[i].T @ batch.u[i], expected_gram)


def test_label_graph_has_its_closed_form():
    patches, labels = make_patches(n=20)
    flat, same_label = patches.flatten(1), (labels[:, None] == labels).double().fill_diagonal_(0)
    differences = flat[:, None] - flat
    moment, total = sfl.compute_label_moment(patches, labels)
    torch.testing.assert_close(
        moment, torch.einsum("ij,ija,ijb->ab", same_label, differences, differences)
    )
    assert total == same_label.sum()


def test_between_class_graph_joins_the_nearest_of_the_other_class():
    patches, labels = make_patches()
    distance = torch.cdist(patches.flatten(1), patches.flatten(1))
    expected = distance.masked_fill(labels[:, None] == labels, torch.inf).argsort(1)[:, :3]
    actual = sfl.build_between_class_graph(patches, labels, 3).neighbours
    assert torch.equal(actual.sort(1).values, expected.sort(1).values)


def test_many_patches_are_searched_in_partitions():
    patches, labels = make_patches()
    neighbours = sfl.build_neighbour_graph(patches, labels, 3, 1.0, partition_size=40).neighbours
    adjacency = kneighbors_graph(patches[1::2].flatten(1), 3).toarray()
    expected = 2 * adjacency.nonzero()[1].reshape(-1, 3) + 1
    np.testing.assert_array_equal(neighbours[1::2].sort(1).values, expected)


def test_convolution_projects_every_patch():
    image, u, v = torch.rand(2, 3, 9, 11), torch.rand(15, 4), torch.rand(5, 2)
    features = sfl.project_image(image, u, v)
    assert features.shape == (2, 5, 7, 8)
    for b, y, x in np.ndindex(2, 5, 7):
        patch = image[b, :, y : y + 5, x : x + 5].flatten(0, 1)
        torch.testing.assert_close(features[b, y, x], (u.T @ patch @ v).flatten())
        torch.testing.assert_close(features[b, y, x], sfl.project_patches(patch[None], u, v)[0])


@pytest.mark.parametrize("device", DEVICES)
def test_rbf_decision_far_from_the_origin(device):
    torch.manual_seed(0)
    x, centres = 500 + torch.randn(20000, 9) / 2, 500 + torch.randn(300, 9) / 2
    weights = torch.randn(300)
    expected = rbf_kernel(x.double(), centres.double(), gamma=1) @ weights.double().numpy()
    actual = compute_rbf_decision(x.to(device), centres.to(device), weights.to(device))
    np.testing.assert_allclose(actual.cpu(), expected, atol=2e-4)
