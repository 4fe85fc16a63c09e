"""Learning-rate schedulers that follow the run's progress, whether its limit is steps or time."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from drusen.errors import require

_INITIAL_FACTOR = 0.01


class ProgressLR(LRScheduler):
    """Sets each learning rate to its base value times `compute_factor(progress)`.

    Attributes:
        progress: The completed fraction of the run. The task sets it before each `step`.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.progress = 0.0
        super().__init__(optimizer)
        self._configured_groups = [dict(group) for group in optimizer.param_groups]

    def restart_at(self, progress: float) -> None:
        """Set the optimiser's hyperparameters to the configured ones at `progress`.

        Resuming overwrites them with the checkpoint's, but the run may have new values or limits.
        """
        self.progress = progress
        for group, configured, lr in zip(
            self.optimizer.param_groups, self._configured_groups, self.get_lr(), strict=True
        ):
            group.update(configured, lr=lr)

    def compute_factor(self, progress: float) -> float:
        """Return the multiplier of the learning rate at `progress` in [0, 1]."""
        raise NotImplementedError

    def get_lr(self) -> list[float | Tensor]:
        return [base_lr * self.compute_factor(self.progress) for base_lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Return no state, so that a resumed run follows its own settings and limits."""
        return {}


class TrapezoidLR(ProgressLR):
    """A linear warm-up, a plateau, and a linear decay to 0.

    Args:
        optimizer: Its learning rates are the plateau's.
        warmup: The fraction of the run that warms up.
        decay: The fraction that decays.
        anneal: If false, the learning rate is constant.
    """

    def __init__(
        self, optimizer: Optimizer, warmup: float, decay: float, anneal: bool = True
    ) -> None:
        require(0 <= warmup <= 1, f"scheduler.warmup must be in [0, 1], got {warmup}")
        require(0 < decay <= 1, f"scheduler.decay must be in (0, 1], got {decay}")
        self.warmup = warmup
        self.decay = decay
        self.anneal = anneal
        super().__init__(optimizer)

    def compute_factor(self, progress: float) -> float:
        if not self.anneal:
            return 1.0
        return min(_compute_warmup_factor(progress, self.warmup), (1 - progress) / self.decay)


class CosineLR(ProgressLR):
    """A linear warm-up over the fraction `warmup` of the run, under a cosine decay to 0."""

    def __init__(self, optimizer: Optimizer, warmup: float) -> None:
        require(0 <= warmup <= 1, f"scheduler.warmup must be in [0, 1], got {warmup}")
        self.warmup = warmup
        super().__init__(optimizer)

    def compute_factor(self, progress: float) -> float:
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return min(_compute_warmup_factor(progress, self.warmup), cosine)


def _compute_warmup_factor(progress: float, warmup: float) -> float:
    return min(_INITIAL_FACTOR + progress / warmup, 1.0) if warmup else 1.0
