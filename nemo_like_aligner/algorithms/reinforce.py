"""Policy gradients without a critic: RLOO, and REINFORCE++ (Hu et al. 2025)."""

from typing import ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from nemo_like_aligner.algorithms import advantages
from nemo_like_aligner.algorithms.base import register_algorithm
from nemo_like_aligner.algorithms.online import RngKey
from nemo_like_aligner.algorithms.policy_gradient import KLRewardConfig, PolicyGradientAlgorithm, average_by_sample
from nemo_like_aligner.common import UserError, option
from nemo_like_aligner.core import Batch, Metrics, Outputs, Timers, compute_statistics
from nemo_like_aligner.rollout.worker import Rollout

Estimator = Literal["rloo", "reinforce_pp", "reinforce_pp_baseline"]


class ReinforceConfig(KLRewardConfig, prefix="trainer.reinforce"):
    BLOCK, CONFIG_NAME = "reinforce", "gpt_reinforce_actor"
    algorithm: Estimator = option("rloo", "The advantage estimator: rloo, reinforce_pp or reinforce_pp_baseline")
    num_rollouts_per_prompt: PositiveInt = option(4, "Samples of each prompt")
    DEFAULTS: ClassVar = {"exp_manager.name": "megatron_gpt_reinforce_actor"}

    def model_post_init(self, _: object) -> None:
        if self.num_rollouts_per_prompt < 2 and self.algorithm != "reinforce_pp":
            raise UserError(f"trainer.reinforce.num_rollouts_per_prompt=1 must be at least 2 for {self.algorithm}")


@register_algorithm("train_gpt_reinforce_actor", ReinforceConfig)
class Reinforce(PolicyGradientAlgorithm[ReinforceConfig]):
    """Train a policy by RLOO or REINFORCE++."""

    def collect_rollout(self, prompts: Batch, rng_key: RngKey, timers: Timers) -> tuple[Rollout, Metrics]:
        rollout = self.generate_rollout(prompts, rng_key, timers, self.add_logprobs)
        estimate = self._estimate_rloo if self.config.algorithm == "rloo" else self._estimate_reinforce_pp
        token_advantages, metrics = estimate(rollout)
        metrics = rollout.compute_metrics() | self.compute_logprob_metrics(rollout) | metrics
        return rollout.with_trained_columns(advantages=token_advantages), metrics

    def compute_losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        if self.config.algorithm != "rloo":
            return super().compute_losses(outputs, batch)
        bonus = self.config.entropy_bonus * outputs["entropy"]
        return {"loss": -batch.get_trained("advantages") * outputs["logprobs"] - bonus, "scaled_entropy": bonus}

    def _estimate_rloo(self, rollout: Rollout) -> tuple[Tensor, Metrics]:
        batch = rollout.batch
        mean_kl = batch.sum_by_row(batch.get_trained("kl")) / batch.trained_lengths
        rewards = rollout.rewards - self.config.kl_penalty * mean_kl
        # As in NeMo-Aligner, a sample that is excluded from the loss is also excluded from its group's baseline.
        groups = torch.where(self.get_rows_in_loss(batch), rollout.group_ids, -1 - torch.arange(len(batch)))
        row_advantages = advantages.compute_leave_one_out(rewards, groups)
        metrics = compute_statistics(advantages=row_advantages) | {"rewards_with_kl": rewards.mean().item()}
        return batch.expand_to_tokens(row_advantages), metrics

    def _estimate_reinforce_pp(self, rollout: Rollout) -> tuple[Tensor, Metrics]:
        """PPO's token rewards, with returns that are normalized over the rollout instead of a critic."""
        rewards = rollout.rewards
        if self.config.algorithm == "reinforce_pp_baseline":
            rewards = advantages.compute_group_advantages(rewards, rollout.group_ids, divide_by_std=False)
        rewards = self.compute_token_rewards(rollout, rewards)
        returns, _ = advantages.compute_gae(rewards, torch.zeros_like(rewards), rollout.batch.trained_lengths, 1.0, 1.0)
        metrics = compute_statistics(returns=returns) | {"rewards_with_kl": average_by_sample(rollout.batch, rewards)}
        return advantages.normalize_advantages(returns), metrics
