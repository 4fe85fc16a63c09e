"""Float32 arithmetic that is the same on every device."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# torch's precision settings are global, so the first thread to enter sets them, and the last to
# exit restores them.
_lock = threading.Lock()
_restore_stack = ExitStack()
_entry_count = 0


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast and, on CUDA, the TF32 that cuDNN's convolutions use by default."""
    with torch.autocast(device.type, enabled=False), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(_disable_tf32())
        yield


@contextmanager
def _disable_tf32() -> Iterator[None]:
    global _entry_count
    with _lock:
        _entry_count += 1
        # A setting inherits from its parent until it is assigned, and an assignment cannot be
        # undone. From the root down, only those that the caller has assigned are overwritten.
        backends: Any = torch.backends
        for backend in backends, backends.cudnn, backends.cudnn.conv:
            if (precision := backend.fp32_precision) != "ieee":
                _restore_stack.callback(setattr, backend, "fp32_precision", precision)
                backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            _entry_count -= 1
            if not _entry_count:
                _restore_stack.close()
