"""Models by name. A checkpoint can name nothing else, so loading one runs no code of its choice."""

import inspect
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import torch
from torch import nn

from drusen.errors import DrusenError, require
from drusen.models.base import Model, ModuleAdapter, as_model

_ENTRY_POINT_GROUP = "drusen.models"
BUILT_IN = {
    "drw": "drusen.models.drw:DeepRandomWalk",
    "drw_paper": "drusen.models.drw_paper:PaperRandomWalk",
    "halt": "drusen.models.baselines.halt:Halt",
    "liu": "drusen.models.baselines.liu:Liu",
    "sfl": "drusen.models.sfl:SupervisedFeatures",
    "smp": "drusen.models.smp:SMPNetwork",
    "teacher": "drusen.models.teacher:Teacher",
    "unet": "drusen.models.unet:UNet",
    "zheng": "drusen.models.baselines.zheng:Zheng",
}
_registered: dict[str, type[nn.Module]] = {}


def register(name: str, model_class: type[nn.Module]) -> None:
    """Add a model for this process. A package adds one through the `drusen.models` entry point."""
    _registered[name] = model_class


def get_model_class(name: str) -> type[nn.Module]:
    """Import the class that is registered as `name`."""
    if name in _registered:
        return _registered[name]
    points = {key: EntryPoint(key, target, _ENTRY_POINT_GROUP) for key, target in BUILT_IN.items()}
    if name not in points:
        points |= {point.name: point for point in entry_points(group=_ENTRY_POINT_GROUP)}
    require(
        name in points,
        f"no model named {name} is installed; the models are {', '.join([*points, *_registered])}",
    )
    model_class: type[nn.Module] = points[name].load()
    return model_class


def complete_arguments(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Add the constructor's defaults, which a later release may change, to `arguments`."""
    signature = inspect.signature(get_model_class(name))
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise DrusenError(f"the model {name} {error}") from None
    defaults = {
        key: parameter.default
        for key, parameter in signature.parameters.items()
        if parameter.default is not parameter.empty
    }
    # Configs hold lists, so a tuple default would compare unequal to the same value from a config.
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in (defaults | dict(arguments)).items()
    }


def build_model(name: str, arguments: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
    """Construct a model, and return it with its complete arguments."""
    all_arguments = complete_arguments(name, arguments)
    model = as_model(get_model_class(name)(**arguments))
    if not isinstance(model, ModuleAdapter):
        model.to(memory_format=torch.channels_last)
    vars(model)["_registry_entry"] = name, all_arguments
    return model, all_arguments


def describe_model(model: nn.Module) -> tuple[str, dict[str, Any]] | None:
    """Return the name and arguments that `build_model` made the model from, if it did."""
    return vars(model).get("_registry_entry")
