"""SFL's metrics by patch size and rank: Fig. 3 of Ren et al. 2018.

There are too many SVMs to run on whole images, so each is evaluated on one weighted sample of
pixels at the working scale. As in the paper these are test pixels: do not select settings by them.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt
from tqdm import tqdm

from drusen.config import build_dataclass, convert_value
from drusen.data.datasets import LazyExamples
from drusen.data.index import CachedSample, DatasetIndex, select_split
from drusen.errors import require
from drusen.io.files import write_bytes
from drusen.io.tables import write_csv
from drusen.metrics.histogram import ThresholdCurves, compute_weighted_histogram
from drusen.models.components.sampling import PixelSamples, sample_pixels
from drusen.models.sfl import SupervisedFeatures
from drusen.report import figures
from drusen.report.tables import format_markdown
from drusen.runs.distributed import is_distributed
from drusen.runs.hardware import get_device
from drusen.runs.job import Job
from drusen.runs.messages import DEMONSTRATION_NOTE
from drusen.runs.record import RunRecord
from drusen.tasks.base import build_configured_model
from drusen.tasks.sfl import SFLTask

log = logging.getLogger(__name__)

_PREFACE = """# SFL by patch size and rank

The protocol of Fig. 3 in Ren et al. 2018, on {target} in {image_count} test images. The paper's
masks were never published, so this is not its figure.
The empty mask's accuracy is {empty_mask_accuracy:.3f}.
{note}
![Metrics by rank](fig3.png)

"""


@dataclass(frozen=True)
class RankSweepConfig:
    """The `rank_sweep` node: patch sizes, ranks, and the number of pixels to evaluate on."""

    patches: list[int]
    ranks: list[int]
    pixels: int

    def __post_init__(self) -> None:
        for name, values in ("patches", self.patches), ("ranks", self.ranks):
            require(
                values and min(values) > 0,
                f"rank_sweep.{name} must list positive numbers, got {values}",
            )
        require(self.pixels >= 600, f"rank_sweep.pixels must be at least 600, got {self.pixels}")


def run_rank_sweep(job: Job) -> float:
    """Write `fig3.csv`, `fig3.png` and `report.md`; return the best validation AUPR."""
    config = job.config
    sweep = build_dataclass(RankSweepConfig, config["rank_sweep"], "rank_sweep")
    require(config["model"]["name"] == "sfl", "this experiment needs model=sfl_paper or model=sfl")
    require(not is_distributed(config["trainer"]), "this experiment runs on one device")
    seed = convert_value(config["seed"], NonNegativeInt, "seed")
    device = get_device(config["trainer"])
    _, metadata = build_configured_model(config["model"])
    base_ranks = metadata.arguments["ranks"]
    tasks = []
    for patch in sweep.patches:
        ranks = [min(rank, patch) for rank in base_ranks]
        model, _ = build_configured_model(config["model"], patch=patch, ranks=ranks)
        tasks.append(SFLTask(model).to(device))

    index = DatasetIndex.from_config(config["dataset"])
    samples = index.prepare_splits(metadata.preprocessing)
    seen_hashes = [cached.entry.perceptual_hash for cached in select_split(samples, "train", "val")]
    test = index.exclude_seen(select_split(samples, "test"), seen_hashes)
    test = [cached for cached in test if cached.has_mask]
    require(test, "this experiment needs test images with masks")
    splits = select_split(samples, "train"), select_split(samples, "val"), test

    record = RunRecord(job, samples)
    if record.is_finished:
        log.info("This run is already finished. Results are in %s", job.directory / "report.md")
        return float(record.previous["score"])
    with record.open():
        rows = [row for t in tasks for row in _evaluate_ranks(t, splits, sweep, seed)]
        write_csv(job.directory / "fig3.csv", rows)
        figures.plot_rank_curves(job.directory / "fig3.png", rows, base_ranks)
        preface = _PREFACE.format(
            target=index.target.replace("_", " "),
            image_count=len(test),
            empty_mask_accuracy=rows[0]["empty_mask_accuracy"],
            note=f"\n{DEMONSTRATION_NOTE}\n" if index.source.demonstration else "",
        )
        write_bytes(job.directory / "report.md", (preface + format_markdown(rows)).encode())
        best_aupr = max(float(row["val_aupr"]) for row in rows)
        record.finish(best_aupr)
    log.info("Results are in %s", job.directory / "report.md")
    return best_aupr


def _evaluate_ranks(
    task: SFLTask, splits: Sequence[Sequence[CachedSample]], sweep: RankSweepConfig, seed: int
) -> Iterator[dict[str, Any]]:
    """Solve for all rank pairs in one batch, then fit and evaluate an SVM for each pair."""
    model = task.model

    def sample_split(
        samples: Sequence[CachedSample], positive_count: int, negative_count: int
    ) -> PixelSamples:
        examples = LazyExamples(samples, task.device)
        rng = np.random.default_rng(seed)  # The same pixels for every patch size.
        return sample_pixels(examples, model.extract_patches, positive_count, negative_count, rng)

    train = sample_split(splits[0], *model.class_counts)
    val, test = (sample_split(s, sweep.pixels // 6, sweep.pixels * 5 // 6) for s in splits[1:])
    m, n = model.ranks
    ranks = [rank for rank in sweep.ranks if rank <= model.patch]
    pairs = sorted({(m, n), *((rank, n) for rank in ranks), *((m, rank) for rank in ranks)})
    projections = task.solve(train, pairs)
    for pair_index, (m, n) in enumerate(tqdm(pairs, f"Patch {model.patch}")):
        model.set_projections(projections, pair_index)
        model.fit_svm(model.project_patches(train.features), train.label)
        val_curves = _compute_curves(model, val)
        test_curves = _compute_curves(model, test)
        pixel_count = test_curves.negative_count + test_curves.positive_count
        yield {
            "patch": model.patch,
            "m": m,
            "n": n,
            "val_aupr": val_curves.compute_areas()["aupr"],
            **test_curves.compute_metrics(val_curves.find_best_threshold()),
            "empty_mask_accuracy": test_curves.negative_count / pixel_count,
        }


def _compute_curves(model: SupervisedFeatures, samples: PixelSamples) -> ThresholdCurves:
    decision = model.classifier.compute_decision(model.project_patches(samples.features))
    histogram = compute_weighted_histogram(torch.sigmoid(decision), samples.label, samples.weight)
    return ThresholdCurves(histogram)
