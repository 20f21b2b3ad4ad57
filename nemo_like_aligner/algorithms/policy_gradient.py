"""The base class of online algorithms with advantages, a clipped ratio and a KL penalty."""

from dataclasses import replace

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from nemo_like_aligner.algorithms.advantages import compute_token_rewards
from nemo_like_aligner.algorithms.base import Requirements, Resources
from nemo_like_aligner.algorithms.losses import compute_policy_loss
from nemo_like_aligner.algorithms.online import OnlineAlgorithm, OnlineConfig
from nemo_like_aligner.common import option
from nemo_like_aligner.core import Batch, LogProbsHead, Metrics, Outputs, Timers
from nemo_like_aligner.rollout.discrete_actions import compute_logprobs
from nemo_like_aligner.rollout.worker import Rollout


class PolicyGradientConfig(OnlineConfig, prefix="model.{block}"):
    ratio_eps: PositiveFloat = option(0.2, "The ratio is clipped to this distance from 1; RLOO has no ratio")
    ratio_eps_high: PositiveFloat | None = option(None, "The distance above 1, as in DAPO; null: ratio_eps")
    entropy_bonus: NonNegativeFloat = option(0.0, "Weight of the entropy that is subtracted from the loss")
    kl_penalty: NonNegativeFloat = option(
        0.01, "Weight of the KL term; 0 loads no reference model", key="trainer.{block}.initial_policy_kl_penalty"
    )

    def get_requirements(self) -> Requirements:
        return replace(super().get_requirements(), uses_reference=self.kl_penalty > 0)


class KLRewardConfig(PolicyGradientConfig, prefix="trainer.{block}"):
    use_absolute_kl: bool = option(True, "The KL term in the reward is the absolute log-ratio; false: the log-ratio")


class PolicyGradientAlgorithm[C: PolicyGradientConfig](OnlineAlgorithm[C]):
    def __init__(self, config: C, resources: Resources) -> None:
        super().__init__(config, resources)
        self.head = LogProbsHead(self.head.temperature, config.entropy_bonus != 0)

    def compute_losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """PPO's loss on the column `advantages`."""
        logprobs, clip_low = outputs["logprobs"], self.config.ratio_eps
        old_logprobs = batch.get_trained("old_logprobs") if "old_logprobs" in batch.per_token else logprobs.detach()
        ratio, clip_high = (logprobs - old_logprobs).exp(), self.config.ratio_eps_high or clip_low
        bonus, clamped = self.config.entropy_bonus * outputs["entropy"], ratio.clamp(1 - clip_low, 1 + clip_high)
        loss = compute_policy_loss(ratio, batch.get_trained("advantages"), clip_low, clip_high) - bonus
        ratios = {"ppo_ratio": ratio, "ppo_ratio_clamped": clamped, "clip_fraction": ratio != clamped}
        return {"loss": loss, **ratios, "scaled_entropy": bonus}

    def add_logprobs(self, batch: Batch, timers: Timers) -> Batch:
        """Add the token column `kl` and, if the update needs them, `old_logprobs` and `reference_logprobs`."""
        config, reference, head = self.config, self.resources.reference, LogProbsHead(self.head.temperature)
        logprobs = batch.get_trained("logprobs")
        if not reference and config.epochs_per_rollout == 1 and len(batch) <= config.batch.global_batch_size:
            return batch.with_trained_columns(kl=torch.zeros_like(logprobs))  # the only update is on-policy
        if self.model.dtype != torch.float32:
            # In bf16, decoding differs from a full forward pass by more than the KL.
            with timers("logprobs"):
                logprobs = compute_logprobs(self.model, batch, head)
        with timers("init_logprobs"):
            reference_logprobs = compute_logprobs(reference, batch, head) if reference else logprobs
        kl = logprobs - reference_logprobs
        kl = kl.abs() if isinstance(config, KLRewardConfig) and config.use_absolute_kl else kl
        return batch.with_trained_columns(old_logprobs=logprobs, reference_logprobs=reference_logprobs, kl=kl)

    def compute_logprob_metrics(self, rollout: Rollout) -> Metrics:
        batch, metrics = rollout.batch, {}
        if "old_logprobs" in batch.per_token:
            metrics["logprob_gap"] = (batch.get_trained("old_logprobs") - rollout.logprobs).abs().max().item()
            if self.resources.reference:
                metrics["init_policy_kl"] = average_by_sample(batch, batch.get_trained("kl"))
        return metrics

    def compute_token_rewards(self, rollout: Rollout, rewards: Tensor) -> Tensor:
        """[B] -> [N], minus the KL penalty. The reward of an environment's turn stays at that turn."""
        batch, turn_rewards = rollout.batch, rollout.turn_rewards
        final_rewards, kl = rewards - batch.sum_by_row(turn_rewards), batch.get_trained("kl")
        return turn_rewards + compute_token_rewards(final_rewards, kl, batch.trained_lengths, self.config.kl_penalty)


def average_by_sample(batch: Batch, values: Tensor) -> float:
    """[N] -> the mean over samples of the mean over each sample's tokens."""
    return (batch.sum_by_row(values) / batch.trained_lengths).mean().item()
