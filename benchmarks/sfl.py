"""SFL's solver against the paper's equations in numpy, and its classifier against LibSVM."""

import argparse
from pathlib import Path
from unittest import mock

import numpy as np
import skimage.data
import torch

from benchmarks.timing import measure_peak_gigabytes, measure_seconds
from drusen.ops import sfl
from drusen.report.tables import format_markdown

PATCH_SIZE = 15
RANKS = (9, 5)
ROUNDS = 6


def make_patches(count, device="cpu"):
    torch.manual_seed(0)
    noise = torch.randn(count, PATCH_SIZE, PATCH_SIZE)
    return noise.cumsum(1).cumsum(2).div_(100).add_(0.4).to(device)


def build_graph(patches):
    graph = sfl.build_neighbour_graph(patches, patches[:, 7, 7] > 0.4, 10, heat=0.25)
    return graph._replace(weights=graph.weights / graph.weights.sum())


def solve_with_drusen(patches, graph=None):
    moments = sfl.compute_moments(patches, [graph or build_graph(patches)])
    return sfl.solve_projections(*moments, PATCH_SIZE, torch.tensor([RANKS]), 1.0, ROUNDS).u[0]


def solve_with_numpy(patches, neighbours, weights):
    """Apply equations 11 and 12, with each sum as one matrix product over the graph's edges."""
    differences = (patches[:, None] - patches[neighbours]) * np.sqrt(weights)[..., None, None]
    differences = differences.reshape(-1, PATCH_SIZE, PATCH_SIZE)

    def solve_factor(patches, differences, fixed, rank):
        data_term, graph_term = (
            np.tensordot(p, p, ([0, 2], [0, 2])) for p in (patches @ fixed, differences @ fixed)
        )
        return np.linalg.eigh(data_term / len(patches) - graph_term)[1][:, -rank:]

    u = np.eye(PATCH_SIZE, RANKS[0], dtype=patches.dtype)
    for _ in range(ROUNDS):
        v = solve_factor(patches.mT, differences.mT, u, RANKS[1])
        u = solve_factor(patches, differences, v, RANKS[0])
    return u


def compare_solver(patch_count):
    patches = make_patches(patch_count)
    graph_seconds, graph = measure_seconds(lambda: build_graph(patches), 1, warm_up=False)
    arrays = patches.numpy(), *(part.numpy() for part in graph)
    peer_seconds, expected = measure_seconds(lambda: solve_with_numpy(*arrays), 2, warm_up=False)
    seconds, u = measure_seconds(lambda: solve_with_drusen(patches, graph), 15)
    error = np.abs((u @ u.T).numpy() - expected @ expected.T).max()
    code = f"from benchmarks.sfl import *; solve_with_drusen(make_patches({10 * patch_count}))"
    large_seconds, gigabytes = measure_seconds(
        lambda: measure_peak_gigabytes("-c", code), 1, warm_up=False
    )
    print(
        f"Solver, {patch_count:,} patches: {1000 * seconds:.1f} ms against {peer_seconds:.2f} s, "
        f"a speed-up of {peer_seconds / seconds:.0f}; the projectors differ by {error:.0e}.\n"
        f"The graph, which both were given, took {graph_seconds:.1f} s.\n"
        f"{10 * patch_count:,} patches, with start-up and graph: {large_seconds:.0f} s in "
        f"{gigabytes:.2f} GB.\n"
    )


def compare_classifier(name, overrides, source, pixel_step):
    # Imported here, so that the solver's memory is measured without Lightning.
    from drusen.config import compose_config
    from drusen.data.index import DatasetIndex, select_split
    from drusen.inference.segmenter import make_model_inputs
    from drusen.tasks import SFLTask

    task = SFLTask(name)
    model, segmenter = task.model, task.segmenter
    index = DatasetIndex.from_config(compose_config(overrides)["dataset"])
    samples = select_split(index.prepare_splits(task.metadata.preprocessing), "train")
    examples = [cached.load_example(task.device) for cached in samples]
    svms = []
    fit_svm = model.classifier.fit_svm
    with mock.patch.object(model.classifier, "fit_svm", lambda *a: svms.append(fit_svm(*a))):
        task.fit_examples(examples, np.random.default_rng(0))

    total_seconds, _ = measure_seconds(lambda: segmenter.predict(source))
    image, fov_mask = make_model_inputs(segmenter.preprocess(source), task.device)
    seconds, decision = measure_seconds(lambda: model.compute_decision(image, fov_mask)[fov_mask])
    features = sfl.project_image(model.compute_channels(image), model.u, model.v)[0][fov_mask]
    scaled = (features[::pixel_step] * model.classifier.scale).double().numpy()
    peer_seconds, expected = measure_seconds(
        lambda: svms[-1].decision_function(scaled), 1, warm_up=False
    )
    peer_seconds *= pixel_step
    return {
        "model": name,
        "support vectors": len(model.classifier.centres),
        "LibSVM's decision, s": peer_seconds,
        "our features and decision, s": seconds,
        "speed-up": peer_seconds / seconds,
        "file to mask, s": total_seconds,
        "its speed-up": peer_seconds / total_seconds,
        "agreement, %": 100 * np.mean((decision[::pixel_step].numpy() > 0) == (expected > 0)),
    }


def main(idrid, image, pixel_step, patches):
    from drusen.preprocessing.resample import resize

    if patches:
        compare_solver(patches)
    overrides = ["dataset=idrid", f"dataset.root='{idrid}'"] if idrid else []
    source = image or resize(skimage.data.retina()[96:-96], (605, 700))
    rows = [compare_classifier(n, overrides, source, pixel_step) for n in ("sfl_paper", "sfl")]
    print(format_markdown(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--idrid", help="fit on IDRiD in this directory, not on the demonstration data")
    add("--image", type=Path, help="a 700×605 image to classify")
    add("--pixel-step", type=int, default=7, help="time LibSVM on every Nth pixel, and scale up")
    add("--patches", type=int, default=20000, help="the solver's patch count; 0 skips the solver")
    main(**vars(parser.parse_args()))
