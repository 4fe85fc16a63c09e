"""Device selection, and the context in which every network runs at inference."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from drusen.errors import DrusenError
from drusen.ops.precision import use_full_precision

_FORWARD_LOCK = threading.Lock()


def find_device(name: str) -> torch.device:
    """Return the device called `name`, or the best one for `auto`, once it is known to work."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except RuntimeError, AssertionError, ImportError:
        raise DrusenError(f"the device {name} is not available here") from None


@contextmanager
def use_inference_mode(device: torch.device) -> Iterator[None]:
    """Run a forward pass in float32 without gradients, in one thread at a time.

    A forward pass uses every core, or the whole GPU, by itself. Full precision makes a threshold
    that was chosen in training mean the same afterwards.
    """
    with _FORWARD_LOCK, torch.inference_mode(), use_full_precision(device):
        yield
