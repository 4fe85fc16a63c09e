"""One job's config: resolved for this machine, and checked for keys that nothing reads."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from drusen.config import TRAINING_KEYS, accepts_keyword, convert_value
from drusen.errors import DrusenError, require
from drusen.io.files import read_json
from drusen.models.base import Model, Network
from drusen.models.registry import get_model_class
from drusen.runs.directory import LAST_CHECKPOINT, RUN_RECORD
from drusen.runs.hardware import resolve_hardware
from drusen.runs.overrides import parse_overrides

_GRADIENT_GROUPS = ("loss", "optimizer", "scheduler")
_TOP_LEVEL_KEYS = {
    "evaluate": {"output_dir", "checkpoint", "dataset", "trainer"},
    "train": {
        *("output_dir", "seed", "resume", "init", "dataset", "second_test", "model", "trainer"),
        *(*_GRADIENT_GROUPS, "task", "datamodule", "callbacks", "logger", "report", "rank_sweep"),
    },
}
# Keys that take effect only through an interpolation in another group.
_INTERPOLATED_KEYS = (
    "model.gradient_clip",
    *(
        f"model.training.{name}"
        for name in ("lr", "weight_decay", "anneal", "dice", "average", "patience")
    ),
)


@dataclass(frozen=True)
class Job:
    """A job as plain values.

    Attributes:
        command: `train` or `evaluate`.
        config: The resolved config.
        directory: The job's output directory.
        overrides: The command line's overrides.
        choices: The option selected in each config group.
        hydra_yaml: Hydra's own config.
        shares_overrides: Whether the overrides also serve other jobs, which may read other keys.
        defaults_accelerator: The accelerator for which `${by_device:...}` was resolved.
    """

    command: str
    config: dict[str, Any]
    directory: Path
    overrides: list[str] = field(default_factory=list)
    choices: dict[str, str] = field(default_factory=dict)
    hydra_yaml: str = ""
    shares_overrides: bool = False
    defaults_accelerator: str = "cpu"

    @classmethod
    def from_config(cls, command: str, config: DictConfig) -> Job:
        """Resolve a composed config, with the running Hydra job's overrides if there is one."""
        directory = Path(config.output_dir)
        overrides: list[str] = []
        choices: dict[str, str] = {}
        hydra_yaml = ""
        is_shared = bool(config.get("resume"))  # Resuming replays a sweep's shared overrides.
        if HydraConfig.initialized():
            hydra = HydraConfig.get()
            directory = Path(hydra.runtime.output_dir)
            overrides = list(hydra.overrides.task)
            # Groups with a slash are Hydra's own.
            choices = {k: v for k, v in hydra.runtime.choices.items() if v and "/" not in k}
            hydra_yaml = OmegaConf.to_yaml({"hydra": hydra})
            is_shared |= hydra.mode == RunMode.MULTIRUN

        config = copy.deepcopy(config)
        overridden = parse_overrides(overrides)
        trainer = resolve_hardware(config.trainer)
        accelerator = _read_defaults_accelerator(directory, config) or trainer["accelerator"]
        with read_write(config), open_dict(config):
            config.pop("hydra", None)
            config.output_dir = str(directory).replace("${", "\\${")
            config.trainer.accelerator = accelerator
            if command == "train":
                _adapt_to_model(config, overridden, is_shared)
        _reject_unread_keys(command, config, overridden)
        values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
        values["trainer"] |= trainer
        return cls(
            command, values, directory, overrides, choices, hydra_yaml, is_shared, accelerator
        )

    @property
    def overridden(self) -> dict[str, str]:
        """The overrides' values by key."""
        return parse_overrides(self.overrides)

    def reject_overrides(self, keys: Sequence[str], reason: str) -> None:
        """Raise an error if one of `keys`, or a key under one, is overridden for this job alone."""
        prefixes = tuple(f"{key}." for key in keys)
        unread = [key for key in self.overridden if f"{key}.".startswith(prefixes)]
        require(self.shares_overrides or not unread, f"nothing reads {', '.join(unread)}: {reason}")

    @property
    def workers(self) -> int | Literal["auto"]:
        """The validated `dataset.workers`."""
        value = self.config["dataset"]["workers"]
        require(
            value == "auto" or (isinstance(value, int) and value >= 0),
            f"dataset.workers must be auto or at least 0, got {value!r}",
        )
        return cast(int | Literal["auto"], value)

    @property
    def resume_path(self) -> Path | None:
        """The checkpoint that `resume` names."""
        return Path(self.config["resume"]) if self.config.get("resume") else None


def _read_defaults_accelerator(directory: Path, config: DictConfig) -> str | None:
    """A resumed run keeps its batch size and learning rate on another type of device."""
    if config.get("resume"):
        directory = Path(config.resume).absolute().parent.parent
    if not (directory / LAST_CHECKPOINT).exists():
        return None
    # Format 1 had the CPU's defaults on every device.
    return str(read_json(directory / RUN_RECORD).get("defaults_accelerator", "cpu"))


def _adapt_to_model(config: DictConfig, overridden: Mapping[str, str], is_shared: bool) -> None:
    """Remove the keys that the model does not use, and scale the learning rate for `init`."""
    model_class = get_model_class(config.model.name)
    if issubclass(model_class, Model) and not issubclass(model_class, Network):
        unused_keys = [group for group in _GRADIENT_GROUPS if config.pop(group, None) is not None]
        unused_keys += [f"model.{k}" for k in TRAINING_KEYS if config.model.pop(k, None)]
        # The jobs of a sweep over models share their overrides.
        require(
            is_shared or not unused_keys,
            f"{config.model.name} is fitted without gradients, so nothing reads "
            + ", ".join(unused_keys),
        )
        return
    require(
        all(key in config.model for key in ("patches", "augmentation", "training")),
        f"the config of {config.model.name} needs `defaults: [/network_base@_here_, _self_]`",
    )
    for group in _GRADIENT_GROUPS:
        if f"{group}._target_" in overridden:
            _drop_unaccepted_defaults(config[group], group, overridden)
    training = config.model.training
    training.lr = convert_value(training.lr, float, "model.training.lr")
    if config.init and "model.training.lr" not in overridden:
        training.lr *= convert_value(training.fine_tuning, float, "model.training.fine_tuning")


def _drop_unaccepted_defaults(node: DictConfig, group: str, overridden: Mapping[str, str]) -> None:
    """With `GROUP._target_=X`, drop the default option's arguments that X does not take."""
    try:
        target = get_object(node._target_)
    except ImportError:
        raise DrusenError(f"{group}._target_: cannot import {node._target_}") from None
    for name in list(map(str, node)):
        is_default = not name.startswith("_") and f"{group}.{name}" not in overridden
        if is_default and not accepts_keyword(target, name):
            del node[name]


def _reject_unread_keys(command: str, config: DictConfig, overridden: Mapping[str, str]) -> None:
    text = json.dumps(OmegaConf.to_container(config))

    def is_interpolated(key: str) -> bool:
        return bool(re.search(rf"\$\{{(oc\.select:)?{re.escape(key)}[.,}}]", text))

    for key in map(str, config):
        require(
            key in _TOP_LEVEL_KEYS[command] or is_interpolated(key),
            f"{key} is not a setting; valid keys are {', '.join(sorted(_TOP_LEVEL_KEYS[command]))}",
        )
    for key in overridden.keys() & _INTERPOLATED_KEYS:
        require(
            OmegaConf.select(config, key) is None or is_interpolated(key),
            f"nothing reads {key}: the config that it feeds was replaced or overridden",
        )
