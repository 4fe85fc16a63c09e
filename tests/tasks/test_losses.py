import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from drusen.errors import DrusenError
from drusen.losses import BCEDiceLoss, FocalDiceLoss


def make_inputs(seed):
    rng = np.random.default_rng(seed)
    return 3 * rng.standard_normal((2, 1, 5, 6)), (rng.random((2, 1, 5, 6)) < 0.2).astype(float)


def compute_reference_terms(logits, target, gamma):
    p = expit(logits)
    p_true = np.where(target, p, 1 - p)
    dice = 1 - (2 * (p * target).sum() + 1) / (p.sum() + target.sum() + 1)
    return -((1 - p_true) ** gamma) * np.log(p_true), dice


@given(st.integers(0, 1000), st.floats(0, 3))
def test_bce_dice_loss(seed, dice_weight):
    logits, target = make_inputs(seed)
    pixel_losses, dice = compute_reference_terms(logits, target, gamma=0)
    losses = BCEDiceLoss(dice_weight)(torch.tensor(logits), torch.tensor(target))
    assert losses["loss"].item() == pytest.approx(pixel_losses.mean() + dice_weight * dice)
    assert losses["dice_loss"].item() == pytest.approx(dice)


@given(st.integers(0, 1000), st.floats(0, 4), st.none() | st.floats(0.1, 0.9))
def test_focal_dice_loss(seed, gamma, alpha):
    logits, target = make_inputs(seed)
    pixel_losses, dice = compute_reference_terms(logits, target, gamma)
    weights = 1 if alpha is None else np.where(target, alpha, 1 - alpha)
    losses = FocalDiceLoss(gamma, alpha, 0.5)(torch.tensor(logits), torch.tensor(target))
    assert losses["loss"].item() == pytest.approx((weights * pixel_losses).mean() + 0.5 * dice)


def test_invalid_focal_argument_is_named():
    with pytest.raises(DrusenError, match=r"loss.alpha must be in \(0, 1\), got 2"):
        FocalDiceLoss(2, 2, 1)
