"""DataLoader parts: a sampler for exact resumption, and workers that outlive a signal."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import cv2
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

# Explicit, because joblib's launcher sets a default that DataLoader cannot use.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class StepSampler(DistributedSampler[int]):
    """Yields consecutive batch indices from the trainer's step on, so a run resumes mid-epoch.

    Ranks share the indices and differ by their dataset's seed. Being a `DistributedSampler` stops
    Lightning from sharding the indices.
    """

    def __init__(self, steps_per_epoch: int, trainer: Trainer | None) -> None:
        self.batches_per_step = trainer.accumulate_grad_batches if trainer else 1
        indices: Any = range(steps_per_epoch * self.batches_per_step)
        super().__init__(indices, num_replicas=1, rank=0, shuffle=False)
        self.trainer = trainer

    def __iter__(self) -> Iterator[int]:
        start = self.trainer.global_step * self.batches_per_step if self.trainer else 0
        return iter(range(start, start + len(self)))


def build_loader(
    dataset: Dataset[Any], sampler: Sampler[int], worker_count: int, pin_memory: bool
) -> DataLoader[Any]:
    """Return a loader for a dataset whose items are whole batches."""
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        pin_memory=pin_memory,
        worker_init_fn=_initialize_worker,
        multiprocessing_context=_START_METHOD if worker_count else None,
    )


def _initialize_worker(worker_index: int) -> None:
    cv2.setNumThreads(0)
    # Ctrl-C and Slurm signal the workers too, but they must run until the checkpoint is saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_parent_sigterm, daemon=True).start()


def _exit_on_parent_sigterm() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
