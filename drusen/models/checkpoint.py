"""The checkpoint format: Lightning's dictionary, with a `drusen` entry that describes the model."""

import math
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from drusen.errors import DrusenError, require
from drusen.models.base import Model
from drusen.models.registry import build_model, complete_arguments
from drusen.preprocessing.pipeline import Preprocessing

FORMAT = 2
BUNDLED_DIRECTORY = Path(__file__).with_name("bundled")
_MODEL_PREFIX = "model."
_FORMAT_1_GATE_BUFFERS = {"pivot": "image_threshold", "pull": "image_logit_weight"}


@dataclass
class CheckpointMetadata:
    """Everything but the weights that is needed to use a model.

    Attributes:
        model: Its name in the registry; empty for a module that was not built from the registry.
        arguments: Its constructor's arguments.
        preprocessing: The preprocessing that its input needs.
        target: The lesion type that it was trained on.
        demonstration: Whether it was trained on the simulated dataset only.
        version: The release that trained it.
        seen: Perceptual hashes of the images that it, or a model that it was initialised from,
            was trained or validated on.
        threshold: A pixel is in the mask from this probability up.
        validation: Its validation metrics.
        calibration: The Platt slope and offset that map `image_logit` to log-odds.
        auxiliary_calibration: The same for `other_lesion` and `ungradable`, each of which is
            absent if its head had no labels.
    """

    model: str
    arguments: dict[str, Any]
    preprocessing: Preprocessing
    target: str
    demonstration: bool
    version: str
    seen: list[str] = field(default_factory=list)
    threshold: float = 0.5
    validation: dict[str, float] = field(default_factory=dict)
    calibration: list[float] | None = None
    auxiliary_calibration: dict[str, list[float]] = field(default_factory=dict)

    @property
    def monitor(self) -> str:
        """The validation metric that selects the checkpoint: AUPR, if there were masks."""
        return "image_auroc" if math.isnan(self.validation.get("aupr", math.nan)) else "aupr"

    @property
    def monitor_value(self) -> float:
        """The value of `monitor`."""
        return self.validation[self.monitor]

    def compute_drusen_score(self, image_logit: float | None) -> float | None:
        """Map `image_logit` to the probability of drusen; None for an uncalibrated model."""
        return _apply_calibration(self.calibration, image_logit)

    def compute_auxiliary_score(self, name: str, logit: float | None) -> float | None:
        """Map the logit of the head `name` to a probability; None for an uncalibrated head."""
        return _apply_calibration(self.auxiliary_calibration.get(name), logit)

    def has_same_model(self, other: CheckpointMetadata) -> bool:
        """Compare name, preprocessing and arguments. An absent argument counts as its default."""
        if (self.model, self.preprocessing) != (other.model, other.preprocessing):
            return False
        return self.arguments == other.arguments or (
            complete_arguments(self.model, self.arguments)
            == complete_arguments(other.model, other.arguments)
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert to the plain values of the checkpoint's `drusen` entry."""
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> CheckpointMetadata:
        """Parse the `drusen` entry of a migrated checkpoint."""
        values = {key: value for key, value in entry.items() if key != "format"}
        values["preprocessing"] = Preprocessing(**entry["preprocessing"])
        return cls(**values)


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Upgrade the `drusen` entry and the `state_dict` keys to `FORMAT`, in place."""
    entry = checkpoint["drusen"]
    require(
        entry["format"] <= FORMAT,
        f"the checkpoint is in a newer format ({entry['format']}), from drusen "
        f"{entry.get('version')}: upgrade to open it",
    )
    if entry["format"] == 1 and entry["model"] in ("drw", "unet"):
        entry["arguments"].setdefault("encoder", "resnet18")
        state = checkpoint["state_dict"]
        for key in list(state):
            module, separator, buffer = key.rpartition(".gate.")
            if separator and buffer in _FORMAT_1_GATE_BUFFERS:
                state[f"{module}.gate.{_FORMAT_1_GATE_BUFFERS[buffer]}"] = state.pop(key)
    entry["format"] = FORMAT


def read_checkpoint(path: Path) -> tuple[CheckpointMetadata, dict[str, Any]]:
    """Verify, read and migrate a checkpoint; return its metadata and the whole dictionary."""
    require(path.is_file(), f"there is no checkpoint file {path}")
    try:
        require(zipfile.is_zipfile(path), f"{path} is not a checkpoint, or is truncated")
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums.
            require(archive.testzip() is None, f"{path} is corrupt: its checksums do not match")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        RuntimeError,
        OSError,
        EOFError,
        ValueError,
        zipfile.BadZipFile,
    ):
        raise DrusenError(
            f"{path} is corrupt, or holds more than tensors and plain values"
        ) from None
    require(
        isinstance(checkpoint, dict) and "drusen" in checkpoint,
        f"{path} is not a drusen checkpoint",
    )
    migrate_checkpoint(checkpoint)
    return CheckpointMetadata.from_dict(checkpoint["drusen"]), checkpoint


def load_checkpoint(path: Path) -> tuple[Model, CheckpointMetadata]:
    """Load a checkpoint's model, on the CPU and in evaluation mode."""
    metadata, checkpoint = read_checkpoint(path)
    require(
        metadata.model,
        f"{path} holds a module that was not built from the registry. Load it with "
        "SegmentationTask.load_from_checkpoint(path, model=YOUR_MODULE), or call "
        "drusen.models.registry.register and train the model that build_model returns",
    )
    model, _ = build_model(metadata.model, metadata.arguments)
    state = {
        key.removeprefix(_MODEL_PREFIX): tensor
        for key, tensor in checkpoint["state_dict"].items()
        if key.startswith(_MODEL_PREFIX)
    }
    try:
        model.load_state_dict(state)
    except RuntimeError:
        raise DrusenError(f"the weights in {path} do not fit its model {metadata.model}") from None
    return model.eval(), metadata


def _apply_calibration(calibration: list[float] | None, logit: float | None) -> float | None:
    if logit is None or calibration is None:
        return None
    slope, offset = calibration
    return 0.5 + 0.5 * math.tanh((slope * logit + offset) / 2)  # A sigmoid that cannot overflow.
