"""Validates the model that fine-tuning starts from, and tests a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pytorch_lightning import Trainer

from drusen.callbacks import ResultWriter
from drusen.data.datamodule import FundusDataModule
from drusen.data.index import CachedSample, DatasetIndex
from drusen.io.files import write_json
from drusen.models.checkpoint import load_checkpoint
from drusen.tasks import BaseTask


def save_initial_model(
    trainer: Trainer, task: BaseTask, datamodule: FundusDataModule, best_path: Path
) -> None:
    """Validate the task and save it as the best checkpoint, so that the best is never worse."""
    trainer.validate(task, datamodule, verbose=False)
    task.initial_metrics = dict(task.metadata.validation)
    task.record_training_data(datamodule)
    trainer.save_checkpoint(best_path, weights_only=False)


def evaluate_checkpoint(
    trainer: Trainer,
    checkpoint_path: Path,
    index: DatasetIndex,
    samples: Sequence[CachedSample],
    directory: Path,
    *,
    workers: int | Literal["auto"] = "auto",
    include_validation: bool = False,
    clinical: bool = False,
) -> dict[str, float]:
    """Test a checkpoint on the `samples` that it has not seen, and write the results.

    Args:
        trainer: Provides the devices and the loggers.
        checkpoint_path: The checkpoint.
        index: The data set of `samples`.
        samples: The test images.
        directory: Receives `metrics.json` and the files of `ResultWriter`.
        workers: DataLoader workers.
        include_validation: Add the checkpoint's validation metrics to `metrics.json`.
        clinical: Add the sensitivity by lesion size and the agreement of areas.

    Returns:
        The test metrics, with the prefix `test/`; none if every image was seen.
    """
    model, metadata = load_checkpoint(checkpoint_path)
    metrics = {}
    if samples := index.exclude_seen(samples, metadata.seen):
        task = BaseTask(model, metadata=metadata)
        task.test_prefix = "test" if index.config_key == "dataset" else index.config_key
        writer = ResultWriter(directory, clinical)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks.append(writer)
        datamodule = FundusDataModule(index, workers=workers, test_samples=samples)
        trainer.test(task, datamodule, verbose=False)
        callbacks.remove(writer)
        metrics = {f"test/{k}": v for k, v in (task.test_summary | writer.clinical_metrics).items()}
    if trainer.is_global_zero:
        validation = {f"val/{k}": v for k, v in metadata.validation.items() if include_validation}
        threshold = {"threshold": metadata.threshold}
        write_json(directory / "metrics.json", metrics | validation | threshold)
    return metrics
