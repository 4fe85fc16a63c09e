"""Logs a validation panel, the PR curve and a direct fit's diagnostics."""

from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

from drusen.data.index import CachedSample
from drusen.metrics.histogram import ThresholdCurves
from drusen.models.base import FitReport
from drusen.tasks.base import BaseTask

_PANEL_SIZE = 320
_CELL_SIZE = 32
_PR_POINT_COUNT = 127  # TensorBoard's maximum.


class ImageLogger(Callback):
    """Writes images to TensorBoard only, so that no retina is sent to a hosted service."""

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        # Inside the validation loop, the task holds the averaged weights.
        writers = _get_writers(trainer)
        if batch_idx == 0 and writers and pl_module.datamodule:
            names, panel = _render_panel(pl_module, pl_module.datamodule.val_samples)
            for writer in writers:
                writer.add_image("val/" + ", ".join(names), panel, trainer.global_step)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        report: FitReport = pl_module.fit_report
        for name, values in report.curves.items():
            for iteration, value in enumerate(values, 1):
                for logger in trainer.loggers:
                    logger.log_metrics({name: value}, iteration)
        for writer in _get_writers(trainer):
            points = _sample_pr_curve(pl_module.val_curves)
            writer.add_pr_curve_raw("val/pr_curve", *points, trainer.global_step, _PR_POINT_COUNT)
            for name, filters in report.filters.items():
                writer.add_images(name, _render_filters(filters), trainer.global_step)
        pl_module.fit_report = FitReport()


def _get_writers(trainer: Trainer) -> list[Any]:
    if not trainer.is_global_zero or trainer.sanity_checking:
        return []
    return [each.experiment for each in trainer.loggers if isinstance(each, TensorBoardLogger)]


def _sample_pr_curve(curves: ThresholdCurves) -> list[np.ndarray]:
    """Return the six rows of `add_pr_curve_raw`, at evenly spaced thresholds."""
    thresholds = np.linspace(0, 1, _PR_POINT_COUNT).tolist()
    tp, fp, fn, tn = np.array([curves.get_confusion(t) for t in thresholds]).T
    return [tp, fp, tn, fn, tp / np.maximum(tp + fp, 1), tp / np.maximum(tp + fn, 1)]


def _render_filters(filters: Tensor) -> Tensor:
    scaled = 0.5 + filters / (2 * filters.abs().amax((1, 2, 3), keepdim=True) + 1e-12)
    return pad(interpolate(scaled, scale_factor=4), (2, 2, 2, 2), value=1)


def _find_densest_crop(target: Tensor) -> list[slice]:
    """Return the rows and columns around the densest lesions, or around the centre."""
    density = avg_pool2d(target[None].float(), _CELL_SIZE, ceil_mode=True)[0]
    rows, columns = density.shape
    peak = divmod(int(density.argmax()), columns) if target.any() else (rows // 2, columns // 2)
    starts = (
        max(min(_CELL_SIZE * cell - _PANEL_SIZE // 2, size - _PANEL_SIZE), 0)
        for cell, size in zip(peak, target.shape, strict=True)
    )
    return [slice(start, start + _PANEL_SIZE) for start in starts]


@torch.inference_mode()
def _render_panel(task: BaseTask, samples: list[CachedSample]) -> tuple[list[str], Tensor]:
    """Return the names and the tiles of each stage of the model, on the densest lesions."""
    sample = max(samples, key=lambda cached: (cached.entry.lesion_px, bool(cached.has_lesion)))
    image, fov_mask, target = sample.load_example(task.device)
    rows, columns = _find_densest_crop(target)
    crop = ..., rows, columns
    image, fov_mask = image[crop], fov_mask[crop]
    maps = {
        "image": image[0],
        "target": target[crop].float(),
        **task.model.compute_intermediate_maps(image, fov_mask),
        "probability": task.model.probability(image, fov_mask),
    }
    tiles = [pad(channels.expand(3, -1, -1), (2, 2), value=1) for channels in maps.values()]
    return list(maps), torch.cat(tiles, dim=2).clamp(0, 1)
