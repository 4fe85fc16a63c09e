"""Trains a network by gradient descent on patches."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from pytorch_lightning.callbacks import Timer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from drusen.config import compose_model_config, instantiate_node, instantiate_partial
from drusen.data.datamodule import FundusDataModule, PatchDataModule
from drusen.data.datasets import LazyExamples
from drusen.errors import require
from drusen.models.base import Network
from drusen.models.checkpoint import CheckpointMetadata
from drusen.models.drw import DeepRandomWalk
from drusen.tasks.base import MONITOR, BaseTask, Batch
from drusen.tasks.schedulers import ProgressLR

type Loss = Callable[[Tensor, Tensor], Tensor | Mapping[str, Tensor]]


class SegmentationTask(BaseTask):
    """Trains any network that maps `(B, 3, h, w)` in [0, 1] to one logit per pixel.

    A training batch is `{"image": (B, 3, h, w), "mask": (B, 1, h, w)}`, as floats in [0, 1].
    Arguments that are None take the defaults of the model's config.

    Masks cannot supervise an image score. A model that has a calibrated one is therefore fine-tuned
    with the modules of that score, its batch-norm statistics and its threshold frozen,
    unless `discard_calibration` is called first.

    Args:
        model: A torch module, or a name as in `model=NAME`.
        loss: Maps logits and targets to the loss, or to a dict of `loss` and other terms to log.
        optimizer: Maps the parameters to an optimiser, as `partial(torch.optim.SGD, lr=0.1)` does.
        scheduler: Maps the optimiser to a scheduler, which is stepped after each optimiser step.
            A `ReduceLROnPlateau` is stepped after each validation, with `val/score`.
        pretrained: Load the encoder's published weights (True) or a safetensors file. By default
            only a new model that is given by name does.
        compile: Compile `compute_losses` as one graph: True, or a mode of `torch.compile`.
        metadata: Describes a trained model.
        **kwargs: The other arguments of `BaseTask`.
    """

    def __init__(
        self,
        model: nn.Module | str = "unet",
        *,
        loss: Loss | None = None,
        optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        pretrained: bool | str | None = None,
        compile: bool | str = False,
        metadata: CheckpointMetadata | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, metadata=metadata, **kwargs)
        require(
            isinstance(self.model, Network),
            f"{self.metadata.model} is not trained by gradient: use SFLTask or BaselineTask",
        )

        def get_default(key: str) -> Any:
            name = model if isinstance(model, str) else self.metadata.model
            return compose_model_config(name)[key]

        self.loss = loss or instantiate_node(get_default("loss"), "loss")
        self.optimizer_factory = optimizer or instantiate_partial(
            get_default("optimizer"), "optimizer"
        )
        self.scheduler_factory = scheduler or instantiate_partial(
            get_default("scheduler"), "scheduler"
        )
        if pretrained is None and metadata is None and isinstance(model, str):
            pretrained = get_default("model")["pretrained"]
        if pretrained:
            self.model.load_pretrained(pretrained)
        self.compile_mode = "default" if compile is True else compile
        self._compiled_losses: Callable[[Batch], dict[str, Tensor]] | None = None
        self._is_restored = False
        self._frozen_parameters: list[nn.Parameter] = []

    @property
    def preserves_score(self) -> bool:
        """Whether training must leave a calibrated image score as it is."""
        return self.metadata.calibration is not None and not self.uses_labels

    @property
    def has_fixed_threshold(self) -> bool:
        """A few masks cannot show what another threshold would do to healthy eyes."""
        return self.preserves_score

    def discard_calibration(self) -> None:
        """Give up `drusen_score`, so that every parameter is trained."""
        self.metadata.calibration = None
        self.metadata.auxiliary_calibration = {}
        if gate := getattr(self.model, "gate", None):
            gate.set_image_threshold(None)  # The gate must predict as it is trained: on its own.

    def forward(self, image: Tensor) -> Tensor:
        """Return the logits `(B, 1, h, w)`."""
        logits: Tensor = self.model(image)
        return logits

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the batch's `loss`, and any other terms to log."""
        logits = self(batch["image"]).float()
        mask = batch["mask"]
        target = mask.reshape(len(mask), 1, *mask.shape[-2:]).float()
        # A network may return the logits of the patch's centre only.
        height, width = logits.shape[2:]
        margin = (target.shape[3] - width) // 2
        losses = self.loss(logits, target[..., margin : margin + height, margin : margin + width])
        return {"loss": losses} if isinstance(losses, Tensor) else dict(losses)

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        """Compute and log the losses. Nothing is copied from the device to the host."""
        losses = (self._compiled_losses or self.compute_losses)(batch)
        if self._is_logging_step():  # Logging takes milliseconds, a large part of a GPU's step.
            self.log_dict({f"train/{name}": value for name, value in losses.items()})
        return losses["loss"]

    def configure_datamodule(self, datamodule: FundusDataModule) -> None:
        super().configure_datamodule(datamodule)
        if isinstance(datamodule, PatchDataModule):
            require(
                datamodule.patch_size % getattr(self.model, "output_stride", 1) == 0,
                f"dataset.window plus twice model.patches.margin is {datamodule.patch_size}, but "
                f"this model needs a multiple of {self.model.output_stride}",
            )

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._set_trainable_parameters()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._is_restored = True
        self._set_trainable_parameters()  # The checkpoint decides whether there is a score.

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.model.train()
        if self.preserves_score:
            batch_norms = [m for m in self.model.modules() if isinstance(m, _BatchNorm)]
            for module in self._get_score_modules() + batch_norms:
                module.eval()
        if self.datamodule and not self._is_restored:
            samples = [cached for cached in self.datamodule.train_samples if cached.has_mask]
            self.fit_on_first_rank(LazyExamples(samples, self.device))

    def on_train_start(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ProgressLR):
                config.scheduler.restart_at(self.get_progress())
        if self.compile_mode:
            self._compiled_losses = torch.compile(
                self.compute_losses, fullgraph=True, mode=self.compile_mode
            )

    def on_train_end(self) -> None:
        self._compiled_losses = None  # It cannot be copied or pickled with the task.

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # On a CPU, dropout then repeats after an interruption, as the batches do.
        if self.seed is not None and batch_idx % self.trainer.accumulate_grad_batches == 0:
            step_seed = hash((self.seed, self.global_rank, self.global_step))
            torch.default_generator.manual_seed(step_seed % 2**63)

    def get_progress(self) -> float:
        """Return the completed fraction of the run, by steps or by time, whichever is greater."""
        progress = self.global_step / max(self.trainer.estimated_stepping_batches, 1)
        for timer in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
                elapsed = timer.time_elapsed()
                # The ranks' clocks differ, but their learning rates must not.
                time_progress = self.trainer.strategy.broadcast(elapsed / (elapsed + remaining))
                progress = max(progress, time_progress)
        return min(progress, 1.0)

    def configure_optimizers(self) -> Any:
        factory: Callable[..., Optimizer] = self.optimizer_factory
        # A fused optimiser unscales float16 gradients in its own step, after they are clipped.
        is_fused = isinstance(factory, partial) and factory.keywords.get("fused")
        if is_fused and self.trainer.precision == "16-mixed":
            factory = partial(factory, fused=False)
        optimizer = factory(list(self.parameters()))
        scheduler = self.scheduler_factory(optimizer)
        config = {"scheduler": scheduler, "interval": "step", "name": "train/learning_rate"}
        if isinstance(scheduler, ReduceLROnPlateau):
            config |= {"interval": "epoch", "monitor": MONITOR}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if isinstance(scheduler, ProgressLR):
            scheduler.progress = self.get_progress()
        super().lr_scheduler_step(scheduler, metric)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # Lightning's own clipping rejects a fused optimiser under any mixed precision.
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)

    def _is_logging_step(self) -> bool:
        """Return whether this step is the loggers' next, or the last of an epoch or of the run."""
        if self._trainer is None:
            return False
        step = self.global_step + 1
        interval = max(self.trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]
        return step % interval == 0 or step == self.trainer.max_steps or self.trainer.is_last_batch

    def _get_score_modules(self) -> list[nn.Module]:
        return self.model.get_score_modules() if isinstance(self.model, DeepRandomWalk) else []

    def _set_trainable_parameters(self) -> None:
        """Freeze the score's modules, or undo that. Parameters that the user froze stay frozen."""
        for parameter in self._frozen_parameters:
            parameter.requires_grad_(True)
        modules = self._get_score_modules() if self.preserves_score else []
        parameters = nn.ModuleList(modules).parameters()
        self._frozen_parameters = [p for p in parameters if p.requires_grad]
        for parameter in self._frozen_parameters:
            parameter.requires_grad_(False)
