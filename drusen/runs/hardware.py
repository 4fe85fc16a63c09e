"""Resolves the accelerator, the devices, the precision and the cluster environment."""

import itertools
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)
from omegaconf import DictConfig

from drusen.errors import require

_PRECISIONS = ("auto", "32", "32-true", "16", "16-mixed", "bf16", "bf16-mixed")


def resolve_hardware(trainer: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `accelerator` and any changed `devices` for this machine, after validation."""
    accelerator = trainer["accelerator"]
    has_gpu = torch.cuda.is_available()
    require(
        has_gpu or accelerator not in ("gpu", "cuda"),
        "this trainer needs a GPU, but PyTorch finds none: use trainer=cpu, or install a CUDA "
        "build of torch on a machine that has one",
    )
    require(
        str(trainer["precision"]) in _PRECISIONS,
        f"trainer.precision must be auto, 32, bf16-mixed or 16-mixed, got {trainer['precision']}",
    )
    require(
        trainer["strategy"] in ("auto", "ddp"),
        f"trainer.strategy must be auto or ddp, got {trainer['strategy']}",
    )
    if accelerator in ("auto", "gpu"):  # Not MPS: the solver and the metrics need float64.
        accelerator = "cuda" if has_gpu else "cpu"
    if accelerator == "cpu" and trainer["devices"] == "auto":
        return {"accelerator": accelerator, "devices": 1 if trainer["strategy"] == "auto" else 2}
    return {"accelerator": accelerator}


def get_device(trainer: Mapping[str, Any]) -> torch.device:
    """Return the first device of a job's `trainer` config."""
    devices = trainer["devices"]
    if isinstance(devices, list):
        return torch.device(trainer["accelerator"], devices[0])
    return torch.device(trainer["accelerator"])


def select_mixed_precision(accelerator: str) -> str:
    """Return the fastest precision that the accelerator supports natively."""
    if accelerator == "cpu":  # Emulated bfloat16 is far slower than float32.
        return "bf16-mixed" if torch.cpu._is_avx512_bf16_supported() else "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def count_slurm_tasks() -> int:
    """Return how many copies of this command `srun` started; 1 in a batch script itself."""
    if "SLURM_STEP_ID" not in os.environ:
        return 1
    return int(os.getenv("SLURM_STEP_NUM_TASKS") or os.getenv("SLURM_NTASKS") or 1)


def select_cluster_environment() -> ClusterEnvironment | None:
    """Under Slurm, return the environment that fits how the command was started."""
    if not SLURMEnvironment.detect():
        return None
    if count_slurm_tasks() == 1:  # Lightning starts any other ranks itself.
        return LightningEnvironment()
    require(
        "SLURM_NTASKS_PER_NODE" in os.environ,
        f"srun started {count_slurm_tasks()} tasks with --ntasks. Use --ntasks-per-node=N with "
        "trainer=ddp trainer.devices=N, or one task with --cpus-per-task",
    )
    return SLURMEnvironment(auto_requeue=False)


@contextmanager
def reserve_gpu(trainer: DictConfig, sweep_directory: Path) -> Iterator[None]:
    """Set `trainer.devices` so that the concurrent jobs of a sweep spread over the visible GPUs.

    A job holds the lowest free slot until it ends, and slot n uses GPU n modulo the GPU count.
    """
    gpu_count = torch.cuda.device_count()
    if gpu_count < 2 or trainer.accelerator == "cpu" or trainer.devices != 1:
        yield
        return
    for slot in itertools.count():
        lock = FileLock(sweep_directory / ".slots" / f"{socket.gethostname()}-{slot}.lock")
        with suppress(Timeout):
            lock.acquire(timeout=0)
            break
    trainer.devices = [slot % gpu_count]
    try:
        yield
    finally:
        lock.release()
