"""Builds a training job's task and data module from its config."""

import inspect
import logging
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import ConstantLR

from drusen.config import (
    RESERVED_MODEL_KEYS,
    build_dataclass,
    convert_value,
    instantiate_node,
    instantiate_partial,
)
from drusen.data.datamodule import FundusDataModule
from drusen.data.datasets import PatchSamplingConfig
from drusen.data.index import DatasetIndex
from drusen.data.transforms import AugmentationConfig
from drusen.errors import require
from drusen.inference.segmenter import resolve_checkpoint_path
from drusen.models.base import Model, Network
from drusen.models.checkpoint import CheckpointMetadata, load_checkpoint
from drusen.runs.job import Job
from drusen.runs.limits import Limits, RunLength
from drusen.runs.resume import find_architecture_checkpoint
from drusen.tasks import BaseTask, SegmentationTask
from drusen.tasks.base import build_configured_model

log = logging.getLogger(__name__)

_TASK_BY_MODEL = {"drw": "DeepRandomWalkTask", "drw_paper": "DeepRandomWalkTask", "sfl": "SFLTask"}
# The config key behind each argument that a data module gets if its signature names it.
_DATAMODULE_KEYS = {
    "sampling": "model.patches",
    "augmentation": "model.augmentation",
    "patches_per_image": "model.training.patches_per_photograph",
    "max_epoch_steps": "model.training.epoch_steps",
}
# With fewer labels beside the masks, fine-tuning keeps the checkpoint's image score.
_MIN_RECALIBRATION_LABELS = 50
_COMPILE_MODES = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass(frozen=True)
class TrainingConfig:
    """The keys under `model.training`. docs/configuration.md describes them."""

    lr: float
    fine_tuning: float
    keep_score: bool
    weight_decay: float
    anneal: bool
    dice: float
    average: float
    patches_per_photograph: int
    epoch_steps: int
    epochs: int
    patience: int | None
    compile: bool | _COMPILE_MODES

    def __post_init__(self) -> None:
        for name in "fine_tuning", "lr", "patches_per_photograph", "epoch_steps", "epochs":
            value = getattr(self, name)
            require(value > 0, f"model.training.{name} must be over 0, got {value}")
        for name in "weight_decay", "dice", "average", "patience":
            value = getattr(self, name) or 0
            require(value >= 0, f"model.training.{name} must be at least 0, got {value}")

    @classmethod
    def from_job(cls, job: Job) -> TrainingConfig:
        """Validate the job's values."""
        return build_dataclass(cls, job.config["model"]["training"], "model.training")


def select_task_target(model: Model, metadata: CheckpointMetadata, index: DatasetIndex) -> str:
    """Return the default `task._target_`."""
    if not isinstance(model, Network):
        return f"drusen.tasks.{_TASK_BY_MODEL.get(metadata.model, 'BaselineTask')}"
    label_count = index.count_label_only_samples()
    has_masks = any(sample.mask for sample in index.samples)
    min_count = _MIN_RECALIBRATION_LABELS if metadata.calibration and has_masks else 1
    has_image_head = metadata.arguments.get("context") or metadata.arguments.get("gate")
    if label_count >= min_count and has_image_head:
        return "drusen.tasks.WeakSupervisionTask"
    if label_count and metadata.calibration:
        log.info(
            "Only the masks are learned from. Labels replace a drusen_score from %d of them up",
            _MIN_RECALIBRATION_LABELS,
        )
    return f"drusen.tasks.{_TASK_BY_MODEL.get(metadata.model, 'SegmentationTask')}"


def select_datamodule_target(task: BaseTask) -> str:
    """Return the default `datamodule._target_`."""
    if task.is_full_batch:
        return "drusen.data.FundusDataModule"
    return "drusen.data.ImageDataModule" if task.uses_labels else "drusen.data.PatchDataModule"


def build_task(job: Job, index: DatasetIndex) -> BaseTask:
    """Build the LightningModule. A new model gets no pretrained weights yet."""
    seed = _get_seed(job)
    torch.manual_seed(seed)
    if not job.config["init"]:
        fine_tuning_keys = "model.training.fine_tuning", "model.training.keep_score"
        job.reject_overrides(fine_tuning_keys, "there is no init checkpoint")
    model, metadata = _build_model(job, index)
    arguments: dict[str, Any] = {"metadata": metadata, "seed": seed}
    if isinstance(model, Network):
        arguments |= _build_optimization(job)
    node = job.config["task"]
    node = node | {"_target_": node.get("_target_") or select_task_target(model, metadata, index)}
    task: BaseTask = instantiate_node(node, "task", model, **arguments)
    if task.uses_labels:
        log.info("Images with a label and no mask are learned from; model.context=0 omits them")
        job.reject_overrides(["loss", "model.training.dice"], "labels have their own losses")
    if isinstance(task, SegmentationTask) and task.preserves_score:
        if TrainingConfig.from_job(job).keep_score and metadata.target == index.target:
            log.info(
                "To keep drusen_score, the modules that compute it, the batch-norm statistics and "
                "the threshold are frozen"
            )
        else:
            task.discard_calibration()
            log.info("Every parameter is trained on the masks, so the model gives no drusen_score")
    return task


def build_datamodule(job: Job, index: DatasetIndex, task: BaseTask) -> FundusDataModule:
    """Build the LightningDataModule for `task`. It reads no image yet."""
    model_config = job.config["model"]
    arguments: dict[str, Any] = {"seed": _get_seed(job), "workers": job.workers}
    node = job.config["datamodule"]
    node = node | {"_target_": node.get("_target_") or select_datamodule_target(task)}
    if isinstance(task.model, Network):
        training = TrainingConfig.from_job(job)
        optional_arguments = {
            "sampling": build_dataclass(
                PatchSamplingConfig, model_config["patches"], "model.patches"
            ),
            "augmentation": build_dataclass(
                AugmentationConfig, model_config["augmentation"], "model.augmentation"
            ),
            "patches_per_image": training.patches_per_photograph,
            "max_epoch_steps": training.epoch_steps,
        }
        parameters = inspect.signature(instantiate_partial(node, "datamodule").func).parameters
        arguments |= {k: v for k, v in optional_arguments.items() if k in parameters}
        job.reject_overrides(
            [key for name, key in _DATAMODULE_KEYS.items() if name not in parameters],
            f"{node['_target_']} takes its settings as +datamodule.KEY=VALUE",
        )
    datamodule: FundusDataModule = instantiate_node(
        node, "datamodule", index, task.metadata.preprocessing, **arguments
    )
    task.configure_datamodule(datamodule)
    return datamodule


def plan_run_length(job: Job, limits: Limits, datamodule: FundusDataModule) -> RunLength:
    """Return the run's length, and set the data module's epoch length to match."""
    if datamodule.full_batch:
        return RunLength()
    length = limits.compute_run_length(
        datamodule.steps_per_epoch,
        TrainingConfig.from_job(job).epochs,
        datamodule.index.source.demonstration,
    )
    datamodule.steps_per_epoch = length.steps_per_epoch
    return length


def load_pretrained_weights(job: Job, task: BaseTask, index: DatasetIndex) -> None:
    """Load the encoder that `model.pretrained` names. The demonstration never downloads."""
    source = job.config["model"].get("pretrained", False)
    if source and not (source is True and index.source.demonstration):
        task.model.load_pretrained(source)


def _get_seed(job: Job) -> int:
    seed: int = convert_value(job.config["seed"], int, "seed")
    require(0 <= seed < 2**32, f"seed must be in [0, 2^32), got {seed}")
    return seed


def _build_optimization(job: Job) -> dict[str, Any]:
    """Return the `loss`, `optimizer`, `scheduler` and `compile` arguments of a gradient task."""
    config = job.config
    compile_mode = TrainingConfig.from_job(job).compile
    # Construct both on a placeholder parameter, so that a bad argument fails before training.
    placeholder = [torch.nn.Parameter(torch.zeros(2, 2))]
    optimizer = instantiate_node(config.get("optimizer"), "optimizer", placeholder)
    scheduler: partial[Any] = partial(ConstantLR, factor=1.0)
    if config.get("scheduler"):
        instantiate_node(config["scheduler"], "scheduler", optimizer)
        scheduler = instantiate_partial(config["scheduler"], "scheduler")
    return {
        "loss": instantiate_node(config.get("loss"), "loss"),
        "optimizer": instantiate_partial(config["optimizer"], "optimizer"),
        "scheduler": scheduler,
        "compile": compile_mode,
    }


def _build_model(job: Job, index: DatasetIndex) -> tuple[Model, CheckpointMetadata]:
    """Return the model of the resumed checkpoint, or of `init`, or a new one."""
    if path := find_architecture_checkpoint(job):
        model, metadata = _load_fixed_model(job, path, "resume")
        require(
            not (metadata.arguments.get("gate") and index.count_label_only_samples()),
            f"{path} is from the label training of 0.1.0, which has been replaced. Its checkpoints "
            "still predict; to train further, pass one as init= with another output_dir",
        )
        return model, metadata
    if not job.config["init"]:
        target = job.config["task"].get("_target_")
        use_labels = (
            getattr(instantiate_partial(job.config["task"], "task").func, "uses_labels", False)
            if target
            else index.count_label_only_samples() > 0
        )
        has_context = use_labels or "model.context" in job.overridden
        return build_configured_model(job.config["model"], has_context)
    model, metadata = _load_fixed_model(job, resolve_checkpoint_path(job.config["init"]), "init")
    require(isinstance(model, Network), f"init: {metadata.model} cannot be fine-tuned")
    return model, metadata


def _load_fixed_model(job: Job, path: Path, key: str) -> tuple[Model, CheckpointMetadata]:
    """Load a checkpoint's model, and reject overrides of its architecture or preprocessing."""
    model, metadata = load_checkpoint(path)
    config = job.config["model"]
    require(
        metadata.model == config["name"],
        f"{key} holds another model, {metadata.model}, not {config['name']}: "
        f"add model={metadata.model}",
    )
    groups = (
        ("model", metadata.arguments, config),
        ("model.preprocessing", asdict(metadata.preprocessing), config["preprocessing"]),
    )
    for group, stored_values, values in groups:
        for name, value in values.items():
            if f"{group}.{name}" in job.overridden and name not in RESERVED_MODEL_KEYS:
                require(name in stored_values, f"{group}.{name} is not a setting")
                require(
                    value == stored_values[name],
                    f"{group}.{name} is {stored_values[name]} in the {key} checkpoint; another "
                    f"model, with {value}, cannot use its weights",
                )
    return model, metadata
