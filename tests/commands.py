"""Commands that several test modules run."""

from nemo_like_aligner import cli
from tests.harness import ROOT, get_layout_overrides

REWARDS_FILE = ROOT / "tests/toy_rewards.py"


def add_prefix(prefix, overrides):
    return [f"{prefix}{override}" for override in overrides]


def run_grpo(policy, prompts, directory, *overrides):
    """Four steps of four samples, with a validation and a checkpoint after every second step."""
    defaults = [
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"model.data.data_prefix={{train: [{prompts}], validation: [{prompts}]}}",
        f"rewards=[{{function: {REWARDS_FILE}:score_letter_fraction, name: letters}}]",
        "model.grpo={num_rollout_samples: 2, length_params: {max_length: 5}}",
        "trainer.grpo={max_steps: 4, val_check_interval: 2, num_rollouts_per_prompt: 2}",
        "exp_manager.checkpoint_callback_params.save_top_k=-1",
        f"exp_manager.explicit_log_dir={directory}",
    ]
    cli.run("train_gpt_grpo", [*defaults, *get_layout_overrides("one"), *overrides])
    return directory
