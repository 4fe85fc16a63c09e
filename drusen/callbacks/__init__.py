"""The callbacks that Lightning lacks, and adjustments to those it has."""

from drusen.callbacks.checkpointing import AtomicCheckpointIO, BestCheckpoint, LatestCheckpoint
from drusen.callbacks.image_logging import ImageLogger
from drusen.callbacks.interruption import InterruptionHandler
from drusen.callbacks.loss_guard import NonFiniteLossGuard
from drusen.callbacks.progress import LineProgress
from drusen.callbacks.result_writing import ResultWriter
from drusen.callbacks.scalar_logging import HyperparameterLogger, ThroughputLogger
from drusen.callbacks.weight_averaging import ProportionalEMA

__all__ = [
    "AtomicCheckpointIO",
    "BestCheckpoint",
    "HyperparameterLogger",
    "ImageLogger",
    "InterruptionHandler",
    "LatestCheckpoint",
    "LineProgress",
    "NonFiniteLossGuard",
    "ProportionalEMA",
    "ResultWriter",
    "ThroughputLogger",
]
