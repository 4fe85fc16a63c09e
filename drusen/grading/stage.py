"""The Beckman stage from the widths of the drusen in the grid."""

from collections.abc import Sequence
from dataclasses import dataclass

from drusen.grading.lesions import SIZE_CLASSES

STAGES = ("none", "ageing", "early", "intermediate")  # By the largest size class in the grid.
AMD_STAGES = STAGES[2:]
# Below this `drusen_score`, a model's mask does not establish AMD.
MIN_AMD_SCORE = 0.3


@dataclass(frozen=True)
class StageRule:
    """Which drusen set the stage. The default is Beckman's own rule: the widest one.

    Attributes:
        min_count: A size class sets a stage of AMD only if this many drusen reach it.
        allows_amd: If false, the stage is at most `ageing`.
    """

    min_count: int = 1
    allows_amd: bool = True

    @classmethod
    def for_model_mask(cls, drusen_score: float | None) -> StageRule:
        """Return the rule under which one false mark, or a doubtful eye, is not staged as AMD."""
        return cls(min_count=2, allows_amd=drusen_score is None or drusen_score >= MIN_AMD_SCORE)

    def get_stage(self, widths_um: Sequence[float]) -> str:
        """Return one of `STAGES`."""
        if not widths_um:
            return "none"
        if len(widths_um) < self.min_count or not self.allows_amd:
            return "ageing"
        width = sorted(widths_um)[-self.min_count]
        return STAGES[sum(width >= minimum for minimum in SIZE_CLASSES.values())]

    def describe_exclusion(self, widths_um: Sequence[float]) -> str | None:
        """Return a message if this rule gives a lower stage than the widest druse would."""
        if self.get_stage(widths_um) == (unconfirmed := StageRule().get_stage(widths_um)):
            return None
        reason = "it is the only one of its size" if self.allows_amd else "drusen_score is low"
        return (
            f"a mark of {max(widths_um):.0f} micrometres would make the stage {unconfirmed}, "
            f"but {reason}"
        )
