"""Proximal policy optimization (Schulman et al. 2017), with a critic."""

import logging
from itertools import islice
from statistics import fmean
from typing import ClassVar

from pydantic import NonNegativeInt

from nemo_like_aligner.algorithms.advantages import compute_gae, normalize_advantages
from nemo_like_aligner.algorithms.base import Resources, register_algorithm
from nemo_like_aligner.algorithms.online import WARMUP, RngKey
from nemo_like_aligner.algorithms.policy_gradient import KLRewardConfig, PolicyGradientAlgorithm, average_by_sample
from nemo_like_aligner.common.config import Fraction, option
from nemo_like_aligner.core import Batch, CheckpointInfo, Metrics, Timers, compute_statistics
from nemo_like_aligner.rollout.worker import Rollout

log = logging.getLogger(__name__)


class PPOConfig(KLRewardConfig, prefix="trainer.ppo"):
    BLOCK, CONFIG_NAME, USES_CRITIC = "ppo", "gpt_ppo_actor", True
    gamma: Fraction = option(1.0, "GAE's gamma", key="trainer.ppo.discount_factor")
    gae_lambda: Fraction = option(0.95, "GAE's lambda")
    normalize_advantages: bool = option(True, "Normalizes advantages over the response tokens of a rollout")
    critic_warmup_steps: NonNegativeInt = option(0, "Rollouts before the first step that train only the critic")
    DEFAULTS: ClassVar = {"exp_manager.name": "megatron_gpt_ppo_actor"}


@register_algorithm("train_gpt_ppo_actor", PPOConfig)
class PPO(PolicyGradientAlgorithm[PPOConfig]):
    """Train a policy by PPO against a critic server."""

    def __init__(self, config: PPOConfig, resources: Resources) -> None:
        super().__init__(config, resources)
        assert resources.critic
        self.critic = resources.critic

    def collect_rollout(self, prompts: Batch, rng_key: RngKey, timers: Timers) -> tuple[Rollout, Metrics]:
        rollout = self.generate_rollout(prompts, rng_key, timers, self._add_values_and_logprobs)
        batch, config = rollout.batch, self.config
        values, rewards = batch.get_trained("old_values"), self.compute_token_rewards(rollout, rollout.rewards)
        advantages, returns = compute_gae(rewards, values, batch.trained_lengths, config.gamma, config.gae_lambda)
        metrics = rollout.compute_metrics() | self.compute_logprob_metrics(rollout)
        metrics |= compute_statistics(advantages=advantages, returns=returns, values=values)
        metrics["rewards_with_kl"] = average_by_sample(batch, rewards)
        advantages = normalize_advantages(advantages) if config.normalize_advantages else advantages
        return rollout.with_trained_columns(advantages=advantages, returns=returns), metrics

    def train_epochs(self, epochs: list[Batch], timers: Timers) -> Metrics:
        with timers("critic_update_wait"):
            critic_updates = [self.critic.train_batch(epoch) for epoch in epochs]  # overlaps with the actor's update
        metrics = super().train_epochs(epochs, timers)
        # Block here, so that a failed update raises, and the next rollout gets current values.
        with timers("critic_update_wait"):
            return metrics | {"critic_loss": fmean(loss for update in critic_updates for loss in update.result())}

    def save(self, checkpoint: CheckpointInfo) -> None:
        self.critic.save(checkpoint.run_id, checkpoint.step, checkpoint.earlier_steps).result()
        super().save(checkpoint)

    def load(self, checkpoint: CheckpointInfo) -> None:
        self.critic.restore(checkpoint.run_id, checkpoint.step).result()
        super().load(checkpoint)
        step_count = 0 if checkpoint.step else self.config.critic_warmup_steps
        for step, prompts in enumerate(islice(self.iterate_prompts((WARMUP,)), step_count), 1):
            rollout, _ = self.collect_rollout(prompts, (WARMUP, step), Timers())
            updates = [self.critic.train_batch(epoch) for epoch in self.shuffle_epochs(rollout, (WARMUP, step))]
            log.info("critic warm-up %d: loss %.3f", step, fmean(x for update in updates for x in update.result()))

    def _add_values_and_logprobs(self, samples: Batch, timers: Timers) -> Batch:
        with timers("critic_wait"):  # an in-process critic computes here
            values = self.critic.compute_values(samples)
        samples = self.add_logprobs(samples, timers)  # overlaps with the critic's request
        with timers("critic_wait"):
            return samples.with_trained_columns(old_values=values.result()[samples.logits_mask])
