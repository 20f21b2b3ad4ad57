"""Selects the metrics that the report shows, and their chart titles."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nemo_like_aligner.tools.report.runs import Curve, Run

# Title -> a regular expression for metric names. Group 1 is the split, if the metric has one.
ROLLOUTS, OFFLINE = "(train|val)_rollouts/", "(train|val[^/]*)/"
LEARNING = {
    "Reward": ROLLOUTS + "rewards",
    "Episode success rate": ROLLOUTS + "success_rate",
    "KL from the reference": "(train|val[^/]*)(?:_rollouts/init_policy_kl|/kl)",
    "Policy loss": "(train)_optim/loss",
    "Critic loss": "(train)_optim/critic_loss",
    "Loss": OFFLINE + "loss",
    "Accuracy": OFFLINE + "acc",
    "Reward of chosen responses": OFFLINE + "rewards_chosen_mean",
    "Reward of rejected responses": OFFLINE + "rewards_rejected_mean",
}
LENGTHS = {
    "Generated tokens per sample": ROLLOUTS + "generation_length",
    "Fraction of samples not truncated": ROLLOUTS + "fraction_of_samples_properly_ended",
    "Turns per episode": ROLLOUTS + "turns",
    "Prompt tokens per sample": ROLLOUTS + "prompt_lengths",
}
OPTIMIZER = {
    "Gradient norm": "(train)(?:_optim)?/grad_norm",
    "Learning rate": "(train)(?:_optim)?/lr",
    "Fraction of tokens clipped": "(train)_optim/clip_fraction",
}
SPEED = {"Seconds per step": "(?:timers|train)/step_time()", "Tokens per second": "timers/tokens_per_second()"}
PHASES = {  # the non-overlapping components of `step_time`
    "generate": "generation",
    "logprobs": "log-probs",
    "init_logprobs": "reference",
    "critic_wait": "wait for scores",
    "actor_update": "actor update",
    "critic_update_wait": "wait for critic",
}


class Line(NamedTuple):
    run: Run
    split: str
    curve: Curve


def select_lines(runs: Sequence[Run], pattern: str) -> list[Line]:
    matches = [(run, re.fullmatch(pattern, name), run.curves[name]) for run in runs for name in sorted(run.curves)]
    return [Line(run, match[1] or "train", curve) for run, match, curve in matches if match]


def get_reward_source_patterns(runs: Sequence[Run]) -> dict[str, str]:
    """Title -> pattern. A run with one source is skipped, since that chart would duplicate its reward."""
    prefix = "train_rollouts/rewards/"
    by_run = [[name.removeprefix(prefix) for name in run.curves if name.startswith(prefix)] for run in runs]
    return {f"Reward: {x}": f"{ROLLOUTS}rewards/{re.escape(x)}" for names in by_run if len(names) > 1 for x in names}


def compute_phase_seconds(run: Run) -> dict[str, float]:
    """Returns each phase's total over the run, divided by the step count."""
    if "timers/step_time" not in run.curves:
        return {}
    step_count = len(run.curves["timers/step_time"].steps)
    means = {name: float(np.nansum(curve.values)) / step_count for name, curve in run.curves.items()}
    phases = {title: means[f"timers/{name}"] for name, title in PHASES.items() if f"timers/{name}" in means}
    remainder = {"other" if phases else "training": max(means["timers/step_time"] - sum(phases.values()), 0.0)}
    validation = {"validation": means["timers/validation_time"]} if "timers/validation_time" in means else {}
    return phases | remainder | validation
