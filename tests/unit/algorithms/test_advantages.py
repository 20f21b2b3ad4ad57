"""Token rewards and advantage estimators, against hand-computed values."""

import math

from torch import tensor
from torch.testing import assert_close

from nemo_like_aligner.algorithms.advantages import (
    compute_gae,
    compute_group_advantages,
    compute_leave_one_out,
    compute_length_penalty,
    compute_token_rewards,
    normalize_advantages,
)


def test_gae():
    # Row 1, gamma 0.5: the deltas are 1 + 0.5*2 - 1 = 1, 0 + 0.5*4 - 2 = 0 and 2 - 4 = -2. With lambda 0.5, the
    # advantages in reverse order are -2, 0 + 0.25*-2 and 1 + 0.25*-0.5. Row 2 has one token: 3 - 1.
    advantages, returns = compute_gae(tensor([1.0, 0, 2, 3]), tensor([1.0, 2, 4, 1]), tensor([3, 1]), 0.5, 0.5)
    assert_close(advantages, tensor([0.875, -0.5, -2, 2]))
    assert_close(returns, tensor([1.875, 1.5, 2, 3]))


def test_the_score_is_added_to_the_last_token_of_each_row():
    rewards = compute_token_rewards(tensor([10.0, 20]), tensor([1.0, 2, 3, 4]), tensor([1, 3]), kl_penalty=0.5)
    assert_close(rewards, tensor([9.5, -1, -1.5, 18]))


def test_normalization_uses_the_uncorrected_variance():
    assert_close(normalize_advantages(tensor([1.0, 5])), tensor([-1.0, 1]))
    assert_close(normalize_advantages(tensor([3.0])), tensor([0.0]))


def test_group_baselines():
    rewards, groups = tensor([1.0, 2, 6, 5, 0.1, 0.1, 0.1]), tensor([0, 0, 0, -1, 7, 7, 7])
    assert_close(compute_leave_one_out(rewards, groups), tensor([-3, -1.5, 4.5, 0, 0, 0, 0]))
    assert_close(compute_group_advantages(rewards, groups, divide_by_std=False), tensor([-2.0, -1, 3, 0, 0, 0, 0]))
    expected = tensor([-2.0, -1, 3, 0, 0, 0, 0]) / (math.sqrt(7) + 1e-4)  # the variance is (4 + 1 + 9) / 2
    assert_close(compute_group_advantages(rewards, groups, divide_by_std=True), expected, atol=0, rtol=1e-6)


def test_length_penalty():
    assert_close(compute_length_penalty(tensor([1, 6, 7, 10]), max_length=10, buffer=4), tensor([0, 0, 0.25, 1]))
