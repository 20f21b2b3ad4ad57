"""Pausing a run with a signal or a time limit. test_logging.py resumes a paused run."""

import os

import pytest

from nemo_like_aligner.common.errors import UserError
from tests.commands import REWARDS_FILE, run_grpo
from tests.harness import get_layout_overrides, read_metrics


def test_a_signal_to_the_launcher_pauses_all_ranks(policy, prompts, tmp_path):
    rewards = f"rewards=[{{function: {REWARDS_FILE}:signal_launcher, launcher: {os.getpid()}}}]"
    run_grpo(policy, prompts, tmp_path, *get_layout_overrides("dp2"), rewards)
    assert len(read_metrics(tmp_path)) == 1 and (tmp_path / "checkpoints/step_1").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("exp_manager.max_time_per_run=4h", "(?s)max_time_per_run='4h' is invalid.*DD:HH:MM:SS"),
        ("exp_manager={max_time_per_run: '0:1:0:0', create_checkpoint_callback: false}", "would lose the run"),
    ],
    ids=["format", "no_checkpoints"],
)
def test_an_invalid_time_limit_is_rejected(override, message, policy, prompts, tmp_path):
    with pytest.raises(UserError, match=message):
        run_grpo(policy, prompts, tmp_path, override)
