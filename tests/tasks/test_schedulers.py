import math
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from drusen.tasks import SegmentationTask
from drusen.tasks.schedulers import CosineLR, TrapezoidLR
from tests.training_support import make_loader, make_plain_module, make_trainer

TRAPEZOID = partial(TrapezoidLR, warmup=0.2, decay=0.5)
TRAPEZOID_FACTORS = [0.01, 0.51, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]


def record_factors(scheduler, on_step=lambda: None, **limits):
    """Return the learning rate of each step, over its base value."""
    factors = []

    def record_factor(trainer, *_):
        factors.append(trainer.optimizers[0].param_groups[0]["lr"] / 1e-9)
        on_step()

    optimizer = partial(torch.optim.SGD, lr=1e-9)
    task = SegmentationTask(make_plain_module(), optimizer=optimizer, scheduler=scheduler)
    trainer = make_trainer(callbacks=[LambdaCallback(on_train_batch_start=record_factor)], **limits)
    trainer.fit(task, make_loader(5, size=8), make_loader(1))
    return factors


@pytest.mark.parametrize("limits", [{"max_epochs": 2}, {"max_steps": 10}])
def test_trapezoid_fits_a_limit_in_steps(limits):
    assert record_factors(TRAPEZOID, **limits) == pytest.approx(TRAPEZOID_FACTORS)


def test_trapezoid_fits_a_limit_in_time():
    clock = mock.Mock(return_value=1000.0)

    def advance_clock():
        clock.return_value += 6

    with mock.patch("pytorch_lightning.callbacks.timer.time", monotonic=clock):
        factors = record_factors(TRAPEZOID, advance_clock, max_time=timedelta(minutes=1))
    assert factors == pytest.approx(TRAPEZOID_FACTORS)


def test_trapezoid_without_annealing_is_constant():
    assert record_factors(partial(TRAPEZOID, anneal=False), max_steps=3) == [1, 1, 1]


def test_cosine():
    expected = [(1 + math.cos(math.pi * step / 5)) / 2 for step in range(5)]
    assert record_factors(partial(CosineLR, warmup=0), max_steps=5) == pytest.approx(expected)


def test_torch_scheduler_is_stepped_at_each_step():
    factors = record_factors(partial(StepLR, step_size=2, gamma=0.5), max_steps=5)
    assert factors == pytest.approx([1, 1, 0.5, 0.5, 0.25])


def test_plateau_scheduler_is_stepped_at_each_validation():
    scheduler = partial(ReduceLROnPlateau, mode="max", patience=0, threshold=1e3, eps=0)
    assert record_factors(scheduler, max_epochs=3) == pytest.approx([1] * 10 + [0.1] * 5)
