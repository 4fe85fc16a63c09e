"""What all tasks share: the model and its metadata, and validation, testing and prediction."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pytorch_lightning
import torch
import torch.distributed as dist
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn

from drusen.config import (
    build_dataclass,
    compose_model_config,
    convert_arguments,
    get_model_arguments,
)
from drusen.data.datamodule import FundusDataModule
from drusen.errors import DrusenError, require
from drusen.inference.segmenter import Prediction, Segmenter, resolve_checkpoint_path
from drusen.metrics.histogram import ThresholdCurves, compute_histogram
from drusen.metrics.pixel import PixelMetrics
from drusen.models.base import Example, FitReport, Model, as_model
from drusen.models.checkpoint import CheckpointMetadata, migrate_checkpoint, read_checkpoint
from drusen.models.registry import build_model, describe_model, get_model_class
from drusen.ops.precision import use_full_precision
from drusen.preprocessing.pipeline import Preprocessing
from drusen.tasks.results import ImageResult, compute_image_level_metrics
from drusen.version import __version__

type Batch = Mapping[str, Any]

MONITOR = "val/score"


class BaseTask(LightningModule):
    """Validates, tests and applies a model. Subclasses add `training_step`.

    Metrics are pooled over the pixels of every field of view, at each image's own size. Validation
    also selects the threshold, and logs `val/score`, the metric that selects the best checkpoint.

    An evaluation batch is an item of `WholeImageDataset`. Every step also accepts a batch of
    preprocessed tensors: `{"image": (B, 3, h, w), "mask": (B, 1, h, w)}`.

    Args:
        model: A module, or a name as in `model=NAME`.
        preprocessing: What is done to an image before the model. By default the model config's.
        metadata: Describes a trained model. A `model` name is then built from its arguments.
        seed: Makes the model's own random draws repeatable, also across an interruption.
        **model_arguments: With a `model` name, constructor arguments that replace the config's.

    Attributes:
        fit_report: The diagnostics of `fit_examples`, until a callback has logged them.
        val_curves: The pooled curves of the latest validation.
        initial_metrics: The validation metrics of the model that fine-tuning started from.
        test_results: One result for each image of the latest test, from all ranks.
        test_summary: The metrics of the latest test, in float64 and without a prefix.
        test_prefix: The prefix of the logged test metrics.
    """

    uses_labels: ClassVar[bool] = False  # Trains on samples that have a label and no mask.
    is_full_batch: ClassVar[bool] = False  # Takes the whole training split as one batch.

    def __init__(
        self,
        model: nn.Module | str,
        *,
        preprocessing: Preprocessing | None = None,
        metadata: CheckpointMetadata | None = None,
        seed: int | None = None,
        **model_arguments: Any,
    ) -> None:
        super().__init__()
        self.model, self.metadata = _resolve_model(
            model, metadata, model_arguments, self.uses_labels
        )
        if preprocessing:
            self.metadata.preprocessing = preprocessing
        self.seed = seed
        self.save_hyperparameters({"model": self.metadata.model, **self.metadata.arguments})

        self.val_metrics = PixelMetrics()
        self.test_metrics = PixelMetrics()
        self.fit_report = FitReport()
        self.val_curves: ThresholdCurves | None = None
        self.initial_metrics: dict[str, float] = {}
        self.test_results: list[ImageResult] = []
        self.test_summary: dict[str, float] = {}
        self.test_prefix = "test"

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]  # Lightning wraps it in a descriptor.
        cls, checkpoint_path: str | Path, map_location: Any = None, **kwargs: Any
    ) -> Self:
        """Load a task from a checkpoint of any release, or from `"bundled"`.

        `kwargs` replace the stored arguments. Pass `model=MODULE` for a checkpoint of a module that
        is not in the registry.
        """
        path = resolve_checkpoint_path(checkpoint_path)
        metadata, checkpoint = read_checkpoint(path)
        require(
            metadata.model or "model" in kwargs,
            f"{path} holds a module that is not in the registry: pass it as model=MODULE",
        )
        # A checkpoint without training state, such as the bundled one, has no such version.
        checkpoint.setdefault("pytorch-lightning_version", pytorch_lightning.__version__)
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        buffer.seek(0)
        arguments = {"model": metadata.model, "metadata": metadata, "weights_only": True, **kwargs}
        task: Self = super().load_from_checkpoint(buffer, map_location, **arguments)
        return task

    @property
    def segmenter(self) -> Segmenter:
        """The inference pipeline with this task's model, on its device."""
        return Segmenter(self.model, self.metadata, self.device)

    @property
    def datamodule(self) -> FundusDataModule | None:
        """The trainer's data module, if it is one of this package's."""
        datamodule = getattr(self.trainer, "datamodule", None)
        return datamodule if isinstance(datamodule, FundusDataModule) else None

    @property
    def has_fixed_threshold(self) -> bool:
        """Whether validation keeps `metadata.threshold` in place of selecting one."""
        return False

    def configure_datamodule(self, datamodule: FundusDataModule) -> None:
        """Pass this task's requirements to `datamodule`."""
        datamodule.configure(
            self.metadata.preprocessing,
            use_labels=self.uses_labels,
            full_batch=self.is_full_batch,
            seen_hashes=self.metadata.seen,
        )

    def configure_callbacks(self) -> list[Callback]:
        # The only hook that Lightning calls before the data module's `prepare_data`.
        if self.datamodule:
            self.configure_datamodule(self.datamodule)
        return []

    def on_fit_start(self) -> None:
        if self.datamodule:
            self.record_training_data(self.datamodule)

    def record_training_data(self, datamodule: FundusDataModule) -> None:
        """Note the target and the images in the metadata, so that no test uses these images."""
        self.metadata.version = __version__
        self.metadata.target = datamodule.index.target
        self.metadata.demonstration = datamodule.index.source.demonstration
        if not self.metadata.demonstration:
            samples = datamodule.train_samples + datamodule.val_samples
            hashes = self.metadata.seen + [cached.entry.perceptual_hash for cached in samples]
            self.metadata.seen = list(dict.fromkeys(hashes))

    def fit_examples(self, examples: Sequence[Example], rng: np.random.Generator) -> FitReport:
        """Fit what is not trained by gradient descent."""
        return self.model.fit(examples, rng)

    def fit_on_first_rank(self, examples: Sequence[Example]) -> None:
        """Run `fit_examples` on rank 0 and broadcast the result: such fits do not shard."""
        error_message = ""
        if self.trainer.is_global_zero:
            seed = torch.initial_seed() if self.seed is None else self.seed
            try:
                with torch.no_grad(), use_full_precision(self.device):
                    self.fit_report = self.fit_examples(examples, np.random.default_rng(seed))
            except DrusenError as error:
                error_message = str(error)
        # Every rank must raise, or the others would block in the next collective.
        error_message = self.trainer.strategy.broadcast(error_message)
        require(not error_message, error_message)
        if self.trainer.world_size > 1:
            state = {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}
            self.model.load_state_dict(self.trainer.strategy.broadcast(state))

    def on_validation_epoch_start(self) -> None:
        self.val_metrics.reset()

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        """Add the batch's pixels to `val_metrics`."""
        if "image" in batch:
            for image, _, target in split_batch(batch):
                self.val_metrics.update(self._predict_tensor(image[0]), target)
        elif batch.get("has_mask"):
            probability, _ = self.segmenter.predict_on_device(batch["preprocessed"])
            self.val_metrics.update(probability, batch["mask"], batch["fov_mask"])

    def compute_validation_metrics(self) -> dict[str, float]:
        """Select the threshold, and return the metrics of the epoch. Every rank calls this."""
        self.val_curves = self.val_metrics.compute_curves()
        if not self.has_fixed_threshold:
            self.metadata.threshold = self.val_curves.find_best_threshold()
        return self.val_curves.compute_metrics(self.metadata.threshold)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        metrics = self.metadata.validation = self.compute_validation_metrics()
        score = metrics.get(self.metadata.monitor, math.nan)
        # A fine-tuned model with a lower Dice must not replace the initial one as the best.
        if metrics.get("dice", math.nan) < self.initial_metrics.get("dice", math.nan):
            score = min(score, self.initial_metrics.get(self.metadata.monitor, math.inf))
        self.log(MONITOR, score, prog_bar=True)
        self._log_metrics("val", metrics | {"threshold": self.metadata.threshold})

    def on_test_epoch_start(self) -> None:
        self.test_metrics.reset()
        self.test_results = []

    # Lightning passes any return value to the callbacks, though its annotation allows fewer types.
    def test_step(self, batch: Batch, batch_idx: int = 0) -> Prediction | None:  # type: ignore[override]
        """Add the batch's pixels to `test_metrics`, and return a whole image's prediction."""
        if "image" in batch:
            for image, _, target in split_batch(batch):
                self.test_metrics.update(self._predict_tensor(image[0]), target)
            return None
        if batch["index"] is None:
            return None
        prediction = self.segmenter.predict_preprocessed(batch["preprocessed"])
        box = batch["preprocessed"].fov.box
        probability = torch.from_numpy(prediction.probability[box]).to(self.device)
        histogram = compute_histogram(probability, batch["mask"], batch["fov_mask"])
        if batch["has_mask"]:
            self.test_metrics.histogram += histogram
        self.test_results.append(
            ImageResult.from_histogram(
                batch, histogram.cpu(), self.metadata.threshold, prediction.drusen_score
            )
        )
        return prediction

    def on_test_epoch_end(self) -> None:
        self.test_results = sorted(self.gather_objects(self.test_results), key=lambda r: r.index)
        metrics = self.test_metrics.compute_curves().compute_metrics(self.metadata.threshold)
        if self.test_results:
            is_calibrated = self.metadata.calibration is not None
            metrics |= compute_image_level_metrics(self.test_results, is_calibrated)
        self.test_summary = metrics
        self._log_metrics(self.test_prefix, metrics)

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> dict[str, Any]:
        """Return the image's `index` and the fields of its `Prediction`; {} for a padding item.

        For a batch of tensors, return `probability` and `mask`, both `(B, h, w)`.
        """
        if "image" in batch:
            probability = torch.stack([self._predict_tensor(image) for image in batch["image"]])
            return {"probability": probability, "mask": probability >= self.metadata.threshold}
        if batch["index"] is None:
            return {}
        prediction = self.segmenter.predict_preprocessed(batch["preprocessed"])
        return {"index": batch["index"], **vars(prediction)}

    def gather_objects[T](self, items: list[T]) -> list[T]:
        """Return the concatenation of every rank's `items`. Every rank must call this."""
        if self.trainer.world_size == 1:
            return items
        lists: list[list[T]] = [[] for _ in range(self.trainer.world_size)]
        dist.all_gather_object(lists, items)
        return [item for rank_items in lists for item in rank_items]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["drusen"] = self.metadata.to_dict()
        checkpoint["initial_metrics"] = self.initial_metrics

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate_checkpoint(checkpoint)
        state = checkpoint["state_dict"]
        # Format 1 also has the online weights as `student.*`, or a placeholder parameter `idle`.
        for key in [key for key in state if key == "idle" or key.startswith("student.")]:
            del state[key]
        # The loss is the caller's, so its state, such as `pos_weight`, may differ from the stored.
        loss_state = {k: v for k, v in self.state_dict().items() if k.startswith("loss.")}
        for key in [key for key in state if key.startswith("loss.") and key not in loss_state]:
            del state[key]
        state.update(loss_state | state)
        if self._trainer is None:  # `load_from_checkpoint` has passed the metadata to `__init__`.
            return
        self.metadata = CheckpointMetadata.from_dict(checkpoint["drusen"])
        self.initial_metrics = checkpoint.get("initial_metrics", {})
        # With `ckpt_path`, Lightning restores the checkpoint after the data module's `setup`.
        if self.datamodule and self.trainer.state.fn:
            self.configure_datamodule(self.datamodule)
            self.datamodule.setup(self.trainer.state.fn)

    def _predict_tensor(self, image: Tensor) -> Tensor:
        """Return the probability `(h, w)` of a preprocessed image `(3, h, w)`."""
        fov_mask = torch.ones_like(image[0], dtype=torch.bool)
        with use_full_precision(self.device):
            return self.model.predict(image[None], fov_mask).probability

    def _log_metrics(self, prefix: str, metrics: Mapping[str, float]) -> None:
        """Log the metrics that could be measured. They are already pooled over the ranks."""
        self.log_dict({f"{prefix}/{k}": float(v) for k, v in metrics.items() if not math.isnan(v)})


def split_batch(batch: Batch) -> Iterator[Example]:
    """Yield each image of a batch of tensors, with all its pixels as the field of view."""
    for image, mask in zip(batch["image"], batch["mask"], strict=True):
        target = mask.reshape(image.shape[1:]) > 0.5
        yield Example(image[None], torch.ones_like(target), target)


def build_configured_model(
    model_config: Mapping[str, Any], use_labels: bool = False, **arguments: Any
) -> tuple[Model, CheckpointMetadata]:
    """Build the untrained model of a `model` config, with `arguments` in place of the config's."""
    name = model_config["name"]
    if name == "drw" and not use_labels:
        arguments.setdefault("context", 0)  # Only image labels can train this head.
    arguments = get_model_arguments(model_config) | arguments
    model, arguments = build_model(
        name, convert_arguments(get_model_class(name), arguments, "model")
    )
    return model, _create_metadata(name, arguments, model_config)


def _create_metadata(
    name: str, arguments: dict[str, Any], model_config: Mapping[str, Any]
) -> CheckpointMetadata:
    preprocessing = build_dataclass(
        Preprocessing, model_config.get("preprocessing", {}), "model.preprocessing"
    )
    return CheckpointMetadata(name, arguments, preprocessing, "drusen", False, __version__)


def _resolve_model(
    model: nn.Module | str,
    metadata: CheckpointMetadata | None,
    arguments: dict[str, Any],
    use_labels: bool,
) -> tuple[Model, CheckpointMetadata]:
    if not isinstance(model, str):
        stored = metadata.arguments if metadata else {}  # `load_from_checkpoint` passes these too.
        unread = [key for key, value in arguments.items() if (key, value) not in stored.items()]
        require(
            not unread,
            f"not an argument of the task: {', '.join(unread)}. Model arguments need a model name",
        )
    if metadata is not None:
        metadata = deepcopy(metadata)
        if isinstance(model, str):
            metadata.arguments |= arguments
            model, _ = build_model(model, metadata.arguments)
        return as_model(model), metadata
    if isinstance(model, str):
        return build_configured_model(compose_model_config(model)["model"], use_labels, **arguments)
    name, arguments = describe_model(model) or ("", {})
    return as_model(model), _create_metadata(name, arguments, compose_model_config(name)["model"])
