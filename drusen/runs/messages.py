"""What a run prints when it starts and when it ends."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pytorch_lightning import Trainer

from drusen.data.datamodule import FundusDataModule
from drusen.metrics.histogram import METRIC_NAMES
from drusen.models.checkpoint import read_checkpoint
from drusen.runs.job import Job

log = logging.getLogger(__name__)

DEMONSTRATION_NOTE = (
    "This is a demonstration, on drusen simulated on one eye: "
    "its metrics say nothing about real drusen."
)


def log_training_start(
    job: Job, datamodule: FundusDataModule, trainer: Trainer, resume_path: Path | None
) -> None:
    """Print the data, the devices and the run's length."""
    if datamodule.index.source.demonstration:
        log.info(DEMONSTRATION_NOTE)
    counts = Counter(cached.sample.split for cached in datamodule.samples)
    patient_count = len({cached.sample.patient_or_name for cached in datamodule.samples})
    model = job.choices.get("model", job.config["model"]["name"])
    log.info(
        f"{model} on {job.choices.get('dataset', 'the data set')}: {counts['train']} training, "
        f"{counts['val']} validation and {counts['test']} test images of {patient_count} patients; "
        f"{trainer.world_size} × {trainer.strategy.root_device.type}, {trainer.precision}"
    )
    if not datamodule.full_batch and trainer.max_steps > 0:
        steps_per_epoch = datamodule.steps_per_epoch
        log.info("Up to %d steps, validating every %d", trainer.max_steps, steps_per_epoch)
    if resume_path:
        log.info("Resuming from %s", resume_path)


def log_best_checkpoint(path: Path, initial_metrics: Mapping[str, float]) -> None:
    """Print the best validation score, and for fine-tuning the metrics before and after."""
    metadata, checkpoint = read_checkpoint(path)
    if initial_metrics:
        log.info("Validation before fine-tuning: %s", _format_metrics(initial_metrics))
        log.info("Validation after fine-tuning:  %s", _format_metrics(metadata.validation))
        if not checkpoint["global_step"]:
            log.info("No epoch improved on the initial model, so best.ckpt is that model.")
    log.info("Best validation %s %.4f, in %s", metadata.monitor, metadata.monitor_value, path)


def log_test_metrics(
    metrics: Mapping[str, float], target: str, is_demonstration: bool, directory: Path
) -> None:
    """Print the run's last lines."""
    if text := _format_metrics({k.removeprefix("test/"): v for k, v in metrics.items()}):
        image_count = metrics["test/photographs"]
        log.info("Test, %s in %d images: %s", target.replace("_", " "), image_count, text)
    else:
        log.info("There are no test metrics: no unseen image was left to test on.")
    if is_demonstration:
        log.info(DEMONSTRATION_NOTE)
    log.info("Results are in %s", directory)


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {metrics[name]:.4f}"
        for name in (*METRIC_NAMES, "image_auroc", "area_icc")
        if not math.isnan(metrics.get(name, math.nan))
    )
