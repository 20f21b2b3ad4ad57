"""Rejection sampling: SFT on the best samples of each prompt."""

from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from nemo_like_aligner.algorithms.base import register_algorithm
from nemo_like_aligner.algorithms.online import OnlineAlgorithm, OnlineConfig, RngKey
from nemo_like_aligner.common import UserError, option
from nemo_like_aligner.core import Batch, Metrics, Outputs, Timers
from nemo_like_aligner.rollout.worker import Rollout


class RejectionSamplingConfig(OnlineConfig, prefix="model.rs"):
    BLOCK, CONFIG_NAME = "rs", "gpt_rs_actor"
    num_rollouts_per_prompt: PositiveInt = option(4, "Samples of each prompt")
    top_n_rollouts: PositiveInt = option(1, "The best samples of each prompt, which are trained on")
    DEFAULTS: ClassVar = {"exp_manager.name": "megatron_gpt_rs_actor"}

    def model_post_init(self, _: object) -> None:
        if self.top_n_rollouts > (count := self.num_rollouts_per_prompt):
            raise UserError(f"model.rs.top_n_rollouts={self.top_n_rollouts} exceeds num_rollouts_per_prompt={count}")

    def get_trained_samples_per_prompt(self) -> int:
        return self.top_n_rollouts


@register_algorithm("train_gpt_rs_actor", RejectionSamplingConfig)
class RejectionSampling(OnlineAlgorithm[RejectionSamplingConfig]):
    """Train a policy on the best of its samples."""

    def collect_rollout(self, prompts: Batch, rng_key: RngKey, timers: Timers) -> tuple[Rollout, Metrics]:
        rollout = self.generate_rollout(prompts, rng_key, timers)
        rewards = torch.where(self.get_rows_in_loss(rollout.batch), rollout.rewards, -torch.inf).tolist()
        ranked_groups = (sorted(rows, key=lambda row: -rewards[row]) for rows in rollout.get_groups())
        best = rollout.select_rows([row for rows in ranked_groups for row in rows[: self.config.top_n_rollouts]])
        return best, rollout.compute_metrics() | {"kept_rewards": best.rewards.mean().item()}

    def compute_losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -outputs["logprobs"]}
