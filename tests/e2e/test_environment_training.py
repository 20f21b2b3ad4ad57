"""Training commands with an environment."""

from itertools import pairwise

import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from tests.harness import ROOT, copy_interrupted_run, get_layout_overrides, read_jsonl, read_metrics


def create_overrides(algorithm, policy, log_directory, class_name):
    return [
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"environment.class=tests.toy_environments:{class_name}",
        f"model.{algorithm}={{num_rollout_samples: 2, length_params: {{max_length: 4}}}}",
        f"trainer.{algorithm}={{max_steps: 2, val_check_interval: 1}}",
        f"exp_manager.explicit_log_dir={log_directory}",
        *get_layout_overrides("one"),
    ]


def test_ppo_learns_from_a_delayed_reward_and_resumes(policy, tmp_path):
    def run_ppo(log_directory):
        overrides = [
            *create_overrides("ppo", policy, log_directory, "DelayedRewardEnvironment"),
            "model.ppo={num_rollout_samples: 24, entropy_bonus: 0.05}",
            "model.optim.lr=5e-3",
            "trainer.ppo={max_steps: 20, val_check_interval: 18, initial_policy_kl_penalty: 0.001}",
            "remote_critic_rm.in_process=true",
            f"critic.pretrained_checkpoint.restore_from_path={policy}",
            "critic.trainer.precision=32",
            "exp_manager.checkpoint_callback_params.save_top_k=-1",
        ]
        cli.run("train_gpt_ppo_actor", overrides)
        return read_metrics(log_directory)

    rows = run_ppo(tmp_path / "complete")
    success_rates = [row["train_rollouts/success_rate"] for row in rows]
    assert success_rates[0] < 0.5 and min(success_rates[-3:]) > 0.8, success_rates
    assert max(row["train_rollouts/logprob_gap"] for row in rows) < 1e-3
    assert rows[0]["train_rollouts/init_policy_kl"] < 1e-4
    assert run_ppo(copy_interrupted_run(tmp_path / "complete", tmp_path / "resumed", "checkpoints/step_20")) == rows


def test_the_episodes_of_a_grpo_group_start_from_the_same_record(policy, prompts, tmp_path):
    overrides = [
        *create_overrides("grpo", policy, tmp_path, "MixedActionEnvironment"),
        f"model.data.data_prefix.train={prompts}",
        "trainer.grpo.num_rollouts_per_prompt=2",
        "environment.threads=2",
        f"rewards=[{{function: {ROOT}/tests/toy_rewards.py:score_letter_fraction}}]",
    ]
    cli.run("train_gpt_grpo", overrides)
    logged_prompts = [sample["prompt"] for sample in read_jsonl(tmp_path / "samples.jsonl")][:4]
    assert [a == b for a, b in pairwise(logged_prompts)] == [True, False, True]
    row = read_metrics(tmp_path)[0]
    total_reward = row["train_rollouts/rewards/environment"] + row["train_rollouts/rewards/score_letter_fraction"]
    assert row["train_rollouts/rewards"] == pytest.approx(total_reward) and row["train_optim/grad_norm"] > 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "environment.options.failure=raise",
            r"(?s)MixedActionEnvironment raised in step.*return 1 / 0.*ZeroDivisionError",
        ),
        ("environment.options.failure=gym", r"must return \(observation, reward, terminated, truncated, info\)"),
        ("model.encoder_seq_length=3", "first observation has 3 tokens"),
    ],
    ids=["exception", "invalid_result", "long_observation"],
)
def test_an_environment_error_stops_the_run(override, message, policy, tmp_path):
    overrides = create_overrides("grpo", policy, tmp_path, "MixedActionEnvironment")
    with pytest.raises(UserError, match=message):
        cli.run("train_gpt_grpo", [*overrides, *get_layout_overrides("pp2"), override])
