"""Group relative policy optimization (Shao et al. 2024), with the changes of Dr. GRPO and DAPO as options."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from nemo_like_aligner.algorithms.advantages import compute_group_advantages, compute_group_mean, compute_length_penalty
from nemo_like_aligner.algorithms.base import ModelInfo, Task, register_algorithm
from nemo_like_aligner.algorithms.losses import estimate_kl
from nemo_like_aligner.algorithms.online import REFILL, RngKey
from nemo_like_aligner.algorithms.policy_gradient import PolicyGradientAlgorithm, PolicyGradientConfig
from nemo_like_aligner.common import AtLeastTwo, UserError, option
from nemo_like_aligner.core import Batch, Metrics, Outputs, Timers, compute_statistics
from nemo_like_aligner.rollout.worker import Rollout

Normalization = Literal["token", "sequence", "constant"]


class GRPOConfig(PolicyGradientConfig, prefix="trainer.grpo"):
    BLOCK, CONFIG_NAME = "grpo", "gpt_grpo"
    num_rollouts_per_prompt: AtLeastTwo = option(8, "Samples of each prompt, which GRPO compares")
    normalize_by_std: bool = option(True, "Divides advantages by their group's standard deviation; Dr. GRPO: false")
    loss_normalization: Normalization = option("token", "token: DAPO; sequence: the GRPO paper; constant: Dr. GRPO")
    overlong_buffer: NonNegativeInt = option(0, "DAPO: tokens before max_length over which the length penalty grows")
    overlong_penalty: NonNegativeFloat = option(1.0, "DAPO: the length penalty at max_length")
    dynamic_sampling_rounds: NonNegativeInt = option(0, "DAPO: maximum rollouts to replace groups of equal rewards")
    DEFAULTS: ClassVar = {"exp_manager.name": "megatron_gpt_grpo", "model.grpo.num_rollout_samples": 64}
    DEFAULTS |= {"trainer.grpo.initial_policy_kl_penalty": 0.0}


@register_algorithm("train_gpt_grpo", GRPOConfig)
class GRPO(PolicyGradientAlgorithm[GRPOConfig]):
    """Train a policy by GRPO."""

    @classmethod
    def create_task(cls, config: GRPOConfig, model: ModelInfo) -> Task:
        setting = f"trainer.grpo.overlong_buffer={config.overlong_buffer}"
        if config.overlong_buffer > (max_length := config.generation.get_max_new_tokens(model.context_length)):
            raise UserError(f"{setting} must not exceed model.grpo.length_params.max_length={max_length}")
        if config.overlong_buffer and config.environment.target:
            raise UserError(f"{setting} is for single responses: penalize length in the environment")
        return super().create_task(config, model)

    def collect_rollout(self, prompts: Batch, rng_key: RngKey, timers: Timers) -> tuple[Rollout, Metrics]:
        config, hooks = self.config, [] if self.config.dynamic_sampling_rounds else [self.add_logprobs]
        rollout = self.generate_rollout(prompts, rng_key, timers, *hooks)
        metrics = rollout.compute_metrics()
        metrics["fraction_of_uniform_groups"] = 1 - _has_varied_rewards(rollout).double().mean().item()
        if config.dynamic_sampling_rounds:
            rollout, sampling_metrics = self._replace_uniform_groups(rollout, rng_key, timers)
            metrics |= sampling_metrics
        rewards, max_length = rollout.rewards, self.worker.sampling.max_new_tokens
        if config.overlong_buffer:
            penalty = compute_length_penalty(rollout.batch.trained_lengths, max_length, config.overlong_buffer)
            rewards = rewards - config.overlong_penalty * penalty
        advantages = compute_group_advantages(rewards, rollout.group_ids, divide_by_std=config.normalize_by_std)
        metrics |= self.compute_logprob_metrics(rollout) | compute_statistics(advantages=advantages)
        return rollout.with_trained_columns(advantages=rollout.batch.expand_to_tokens(advantages)), metrics

    def compute_losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        losses = super().compute_losses(outputs, batch)
        if self.resources.reference:
            losses["kl"] = estimate_kl(outputs["logprobs"], batch.get_trained("reference_logprobs"))
            losses["loss"] = losses["loss"] + self.config.kl_penalty * losses["kl"]
        return losses

    def compute_loss_weights(self, batch: Batch, in_loss: Tensor) -> Tensor:
        if self.config.loss_normalization == "token":
            return super().compute_loss_weights(batch, in_loss)
        is_constant = self.config.loss_normalization == "constant"
        return in_loss / len(batch) / (self.worker.sampling.max_new_tokens if is_constant else batch.trained_lengths)

    def _replace_uniform_groups(self, first: Rollout, rng_key: RngKey, timers: Timers) -> tuple[Rollout, Metrics]:
        """DAPO's dynamic sampling. If no group of any round has varied rewards, train on the first round."""
        batch, group_count = first.batch.filter_rows(_has_varied_rewards(first)), self.config.num_rollout_samples
        round_count, max_rounds = 1, self.config.dynamic_sampling_rounds
        prompts = self.iterate_prompts((REFILL, *rng_key))
        while round_count < max_rounds and len(batch.per_row["group_id"].unique()) < group_count:
            rollout = self.generate_rollout(next(prompts), (*rng_key, round_count), timers)
            extra = rollout.batch.with_row_columns(group_id=rollout.group_ids + round_count * group_count)
            batch = Batch.concatenate([batch, extra.filter_rows(_has_varied_rewards(rollout))])
            round_count += 1
        batch = batch.filter_rows(batch.per_row["group_id"].unique(return_inverse=True)[1] < group_count)
        rollout = replace(first, batch=self.add_logprobs(batch if len(batch) else first.batch, timers))
        return rollout, {"sampling_rounds": round_count, "kept_samples": len(batch)}


def _has_varied_rewards(rollout: Rollout) -> Tensor:
    """[B] whether a sample's group has more than one distinct reward."""
    deviations = (rollout.rewards - compute_group_mean(rollout.rewards, rollout.group_ids)[0]).abs()
    return compute_group_mean(deviations, rollout.group_ids)[0] > 0
