"""Device-agnostic tensor operations."""

from drusen.ops.tiling import predict_windows, sliding_window_inference
from drusen.ops.transition import Affinity, Transition
from drusen.ops.walk import random_walk

__all__ = ["Affinity", "Transition", "predict_windows", "random_walk", "sliding_window_inference"]
