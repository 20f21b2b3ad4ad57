"""The learning-rate schedule, against hand-computed values."""

import math

import pytest

from nemo_like_aligner.engine.optimizer import OptimizerOptions


def test_the_learning_rate_warms_up_decays_and_is_constant_only_for_constant_steps():
    options = OptimizerOptions(lr=9, min_lr=1, total_steps=8, warmup_steps=2, constant_steps=2)
    expected = [3, 6, 9, 5 + 2 * math.sqrt(2), 5, 5 - 2 * math.sqrt(2), 1, 1]
    assert [options.get_lr(step) for step in range(8)] == pytest.approx(expected)
    assert OptimizerOptions(lr=9, min_lr=1, total_steps=6, warmup_steps=2).get_lr(4) == pytest.approx(5)
