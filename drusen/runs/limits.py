"""Converts the `trainer` keys that limit a run into one limit in steps and one in time."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from drusen.config import convert_value
from drusen.errors import require

LIMIT_KEYS = ("max_time", "max_epochs", "max_steps", "limit_train_batches", "fast_dev_run")
_DEMONSTRATION_STEPS = 600
_DEMONSTRATION_EPOCH_STEPS = 200


@dataclass(frozen=True)
class RunLength:
    """When training validates and stops. A limit that is None does not apply."""

    steps_per_epoch: int = 1
    max_steps: int | None = 1
    max_time: timedelta | None = None


@dataclass(frozen=True)
class Limits:
    """The validated `trainer` limits.

    Attributes:
        epoch_limit: `limit_train_batches`: steps if an int, a fraction of the epoch if a float.
    """

    max_steps: int | None
    max_epochs: int | None
    max_time: timedelta | None
    epoch_limit: int | float | None

    @classmethod
    def from_config(cls, trainer: Mapping[str, Any]) -> Limits:
        """Validate the keys of a `trainer` config."""
        epoch_limit = trainer["limit_train_batches"]
        if not (isinstance(epoch_limit, float) and 0 < epoch_limit <= 1):
            epoch_limit = _parse_count(trainer, "limit_train_batches")
        dev_steps = convert_value(trainer["fast_dev_run"], int, "trainer.fast_dev_run")
        max_steps = min(filter(None, [_parse_count(trainer, "max_steps"), dev_steps]), default=None)
        max_epochs = _parse_count(trainer, "max_epochs")
        return cls(max_steps, max_epochs, _parse_duration(trainer["max_time"]), epoch_limit)

    def compute_run_length(
        self, default_epoch_steps: int, default_epochs: int, is_demonstration: bool = False
    ) -> RunLength:
        """Apply the limits. With none set, the run has `default_epochs`."""
        epoch_steps = default_epoch_steps
        if is_demonstration:
            epoch_steps = min(epoch_steps, _DEMONSTRATION_EPOCH_STEPS)
        if isinstance(self.epoch_limit, float):
            epoch_steps = max(round(self.epoch_limit * epoch_steps), 1)
        elif self.epoch_limit:
            epoch_steps = self.epoch_limit

        step_limits = [self.max_steps, self.max_epochs and self.max_epochs * epoch_steps]
        if not any(step_limits) and not self.max_time:
            step_limits = [default_epochs * epoch_steps, is_demonstration * _DEMONSTRATION_STEPS]
        return RunLength(epoch_steps, min(filter(None, step_limits), default=None), self.max_time)


def _parse_count(trainer: Mapping[str, Any], key: str) -> int | None:
    value: int | None = convert_value(trainer[key], int | None, f"trainer.{key}")
    if value is None or value == -1:  # Lightning's two ways to set no limit.
        return None
    require(value > 0, f"trainer.{key} must be at least 1, got {value}")
    return value


def _parse_duration(value: Any) -> timedelta | None:
    if value is None:
        return None
    try:
        units = "days", "hours", "minutes", "seconds"
        parts = map(int, str(value).split(":"))
        duration = timedelta(
            **(value if isinstance(value, dict) else dict(zip(units, parts, strict=True)))
        )
    except TypeError, ValueError:
        duration = timedelta()
    require(
        duration > timedelta(),
        f"trainer.max_time must be DD:HH:MM:SS, such as 00:00:20:00 for 20 minutes, got {value}",
    )
    return duration
