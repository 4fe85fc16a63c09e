"""The LightningModules."""

from drusen.tasks.base import BaseTask
from drusen.tasks.baseline import BaselineTask
from drusen.tasks.deep_random_walk import DeepRandomWalkTask
from drusen.tasks.segmentation import SegmentationTask
from drusen.tasks.sfl import SFLTask
from drusen.tasks.weak_supervision import WeakSupervisionTask

__all__ = [
    "BaseTask",
    "BaselineTask",
    "DeepRandomWalkTask",
    "SFLTask",
    "SegmentationTask",
    "WeakSupervisionTask",
]
