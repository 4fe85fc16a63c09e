"""Trains `drw` on whole images, from any mix of masks, image labels and a teacher."""

import logging
import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle
from torch.optim import Optimizer
from torchmetrics.functional.classification import binary_auroc

from drusen.data.image_datamodule import get_image_labels
from drusen.errors import require
from drusen.inference.segmenter import resolve_checkpoint_path
from drusen.losses.weak_supervision import (
    compute_distillation_loss,
    compute_label_loss,
    compute_mask_loss,
)
from drusen.models.checkpoint import load_checkpoint
from drusen.models.components.context import IMAGE_LABELS, pool_context
from drusen.models.components.platt import fit_platt_scaling
from drusen.models.drw import DeepRandomWalk
from drusen.models.registry import build_model
from drusen.models.teacher import TOKEN_STRIDE, Teacher
from drusen.tasks.base import Batch
from drusen.tasks.segmentation import SegmentationTask

log = logging.getLogger(__name__)

# With fewer validation masks that have lesions, the image AUROC selects the checkpoint.
_MIN_VALIDATION_MASKS = 3
_TRANSFORMER_LR_FACTOR = 0.05
_CONTEXT_WIDTH = 128


class WeakSupervisionTask(SegmentationTask):
    """Masks supervise the segmentation, and image labels the pooled context maps.

    A training batch is that of `ImageDataModule`. Validation calibrates each image score for which
    it has both labels; the model gives no other score.

    Args:
        model: A `DeepRandomWalk` with a context head or a gate, or `drw` with `context=`.
        teacher: The checkpoint of a `Teacher`, whose image logits and features are distilled.
        background_weight: In (0, 1]: the weight of unmarked pixels in real images with drusen. Set
            it below 1 for masks that omit some drusen, as a model's do.
        **kwargs: The other arguments of `SegmentationTask`, of which `loss` is not used.
    """

    uses_labels = True
    model: DeepRandomWalk

    def __init__(
        self,
        model: nn.Module | str = "drw",
        *,
        teacher: str | None = None,
        background_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        if getattr(self.model, "gate", None):
            self._replace_gate()
        require(
            getattr(self.model, "context", None),
            f"learning from image labels needs a drw with model.context over 0, got "
            f"{self.metadata.model} without it",
        )
        require(
            0 < background_weight <= 1,
            f"task.background_weight must be in (0, 1], got {background_weight}",
        )
        self.background_weight = background_weight
        self.strict_loading = False  # A checkpoint opens without its teacher.
        # In a list, so that it is neither trained, averaged nor saved.
        self._teachers = [self._load_teacher(teacher)] if teacher else []
        self._val_outputs: list[tuple[list[float], tuple[bool | None, ...]]] = []
        if isinstance(self.model, Teacher):
            self.optimizer_factory = partial(_group_parameters, self.optimizer_factory, self.model)

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the batch's `loss`, and its terms."""
        outputs = self.model.compute_heads(batch["image"])
        image_logits = pool_context(outputs.context, batch["fov_mask"])
        may_omit_lesions = ~batch["is_synthetic"] & (batch["labels"][:, 0] != 0)
        losses = {
            "mask_loss": compute_mask_loss(
                outputs.logits,
                batch["mask"],
                pixel_weights=batch["fov_mask"] * batch["has_mask"].view(-1, 1, 1, 1).float(),
                background_weight=torch.where(may_omit_lesions, self.background_weight, 1),
            ),
            "label_loss": compute_label_loss(image_logits, batch["labels"]),
        }
        for teacher in self._teachers:
            # The teacher sees the undegraded image, so the target does not depend on the camera.
            with torch.no_grad():
                teacher_context, teacher_features = teacher.compute_context(batch["clean_image"])
            features = self.feature_projection(outputs.features)
            losses["distillation_loss"] = compute_distillation_loss(
                image_logits,
                pool_context(teacher_context, batch["fov_mask"]),
                pixel_shuffle(features, self.model.output_stride // TOKEN_STRIDE).float(),
                teacher_features.float(),
            )
        return {"loss": torch.stack(list(losses.values())).sum()} | losses

    def on_fit_start(self) -> None:
        super().on_fit_start()
        for teacher in self._teachers:
            teacher.to(self.device)

    @cached_property
    def validates_on_masks(self) -> bool:
        """Whether the pixel metrics select the checkpoint and the threshold."""
        assert self.datamodule
        samples = self.datamodule.val_samples
        has_both_labels = {True, False} <= {get_image_labels(cached)[0] for cached in samples}
        mask_count = sum(cached.entry.lesion_px > 0 for cached in samples)
        return mask_count >= _MIN_VALIDATION_MASKS or not has_both_labels

    @property
    def has_fixed_threshold(self) -> bool:
        """Labels cannot select a threshold."""
        return not self.validates_on_masks

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._val_outputs = []

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        """Record the image's logits, and add its pixels to `val_metrics`."""
        if batch["index"] is None:
            return
        assert self.datamodule
        labels = get_image_labels(self.datamodule.val_samples[batch["index"]])
        _, *image_logits = self.segmenter.run_model(batch["preprocessed"])
        self._val_outputs.append(([float(logit) for logit in image_logits], labels))  # type: ignore[arg-type]
        if self.validates_on_masks:
            # A drusen-free image counts as an empty mask, so that false marks cost.
            super().validation_step({**batch, "has_mask": batch["has_mask"] or labels[0] is False})

    def compute_validation_metrics(self) -> dict[str, float]:
        """Also calibrate the image scores, and return their AUROCs."""
        metrics = super().compute_validation_metrics()
        all_logits, all_labels = (
            np.array(column, float)
            for column in zip(*self.gather_objects(self._val_outputs), strict=True)
        )
        calibrations = {}
        for name, logits, labels in zip(IMAGE_LABELS, all_logits.T, all_labels.T, strict=True):
            logits, labels = logits[~np.isnan(labels)], labels[~np.isnan(labels)]
            auroc = math.nan
            if len(set(labels)) == 2:
                calibrations[name] = list(fit_platt_scaling(logits, labels))
                auroc = float(
                    binary_auroc(torch.tensor(logits).sigmoid(), torch.tensor(labels).int())
                )
            metrics["image_auroc" if name == "drusen" else f"{name}_auroc"] = auroc
        self.metadata.calibration = calibrations.pop("drusen", None)
        self.metadata.auxiliary_calibration = calibrations
        if self.metadata.calibration is None:
            log.info("Validation lacks images with drusen or without: there is no drusen_score")
        return metrics

    def _replace_gate(self) -> None:
        """Rebuild the model without its gate, which this task cannot train, and with a context."""
        arguments = self.metadata.arguments
        arguments = arguments | {"gate": 0, "context": arguments.get("context") or _CONTEXT_WIDTH}
        model, self.metadata.arguments = build_model(self.metadata.model, arguments)
        model.load_state_dict(self.model.state_dict(), strict=False)
        self.model = cast(DeepRandomWalk, model)
        log.info("The checkpoint's gate is replaced by a context head, which learns the labels")

    def _load_teacher(self, checkpoint: str) -> Teacher:
        """Load the teacher, and add the layer that maps this model's features to its tokens."""
        teacher, metadata = load_checkpoint(resolve_checkpoint_path(checkpoint))
        require(
            isinstance(teacher, Teacher),
            f"task.teacher must be a checkpoint of experiment=teacher, got a {metadata.model}",
        )
        assert isinstance(teacher, Teacher)
        require(
            metadata.preprocessing == self.metadata.preprocessing,
            f"task.teacher has {metadata.preprocessing}, but the model has "
            f"{self.metadata.preprocessing}",
        )
        tokens_per_cell = (self.model.output_stride // TOKEN_STRIDE) ** 2
        require(tokens_per_cell, "with task.teacher, model.widths must list at least 3 numbers")
        self.feature_projection = nn.Conv2d(
            self.model.semantic.encoder_channels,
            tokens_per_cell * teacher.transformer.num_features,
            kernel_size=1,
        )
        self.metadata.seen = list(dict.fromkeys(self.metadata.seen + metadata.seen))
        return teacher


def _group_parameters(
    factory: Callable[[Any], Optimizer], model: Teacher, parameters: Iterable[nn.Parameter]
) -> Optimizer:
    """Build the optimiser, with a lower learning rate for the pretrained transformer."""
    pretrained = dict.fromkeys(model.transformer.parameters())
    others = [parameter for parameter in parameters if parameter not in pretrained]
    optimizer = factory([{"params": others}, {"params": list(pretrained)}])
    optimizer.param_groups[1]["lr"] *= _TRANSFORMER_LR_FACTOR
    return optimizer
