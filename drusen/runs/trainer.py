"""Builds Lightning's Trainer, with its loggers and callbacks, from a job's config."""

import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import LearningRateMonitor, ProgressBar, Timer, TQDMProgressBar
from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.strategies import DDPStrategy

from drusen.callbacks import (
    BestCheckpoint,
    HyperparameterLogger,
    InterruptionHandler,
    LatestCheckpoint,
    LineProgress,
    NonFiniteLossGuard,
)
from drusen.config import instantiate_node
from drusen.errors import DrusenError, require
from drusen.runs.directory import BEST_CHECKPOINT, LAST_CHECKPOINT
from drusen.runs.distributed import is_distributed
from drusen.runs.hardware import (
    count_slurm_tasks,
    select_cluster_environment,
    select_mixed_precision,
)
from drusen.runs.job import Job
from drusen.runs.limits import LIMIT_KEYS, Limits, RunLength
from drusen.runs.record import RunRecord
from drusen.runs.resume import RunCheckpointIO

_EPOCH_LENGTH_ADVICE = "set model.training.epoch_steps"
# Trainer arguments that the command sets itself, and what to use in their place.
_RESERVED_ARGUMENTS = {
    "logger": "use logger=NAME, or +logger.NAME._target_=CLASS",
    "callbacks": "use +callbacks.NAME._target_=CLASS",
    "default_root_dir": "set output_dir",
    "val_check_interval": _EPOCH_LENGTH_ADVICE,
    "check_val_every_n_epoch": _EPOCH_LENGTH_ADVICE,
    "overfit_batches": "train on a smaller data set",
    "min_epochs": "set model.training.patience",
    "min_steps": "set model.training.patience",
    "plugins": "the command sets its own",
    "enable_checkpointing": "checkpoints are always written",
    "enable_autolog_hparams": "the command logs its overrides",
    "use_distributed_sampler": "the data module shards the data",
}


class OptionalDDPStrategy(DDPStrategy):
    """DDP that also accepts a task without parameters to train, which torch's wrapper rejects."""

    def configure_ddp(self) -> None:
        assert self.model is not None
        if any(parameter.requires_grad for parameter in self.model.parameters()):
            super().configure_ddp()


def validate_trainer_config(config: Mapping[str, Any]) -> Limits:
    """Reject the keys that would not take effect, and return the limits."""
    parameters = inspect.signature(Trainer.__init__).parameters
    for key in config:
        require(key in parameters, f"trainer.{key} is not an argument of Lightning's Trainer")
        require(
            key not in _RESERVED_ARGUMENTS,
            f"trainer.{key} cannot be set: {_RESERVED_ARGUMENTS.get(key)}",
        )
    return Limits.from_config(config)


def build_loggers(job: Job) -> list[Logger]:
    """Instantiate the `logger` group."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return _instantiate_group(job, "logger", Logger)


def build_callbacks(job: Job, loggers: Sequence[Logger]) -> list[Callback]:
    """Instantiate the `callbacks` group, and add those that every training run needs."""
    callbacks: list[Callback] = _instantiate_group(job, "callbacks", Callback)
    if not loggers:
        callbacks = [each for each in callbacks if not isinstance(each, LearningRateMonitor)]
    interruption = InterruptionHandler()
    best_checkpoint = BestCheckpoint(job.directory / BEST_CHECKPOINT)
    return [
        interruption,
        NonFiniteLossGuard(),
        *callbacks,
        HyperparameterLogger(_get_hyperparameters(job), best_checkpoint),
        best_checkpoint,
        LatestCheckpoint(job.directory / LAST_CHECKPOINT, interruption),
    ]


def build_fit_trainer(
    record: RunRecord,
    length: RunLength,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger],
    mixed_precision: bool,
) -> Trainer:
    """Return the trainer of a training job. `mixed_precision` applies if `precision` is `auto`."""
    job = record.job
    config = job.config["trainer"]
    checkpoint_io = RunCheckpointIO(record, length.steps_per_epoch)
    arguments: dict[str, Any] = {"max_steps": length.max_steps or -1, "logger": list(loggers)}
    if config["precision"] == "auto" and mixed_precision:
        arguments["precision"] = select_mixed_precision(config["accelerator"])
    if not mixed_precision:  # Lightning rejects both under manual optimisation.
        arguments |= {"gradient_clip_val": None, "accumulate_grad_batches": 1}
    # As a count, this makes a user's EarlyStopping check after validation. By default it checks at
    # each epoch's end, and a resumed run repeats that hook without any metrics.
    batches_per_step = (config | arguments)["accumulate_grad_batches"]
    arguments["val_check_interval"] = length.steps_per_epoch * batches_per_step
    timer = Timer(length.max_time, verbose=False)
    return _create_trainer(job, [timer, *callbacks], [checkpoint_io], **arguments)


def build_test_trainer(job: Job) -> Trainer:
    """Return the trainer of an evaluation job."""
    training_keys = *LIMIT_KEYS, "gradient_clip_val", "accumulate_grad_batches", "sync_batchnorm"
    job.reject_overrides([f"trainer.{key}" for key in training_keys], "evaluate does not train")
    callbacks = [InterruptionHandler()]
    return _create_trainer(job, callbacks, [], logger=False, enable_checkpointing=False)


def get_training_seconds(trainer: Trainer) -> float:
    """Return the time spent training and validating, over all resumptions."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return next(each for each in callbacks if isinstance(each, Timer)).time_elapsed()


@contextmanager
def close_loggers(trainer: Trainer) -> Iterator[None]:
    """End a W&B run on exit. Lightning leaves it open, and a sweep's next job would join it."""
    try:
        yield
    finally:
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger) and trainer.is_global_zero:
                logger.experiment.finish()


def _create_trainer(
    job: Job, callbacks: Sequence[Callback], plugins: Sequence[Any], **arguments: Any
) -> Trainer:
    config: dict[str, Any] = {"num_sanity_val_steps": 0, "enable_model_summary": False}
    config |= {key: value for key, value in job.config["trainer"].items() if key not in LIMIT_KEYS}
    if config["precision"] == "auto":
        config["precision"] = "32-true"
    if config["deterministic"] is True:  # Unpooling and medians have no deterministic GPU kernel.
        config["deterministic"] = "warn"
    if is_distributed(config):
        config["strategy"] = OptionalDDPStrategy()
    if config["enable_progress_bar"] and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks = [*callbacks, TQDMProgressBar() if sys.stdout.isatty() else LineProgress()]
    cluster = select_cluster_environment()
    try:
        trainer = Trainer(
            **config | arguments,
            callbacks=list(callbacks),
            plugins=[*plugins, cluster] if cluster else list(plugins),
            max_epochs=-1,
            # Under Slurm, Lightning resumes from any hpc_ckpt_*.ckpt in this directory.
            default_root_dir=job.directory / BEST_CHECKPOINT.parent,
            enable_autolog_hparams=False,
        )
        if cluster:
            cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise DrusenError(f"trainer: {error}") from None
    rank_count = trainer.num_devices * trainer.num_nodes
    require(
        count_slurm_tasks() in (1, rank_count),
        f"srun started {count_slurm_tasks()} tasks, but trainer.devices times trainer.num_nodes "
        f"is {rank_count}: add trainer=ddp and match them, or start one task",
    )
    return trainer


def _instantiate_group(job: Job, group: str, base_class: type) -> list[Any]:
    """Instantiate each entry of a group, unless it is null or its `enabled` is false."""
    entries = job.config.get(group) or {}
    require(isinstance(entries, dict), f"{group} must map names to configs, got {entries!r}")
    instances = []
    for name, node in entries.items():
        key = f"{group}.{name}"
        if isinstance(node, dict):
            node = dict(node)
            if not node.pop("enabled", True):
                if f"{key}.enabled" not in job.overridden:
                    # A false value may be what disables the entry.
                    keys = [f"{key}.{argument}" for argument, value in node.items() if value]
                    job.reject_overrides(keys, f"{key}.enabled is false")
                node = None
        if node is not None:
            instances.append(instance := instantiate_node(node, key))
            require(
                isinstance(instance, base_class),
                f"{key} must be a Lightning {base_class.__name__}, got {type(instance).__name__}",
            )
    return instances


def _get_hyperparameters(job: Job) -> dict[str, Any]:
    """Return the groups' options and the overridden keys: the same keys for each job of a sweep."""
    hyperparameters: dict[str, Any] = {
        **{group: str(option) for group, option in job.choices.items()},
        "seed": job.config["seed"],
    }
    for key, text in job.overridden.items():
        if key in hyperparameters or key in ("output_dir", "resume"):
            continue
        value: Any = job.config
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        hyperparameters[key] = value if isinstance(value, int | float | str) else text
    return hyperparameters
