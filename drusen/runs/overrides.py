"""Hydra's overrides as text, and their upgrade from earlier releases."""

from collections.abc import Iterable
from pathlib import Path

from omegaconf import OmegaConf

_RENAMED_KEYS = {"model.training.optimizer": "optimizer"}
_REMOVED_PREFIXES = ("model.labels.", "model.gate=")


def parse_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Return each override's value without its quotes, by its key without any `+`."""
    pairs = (override.lstrip("+").partition("=") for override in overrides)
    return {key: value.strip("'\"") for key, _, value in pairs}


def read_stored_overrides(run_directory: Path) -> list[str] | None:
    """Return a run's overrides with today's keys, or None if it has stored none."""
    path = run_directory / ".hydra" / "overrides.yaml"
    if not path.is_file():
        return None
    overrides = []
    for override in map(str, OmegaConf.load(path)):
        key, _, value = override.lstrip("+").partition("=")
        if key in _RENAMED_KEYS:
            overrides.append(f"{_RENAMED_KEYS[key]}={value}")
        elif not override.lstrip("+").startswith(_REMOVED_PREFIXES):
            overrides.append(override)
    return overrides
