"""The papers' figures, and the Bland-Altman plot of areas."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from drusen.io.files import open_atomic
from drusen.metrics.clinical import compute_icc, compute_limits_of_agreement
from drusen.metrics.histogram import ThresholdCurves


def plot_roc_curves(path: Path, curves_by_method: Mapping[str, ThresholdCurves]) -> None:
    """Plot ROC curves beside precision-recall curves, which class imbalance does not inflate."""
    figure = Figure((10, 4.6), layout="constrained")
    roc_axes, pr_axes = figure.subplots(1, 2)
    for name, curves in curves_by_method.items():
        areas = curves.compute_areas()
        tp, fp = curves.true_positives.cpu().numpy(), curves.false_positives.cpu().numpy()
        recall = tp / max(curves.positive_count, 1)
        false_positive_rate = fp / max(curves.negative_count, 1)
        label = f"{name} (AUC {areas['auroc']:.3f})"
        roc_axes.plot([0, *false_positive_rate], [0, *recall], label=label)
        pr_axes.plot(recall, tp / (tp + fp), label=f"{name} (AUPR {areas['aupr']:.3f})")
    roc_axes.set(xlabel="1 − specificity", ylabel="sensitivity", xlim=(0, 1), ylim=(0, 1.01))
    pr_axes.set(xlabel="sensitivity", ylabel="precision", xlim=(0, 1), ylim=(0, 1.01))
    roc_axes.legend(loc="lower right")
    pr_axes.legend(loc="best")
    _save_figure(figure, path)


def plot_panels(path: Path, rows: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Plot a row of titled panels for each image name. A panel is RGB, or a map in [0, 1]."""
    column_count = len(next(iter(rows.values())))
    figure = Figure((2.8 * column_count, 2.5 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), column_count, squeeze=False)
    for row_axes, (name, panels) in zip(grid, rows.items(), strict=True):
        row_axes[0].set_ylabel(name, parse_math=False)
        for axes, (title, panel) in zip(row_axes, panels.items(), strict=True):
            axes.imshow(panel, cmap="gray", vmin=0, vmax=1)
            axes.set(title=title, xticks=[], yticks=[])
    _save_figure(figure, path)


def plot_rank_curves(
    path: Path, rows: Sequence[Mapping[str, Any]], base_ranks: Sequence[int]
) -> None:
    """Plot accuracy and AUPR against each rank, with the other at its value in `base_ranks`."""
    figure = Figure((10, 7), layout="constrained")
    grid = figure.subplots(2, 2, sharey="row")
    for row_axes, metric in zip(grid, ("accuracy", "aupr"), strict=True):
        for axes, varied, fixed, rank in zip(row_axes, "mn", "nm", base_ranks[::-1], strict=True):
            for patch in dict.fromkeys(row["patch"] for row in rows):
                points = sorted(
                    (row[varied], row[metric])
                    for row in rows
                    if row["patch"] == patch and row[fixed] == min(rank, patch)
                )
                axes.plot(*zip(*points, strict=True), marker="o", label=f"{patch}×{patch}")
            axes.set(xlabel=f"rank {varied}, with {fixed} = {rank}", ylabel=metric)
    figure.axes[0].legend(title="patch")
    _save_figure(figure, path)


def plot_bland_altman(path: Path, areas: np.ndarray) -> None:
    """Plot the difference of each image's target and predicted area `(n, 2)` against their mean."""
    figure = Figure((7, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.scatter(areas.mean(1), areas[:, 1] - areas[:, 0], s=18)
    bias, low, high = compute_limits_of_agreement(areas)
    axes.axhline(bias, color="black", label=f"bias {bias:.3g} mm²")
    axes.axhline(low, color="grey", linestyle="--", label=f"95% limits {low:.3g} to {high:.3g} mm²")
    axes.axhline(high, color="grey", linestyle="--")
    axes.set(xlabel="mean of true and predicted area, mm²", ylabel="predicted − true, mm²")
    axes.set_title(f"{len(areas)} images; ICC {compute_icc(areas):.3f}")
    axes.legend()
    _save_figure(figure, path)


def _save_figure(figure: Figure, path: Path) -> None:
    with open_atomic(path) as file:
        figure.savefig(file, format="png", dpi=130)
