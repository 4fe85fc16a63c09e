"""Writes a test's per-image results."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer

from drusen.data.index import CachedSample
from drusen.data.sample import Sample
from drusen.inference.landmarks import LandmarkFinder
from drusen.io.files import write_bytes
from drusen.io.images import read_image
from drusen.io.tables import write_csv
from drusen.metrics.clinical import MaskComparison, compare_masks, compute_clinical_metrics
from drusen.metrics.per_image import STATISTICS_FILE, PerImageStatistics
from drusen.preprocessing.quality import preprocess_for_quality_check
from drusen.report.overlay import render_overlay
from drusen.tasks.results import ImageResult

_MAX_OVERLAY_COUNT = 32


class _ImageArtifacts(NamedTuple):
    image_index: int
    overlay: bytes | None
    comparison: MaskComparison | None


class ResultWriter(Callback):
    """Writes `per_image.csv`, `tallies.npz` and `overlays/` into `directory`, on the first rank.

    Args:
        directory: The output directory.
        clinical: Also compare the masks lesion by lesion and in millimetres, and write
            `bland_altman.png`.

    Attributes:
        clinical_metrics: The metrics of that comparison, after a test.
    """

    def __init__(self, directory: Path, clinical: bool = False) -> None:
        self.directory = directory
        self.clinical_metrics: dict[str, float] = {}
        self._landmark_finder = LandmarkFinder.load(torch.device("cpu")) if clinical else None
        self._artifacts: list[_ImageArtifacts] = []

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._artifacts = []

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        index = batch["index"]
        if index is None:
            return
        cached: CachedSample = pl_module.datamodule.test_samples[index]
        preprocessed = batch["preprocessed"]
        target = cached.entry.load_mask()
        overlay = comparison = None
        if index < _MAX_OVERLAY_COUNT and preprocessed.fov.is_isolated:
            overlay = render_overlay(preprocessed, target, outputs.mask)
        if self._landmark_finder and cached.has_mask:
            # From the original image, as in `predict`: a model's preprocessing would move them.
            view = preprocess_for_quality_check(read_image(cached.sample.image), preprocessed.fov)
            landmarks = self._landmark_finder.find_landmarks(view)
            comparison = compare_masks(target, outputs.mask, view.fov, landmarks)
        self._artifacts.append(_ImageArtifacts(index, overlay, comparison))

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        artifacts: list[_ImageArtifacts] = pl_module.gather_objects(self._artifacts)
        artifacts.sort(key=lambda each: each.image_index)
        comparisons = [each.comparison for each in artifacts if each.comparison]
        self.clinical_metrics = compute_clinical_metrics(comparisons) if comparisons else {}
        if not trainer.is_global_zero:
            return
        results: list[ImageResult] = pl_module.test_results
        samples = [pl_module.datamodule.test_samples[result.index].sample for result in results]
        rows = map(_format_row, samples, results, artifacts, strict=True)
        write_csv(self.directory / "per_image.csv", rows)
        self._write_overlays(samples, artifacts)
        self._write_statistics(samples, results)
        if len(comparisons) > 1:
            from drusen.report.figures import plot_bland_altman  # Imports matplotlib.

            areas = np.array([(each.target_mm2, each.predicted_mm2) for each in comparisons])
            plot_bland_altman(self.directory / "bland_altman.png", areas)

    def _write_overlays(
        self, samples: Sequence[Sample], artifacts: Sequence[_ImageArtifacts]
    ) -> None:
        for sample, (index, overlay, _) in zip(samples, artifacts, strict=True):
            if overlay:
                name = re.sub(r"[^\w.-]+", "_", sample.name)[-100:]
                write_bytes(self.directory / "overlays" / f"{index:02}_{name}.jpg", overlay)

    def _write_statistics(self, samples: Sequence[Sample], results: Sequence[ImageResult]) -> None:
        pairs = [pair for pair in zip(samples, results, strict=True) if pair[1].has_mask]
        if pairs:
            PerImageStatistics(
                image=np.array([sample.name for sample, _ in pairs]),
                patient=np.array([sample.patient_or_name for sample, _ in pairs]),
                confusion=np.array([result.confusion for _, result in pairs]),
                histogram=np.array([result.histogram for _, result in pairs]),
            ).save(self.directory / STATISTICS_FILE)


def _format_row(sample: Sample, result: ImageResult, artifacts: _ImageArtifacts) -> dict[str, Any]:
    row = {
        "image": sample.name,
        **{f"test/{k}": v if result.has_mask else None for k, v in result.metrics.items()},
        "label": None if result.label is None else int(result.label),
        "mask_share": result.mask_fraction,
        "drusen_score": result.drusen_score,
    }
    if comparison := artifacts.comparison:
        row |= {"true_area_mm2": comparison.target_mm2, "found_area_mm2": comparison.predicted_mm2}
    return row
