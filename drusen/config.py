"""Composes the files in `conf/`, and builds objects from their values.

The files hold every default of training, for the commands and for the Python API alike.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, cast, get_type_hints

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import Container, OmegaConf
from pydantic import TypeAdapter, ValidationError

from drusen.errors import DrusenError, require

# The keys under `model` that are not arguments of the model's constructor.
TRAINING_KEYS = ("patches", "augmentation", "training", "gradient_clip")
RESERVED_MODEL_KEYS = ("name", "pretrained", "preprocessing", *TRAINING_KEYS)


def _select_by_device(cpu_value: Any, gpu_value: Any, *, _root_: Container) -> Any:
    """`${by_device:A,B}`: B once `trainer.accelerator` has been resolved to `cuda`, else A."""
    return gpu_value if OmegaConf.select(_root_, "trainer.accelerator") == "cuda" else cpu_value


OmegaConf.register_resolver("by_device", _select_by_device, replace=True)
OmegaConf.register_resolver("max", lambda *values: max(values), replace=True)


def get_config_directory() -> Path:
    """Return `conf/`: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def compose_config(overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return the resolved config of `drusen-train` with `overrides`, as plain values."""
    return copy.deepcopy(_compose_cached(tuple(overrides)))


@cache
def _compose_cached(overrides: tuple[str, ...]) -> dict[str, Any]:
    # The caller may itself be a Hydra application, and Hydra initialises only once.
    caller_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(get_config_directory())):
            config = hydra.compose("train", list(overrides))
    finally:
        GlobalHydra.instance().hydra = caller_hydra
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def compose_model_config(name: str) -> dict[str, Any]:
    """Return the config of `model=NAME`. A model without a file gets the defaults of a network."""
    if (get_config_directory() / "model" / f"{name}.yaml").is_file():
        return compose_config([f"model={name}"])
    config = compose_config()
    config["model"] = {key: config["model"][key] for key in RESERVED_MODEL_KEYS} | {"name": name}
    return config


def get_model_arguments(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys under `model` that go to the model's constructor."""
    return {key: value for key, value in model_config.items() if key not in RESERVED_MODEL_KEYS}


def convert_value(value: Any, annotation: Any, key: str) -> Any:
    """Return `value` as type `annotation`, or raise an error that names `key`."""
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input ")
        raise DrusenError(f"{key} {reason}, got {value!r}") from None


def convert_arguments(cls: type, values: Mapping[str, Any], group: str) -> dict[str, Any]:
    """Return `values` checked against the signature and the annotations of `cls`."""
    parameters = inspect.signature(cls).parameters
    annotations = get_type_hints(cls.__init__)  # type: ignore[misc]
    for key in values:
        require(
            accepts_keyword(cls, key),
            f"{group}.{key} is not a setting; valid keys are {', '.join(parameters)}",
        )
    return {
        key: convert_value(value, annotations.get(key, Any), f"{group}.{key}")
        for key, value in values.items()
    }


def build_dataclass[T](cls: type[T], values: Mapping[str, Any], group: str) -> T:
    """Return `cls(**values)`, with errors that name the keys as `group.KEY`."""
    return cls(**convert_arguments(cls, values, group))


def accepts_keyword(function: Callable[..., Any], name: str) -> bool:
    """Return whether `function` can be called with the keyword argument `name`."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def instantiate_partial(node: Any, key: str) -> partial[Any]:
    """Return the `_target_` of a config node with the node's other keys bound as arguments."""
    require(
        isinstance(node, Mapping) and node.get("_target_"),
        f"{key} must have a _target_, got {node!r}",
    )
    try:
        factory: partial[Any] = instantiate(
            {**node, "_partial_": True},
            _convert_="all",
            _execution_whitelist_=list(_find_targets(node)),
        )
    except (InstantiationException, ImportError) as error:
        raise DrusenError(f"{key}: {error}") from None
    for name in factory.keywords:
        require(
            accepts_keyword(factory.func, name),
            f"{key}.{name} is not an argument of {node['_target_']}",
        )
    return partial(factory.func, *factory.args, **factory.keywords)  # Hydra's cannot be pickled.


def instantiate_node(node: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    """Call the `_target_` of a config node. An invalid argument raises an error naming `key`."""
    factory = instantiate_partial(node, key)
    try:
        return factory(*args, **kwargs)
    except (TypeError, ValueError, ImportError) as error:
        raise DrusenError(f"{key}: {error}") from None


def _find_targets(node: Any) -> Iterator[str]:
    if isinstance(node, Mapping):
        if "_target_" in node:
            yield node["_target_"]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _find_targets(child)
