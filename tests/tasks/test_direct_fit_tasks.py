"""The tasks that are fitted in one step, on in-memory examples."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from drusen.errors import DrusenError
from drusen.tasks import BaselineTask, SFLTask
from tests.training_support import make_examples, make_loader, make_trainer

SMALL_SFL = {"samples": 300, "patch": 7, "ranks": [5, 3]}


def fit_task(task, examples, **options):
    trainer = make_trainer(max_epochs=3, **options)
    loader = DataLoader([{"examples": examples}], batch_size=None, collate_fn=dict)
    with pytest.warns(UserWarning, match="no optimizer"):
        trainer.fit(task, loader, make_loader(1, first_seed=9, size=96))
    return trainer


@pytest.mark.parametrize(
    "make_task",
    [lambda: SFLTask(**SMALL_SFL, seed=0), lambda: BaselineTask("zheng", samples=300, seed=0)],
    ids=["sfl", "zheng"],
)
def test_task_is_fitted_once_without_parameters_and_reloads(make_task, tmp_path):
    task = make_task()
    trainer = fit_task(task, make_examples(3))
    assert trainer.global_step == 1 and not list(task.parameters())
    assert trainer.callback_metrics["val/aupr"] > 0.7  # The lesion fraction is 0.03.

    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = type(task).load_from_checkpoint(tmp_path / "a.ckpt")
    (metrics,) = make_trainer().test(loaded, make_loader(1, first_seed=9, size=96), verbose=False)
    assert metrics["test/dice"] == pytest.approx(task.metadata.validation["dice"])


@pytest.mark.parametrize(("limit", "expected_count"), [(1.0, 6), (2, 4)])
def test_batches_of_tensors_are_collected_for_one_fit(limit, expected_count):
    task = SFLTask(**SMALL_SFL, seed=0)
    trainer = make_trainer(max_epochs=3, limit_train_batches=limit)
    loader = make_loader(3, batch_size=2)
    with (
        mock.patch.object(task, "fit_examples", wraps=task.fit_examples) as fit_examples,
        pytest.warns(UserWarning, match="no optimizer"),
    ):
        trainer.fit(task, loader, make_loader(1, first_seed=9))
    assert [len(call.args[0]) for call in fit_examples.call_args_list] == [expected_count]
    assert trainer.callback_metrics["val/aupr"] > 0.7


def test_batched_solve_equals_separate_solves():
    task = SFLTask("sfl_paper", **SMALL_SFL)
    pool = task.model.sample_patches(make_examples(2), np.random.default_rng(0))
    samples = pool.select(pool.get_first_indices(150, 150))
    ranks = [(1, 1), (5, 3), (7, 2)]
    batched = task.solve(samples, ranks)
    for index, pair in enumerate(ranks):
        for ours, single in zip(batched, task.solve(samples, [pair]), strict=True):
            torch.testing.assert_close(ours[index], single[0])
    assert (batched.objective.diff() > -1e-9).all()
    assert batched.objective[0, -1] < batched.objective[1, -1]


def test_fit_error_is_raised_as_a_message():
    examples = [each._replace(target=each.target & False) for each in make_examples(1)]
    with pytest.raises(DrusenError, match="lesion pixels"):
        fit_task(SFLTask(**SMALL_SFL), examples)


def test_tasks_reject_other_kinds_of_model():
    with pytest.raises(DrusenError, match="trained by gradient"):
        BaselineTask("unet", widths=[8])
    with pytest.raises(DrusenError, match="must be sfl"):
        SFLTask("halt")
    with pytest.raises(DrusenError, match="SFLTask"):
        fit_task(BaselineTask("sfl"), make_examples(1))
