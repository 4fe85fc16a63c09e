"""The context head's pooling and the weak supervision losses, against NumPy and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.special import expit, logsumexp

from drusen.losses.weak_supervision import (
    compute_distillation_loss,
    compute_label_loss,
    compute_mask_loss,
)
from drusen.models.components.context import pool_context
from drusen.models.drw import DeepRandomWalk


def test_pooling_reads_the_field_of_view_only():
    rng = np.random.default_rng(0)
    context = rng.normal(0, 3, (1, 3, 20, 30))
    fov_mask = rng.random((1, 20, 30)) < 0.6
    visible = context[0][:, fov_mask[0]]
    expected = [*(logsumexp(visible[:2], axis=1) - math.log(1024)), visible[2].mean()]
    pooled = pool_context(torch.tensor(context), torch.tensor(fov_mask))
    np.testing.assert_allclose(pooled[0], expected)


def test_the_label_loss_is_bounded_and_ignores_unknown_labels():
    logits = torch.tensor([[2.0, -50.0, 1.0]], requires_grad=True)
    loss = compute_label_loss(logits, torch.tensor([[0.0, 1.0, math.nan]]))
    expected = -math.log(0.03 + 0.97 * expit(-2)) - math.log(0.03)
    assert loss.item() == pytest.approx(expected)
    loss.backward()
    assert logits.grad[0, 0] > 0 and logits.grad[0, 2] == 0


def test_the_background_weight_spares_distant_pixels_only():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(24, 24))
    target = np.zeros((24, 24))
    target[10:13, 10:13] = 1
    weights = np.full((24, 24), 0.25)
    weights[7:16, 7:16] = 1
    p = expit(logits)
    cross_entropy = -(weights * np.log(np.where(target, p, 1 - p))).mean()
    total = (weights * (p + target)).sum()
    expected = 8 * cross_entropy + (total - 2 * (p * target).sum()) / (total + 100)
    expected -= 0.5 * np.log(p[target > 0]).sum() / (9 + 100)
    tensors = (torch.tensor(x)[None, None] for x in (logits, target, np.ones((24, 24))))
    assert compute_mask_loss(*tensors, torch.tensor([0.25])).item() == pytest.approx(expected)


def test_distillation_is_stationary_at_the_teachers_outputs_only():
    teacher_logits = torch.tensor([[3.0, -1.0, 0.0], [0.5, 2.0, -4.0]])
    teacher_features = torch.randn(2, 8, 3, 3, generator=torch.Generator().manual_seed(0))
    centred = teacher_features - teacher_features.mean((0, 2, 3), keepdim=True)
    for offset in 0, 1:
        outputs = [(x + offset).requires_grad_() for x in (teacher_logits, 2 * centred)]
        loss = compute_distillation_loss(outputs[0], teacher_logits, outputs[1], teacher_features)
        gradients = torch.autograd.grad(loss, outputs)
        assert [bool(gradient.abs().max() > 1e-4) for gradient in gradients] == [bool(offset)] * 2


def test_prediction_equals_the_training_heads():
    torch.manual_seed(0)
    model = DeepRandomWalk(widths=[8, 8], context=8).eval()
    image = torch.rand(1, 3, 32, 48)
    fov_mask = torch.rand(32, 48) < 0.8
    with torch.no_grad():
        probability, *image_logits = model.predict(image, fov_mask)
        outputs = model.compute_heads(image)
    torch.testing.assert_close(probability, outputs.logits[0, 0].sigmoid())
    expected = pool_context(outputs.context, fov_mask[None])[0]
    torch.testing.assert_close(torch.stack(image_logits), expected)
