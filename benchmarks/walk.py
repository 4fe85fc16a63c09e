"""The walk at alpha 0.9, against torch CSR iterations and scipy's direct solver."""

import argparse

import scipy.sparse as sparse
import torch
from scipy.sparse.linalg import spsolve

from benchmarks.timing import measure_seconds
from drusen.ops import Transition, random_walk
from drusen.report.tables import format_markdown

ALPHA = 0.9


class WalkProblem:
    """A random grid, and the ways to solve it.

    The CSR peers are given their matrices, and the number of steps that reaches our error, and
    they omit the gradient of the weights. Ours starts from the weights, and includes it.
    """

    def __init__(self, height, width, device="cpu"):
        torch.manual_seed(0)
        self.seed = torch.rand(1, 1, height, width).to(device)
        self.weights = (0.1 + 0.9 * torch.rand(1, 2, height, width)).to(device)
        self.coo = Transition(self.weights.cpu()).to_sparse()[0].coalesce()
        self.csr = convert_to_csr(self.coo).to(device)
        self.transposed_csr = convert_to_csr(self.coo.t().coalesce()).to(device)
        self.exact = random_walk(self.seed.double(), self.weights.double(), ALPHA).flatten()
        tolerance = self.compute_error(self.run_forward())
        self.step_count = next(
            count
            for count in range(10, 300, 2)
            if self.compute_error(iterate_csr(self.csr, self.seed.flatten(), count)) <= tolerance
        )

    def compute_error(self, solution):
        return float((solution.flatten() - self.exact).abs().max())

    def run_forward(self):
        return random_walk(self.seed, self.weights, ALPHA)

    def run_forward_backward(self):
        leaves = self.seed.clone().requires_grad_(), self.weights.clone().requires_grad_()
        random_walk(*leaves, ALPHA).square().sum().backward()

    def run_csr_forward(self):
        return iterate_csr(self.csr, self.seed.flatten(), self.step_count)

    def run_csr_autograd(self):
        y = x = self.seed.view(-1, 1).clone().requires_grad_()
        for _ in range(self.step_count):
            y = torch.addmm(x, self.csr, y, beta=1 - ALPHA, alpha=ALPHA)
        y.square().sum().backward()

    def run_csr_adjoint(self):
        """Compute the seed's gradient by a second iteration, on the transposed matrix."""
        iterate_csr(self.transposed_csr, 2 * self.run_csr_forward(), self.step_count)


def convert_to_csr(coo):
    """Convert to CSR with 32-bit indices, which are the fastest."""
    csr = coo.to_sparse_csr()
    indices = csr.crow_indices().int(), csr.col_indices().int()
    return torch.sparse_csr_tensor(*indices, csr.values(), csr.shape, check_invariants=True)


def iterate_csr(matrix, x, step_count):
    y = x
    for _ in range(step_count):
        y = torch.addmv(x, matrix, y, beta=1 - ALPHA, alpha=ALPHA)
    return y


def compare_with_csr(problem):
    """Return one row for each CSR peer."""
    height, width = problem.seed.shape[2:]
    forward, _ = measure_seconds(problem.run_forward, 20)
    both, _ = measure_seconds(problem.run_forward_backward, 20)
    comparisons = (
        ("forward", forward, "torch CSR", problem.run_csr_forward, 10),
        ("forward and backward", both, "torch CSR under autograd", problem.run_csr_autograd, 2),
        ("forward and backward", both, "torch CSR with an adjoint", problem.run_csr_adjoint, 10),
    )
    return [
        make_row(f"walk, {name}, {width}×{height}", ours, peer, measure_seconds(run, repeats)[0])
        for name, ours, peer, run, repeats in comparisons
    ]


def make_row(name, seconds, peer, peer_seconds):
    row = {"benchmark": name, "ours, ms": 1000 * seconds, "peer": peer}
    return row | {"peer, ms": 1000 * peer_seconds, "speed-up": peer_seconds / seconds}


def main(height, width):
    problem = WalkProblem(height, width)
    coo = problem.coo
    matrix = sparse.csc_array((coo.values().double().numpy(), coo.indices().numpy()), coo.shape)
    system = (sparse.eye_array(coo.shape[0]) - ALPHA * matrix).tocsc()
    rhs = (1 - ALPHA) * problem.seed.flatten().double().numpy()
    scipy_seconds, expected = measure_seconds(lambda: spsolve(system, rhs), 2, warm_up=False)
    rows = compare_with_csr(problem)
    name, seconds = rows[0]["benchmark"], rows[0]["ours, ms"] / 1000
    print(format_markdown([*rows, make_row(name, seconds, "scipy spsolve", scipy_seconds)]))
    error = abs(problem.run_forward().flatten().numpy() - expected).max()
    print(f"Largest error against spsolve: {error:.0e}. CSR takes {problem.step_count} steps.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--height", type=int, default=605)
    parser.add_argument("--width", type=int, default=700)
    main(**vars(parser.parse_args()))
