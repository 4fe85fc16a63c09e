"""The training step is one graph, and never waits for the device."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from drusen.callbacks import NonFiniteLossGuard, ProportionalEMA
from drusen.losses import FocalDiceLoss
from drusen.tasks import DeepRandomWalkTask
from tests.support import DEVICES, run_command
from tests.training_support import TINY_DRW, get_tiny_overrides, make_loader, make_trainer

HOST_READING_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "unique")


class HostReadRecorder(TorchDispatchMode):
    """Records each call that, on a GPU, would block the host until the device has caught up."""

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(name in str(function) for name in HOST_READING_OPERATORS):
            self.reads.append(str(function))
        return function(*args, **kwargs or {})

    def patch_methods(self, stack):
        for name in "tolist", "numpy", "cpu":
            method = getattr(torch.Tensor, name)

            def record_read(tensor, *args, name=name, original=method):
                self.reads.append(name)
                return original(tensor, *args)

            stack.enter_context(mock.patch.object(torch.Tensor, name, record_read))


def test_command_reads_nothing_back_between_logging_steps(eyes, tmp_path, monkeypatch):
    recorder = HostReadRecorder()
    stack = ExitStack()
    reads_by_step = {}

    def record_step(task, batch, batch_idx):
        stack.close()
        reads_by_step[task.global_step] = recorder.reads
        recorder.reads = []
        if task.global_step < 11:
            stack.enter_context(recorder)
            recorder.patch_methods(stack)

    monkeypatch.setattr(DeepRandomWalkTask, "on_train_batch_start", record_step)
    limits = "trainer.max_steps=12", "trainer.log_every_n_steps=10"
    with stack:
        run_command("train", *get_tiny_overrides(eyes, *limits), f"output_dir={tmp_path}")
    assert [step for step, reads in reads_by_step.items() if reads] == [10]


@pytest.mark.parametrize("loss", [None, FocalDiceLoss(2, None, 1)], ids=["bce_dice", "focal"])
def test_step_compiles_as_one_graph_with_the_same_result(loss, monkeypatch):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("eager" if loss else "aot_eager")
    compile_function = mock.Mock(
        side_effect=lambda function, fullgraph, mode, original=torch.compile: original(
            function, fullgraph=fullgraph, backend=backend
        )
    )
    monkeypatch.setattr(torch, "compile", compile_function)
    states = []
    for compile_step in False, True:
        torch.manual_seed(0)
        optimizer = partial(torch.optim.SGD, lr=0.1)
        task = DeepRandomWalkTask(**TINY_DRW, loss=loss, optimizer=optimizer, compile=compile_step)
        make_trainer(max_steps=3).fit(task, make_loader(3, size=16))
        states.append(task.state_dict())
    assert compile_function.call_args.kwargs["fullgraph"] and backend.frame_count == 1
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("compile_mode", [False, "reduce-overhead"])
def test_step_does_not_synchronise_on_a_gpu(device, compile_mode):
    def set_sync_mode(trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 5 <= trainer.global_step < 12 else "default")

    callbacks = [NonFiniteLossGuard(), ProportionalEMA(0.1)]
    callbacks.append(LambdaCallback(on_train_batch_start=set_sync_mode))
    trainer = make_trainer(
        accelerator=device,
        max_steps=14,
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        callbacks=callbacks,
    )
    batches = [{k: v.to(device) for k, v in batch.items()} for batch in make_loader(14)]
    try:
        trainer.fit(DeepRandomWalkTask(**TINY_DRW, compile=compile_mode), batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.callback_metrics["train/loss"].isfinite()
