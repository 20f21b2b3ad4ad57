"""Loss functions, against hand-computed values."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from nemo_like_aligner.algorithms.losses import (
    PREFERENCE_LOSSES,
    RANKING_LOSSES,
    compute_kto_loss,
    compute_policy_loss,
    compute_value_loss,
    estimate_kl,
)

LOG2, LOG3 = math.log(2), math.log(3)


def test_policy_loss_clips_the_ratio_only_where_that_increases_the_loss():
    ratio = tensor([1.5, 1.5, 0.5, 0.5, 1.1], requires_grad=True)
    loss = compute_policy_loss(ratio, tensor([2.0, -2, 2, -2, 1]), 0.2, 0.2)
    assert_close(loss, tensor([-2.4, 3, -1, 1.6, -1.1]))
    assert_close(torch.autograd.grad(loss.sum(), ratio)[0], tensor([0.0, 2, -2, 0, -1]))


def test_policy_loss_has_separate_lower_and_upper_clip_ranges():
    assert_close(compute_policy_loss(tensor([1.5, 0.5]), tensor([1.0, -1]), 0.2, 0.28), tensor([-1.28, 0.8]))


def test_value_loss():
    # With an old value of 0, a value of 1 is clipped to 0.2.
    values, old_values, returns = tensor([1.0, 1]), tensor([0.0, 0]), tensor([2.0, -1])
    assert_close(compute_value_loss(values, old_values, returns, clip=0.2), tensor([1.8**2, 2.0**2]) / 2)
    assert_close(compute_value_loss(values, old_values, returns, clip=0), tensor([1.0, 4]) / 2)


@pytest.mark.parametrize(
    ("name", "expected"),  # with margin = log 3 and strength = log 2, sigmoid(margin - strength) = 3/5
    [("regular_bt", math.log(4 / 3)), ("margin_bt", math.log(5 / 3)), ("scaled_bt", LOG2 * math.log(4 / 3))],
)
def test_ranking_losses(name, expected):
    assert RANKING_LOSSES[name](tensor(LOG3), tensor(LOG2)).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),  # sigmoid(beta * margin) = sigmoid(log 3) = 3/4; sigmoid(reward_gap) = sigmoid(log 2) = 2/3
    [
        ("dpo", math.log(4 / 3)),
        ("ipo", (2 * LOG3 - 1) ** 2),
        ("rpo_sq", math.log(3 / 2) ** 2),
        ("rpo_bwd_kl", 2 / 3 * math.log(8 / 9) + 1 / 3 * math.log(4 / 3)),
        ("rpo_fwd_kl", 3 / 4 * math.log(9 / 8) + 1 / 4 * math.log(3 / 4)),
    ],
)
def test_preference_losses(name, expected):
    assert PREFERENCE_LOSSES[name](tensor(2 * LOG3), 0.5, tensor(LOG2)).item() == pytest.approx(expected, abs=1e-6)


def test_kto_loss():
    loss = compute_kto_loss(tensor([1 + 2 * LOG3] * 2), tensor([True, False]), baseline=1.0, beta=0.5)
    assert_close(loss, tensor([1 / 4, 3 / 4]))


def test_kl_estimate():
    assert_close(estimate_kl(tensor([-LOG2, -1.0]), tensor([0.0, -1.0])), tensor([1 - LOG2, 0]))
