"""The arguments of `drusen-predict`, and the checks that need no image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from drusen.errors import require
from drusen.io.masks import MaskFormat
from drusen.study.inputs import find_input_images
from drusen.study.metadata import validate_scale
from drusen.study.migration import is_study
from drusen.study.outputs import OUTPUT_NAMES


@dataclass(frozen=True)
class Request:
    """What one command is asked to do. docs/measuring.md explains each field."""

    inputs: Sequence[str]
    out: Path
    checkpoint: str | None = None
    probabilities: bool = False
    report: bool = True
    masks: Path | None = None
    mask_format: MaskFormat = field(default_factory=MaskFormat)
    manifest: Path | None = None
    um_per_px: float | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        require(self.inputs or self.manifest, "name images or directories, or a --manifest")
        if self.um_per_px is not None:
            validate_scale(self.um_per_px, "--um-per-px")
        if self.masks is None:
            require(
                self.mask_format == MaskFormat(),
                "--mask-value, --invert-masks and --mask-orientation need --masks",
            )
            return
        require(self.masks.is_dir(), f"--masks: there is no directory {self.masks}")
        require(
            not (self.checkpoint or self.probabilities),
            "--masks uses no model: leave out --checkpoint and --probabilities",
        )
        require(
            not self.masks.resolve().is_relative_to((self.out / "masks").resolve()),
            "--masks are among the outputs, which would replace them: copy them elsewhere first",
        )

    def find_images(self) -> dict[str, str]:
        """By location, the label of each image in `inputs`, apart from the masks."""
        outputs = [self.out / name for name in OUTPUT_NAMES] if is_study(self.out) else []
        labels = find_input_images(self.inputs, outputs) if self.inputs else {}
        if not (labels and self.masks):
            return labels
        masks = self.masks.resolve()
        labels = {
            key: label for key, label in labels.items() if not Path(key).is_relative_to(masks)
        }
        require(labels, "--masks must not be the images' own directory")
        return labels

    def list_subdirectories(self) -> list[str]:
        """The directories under `out` that this batch writes in."""
        is_used = {"masks": True, "probabilities": self.probabilities, "report": self.report}
        return [name for name in is_used if is_used[name]]
