"""From a mask and landmarks to ETDRS areas, drusen sizes and the stage. Imports no torch."""

from drusen.grading.grade import Grading, grade

__all__ = ["Grading", "grade"]
