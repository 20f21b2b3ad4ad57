"""Direct preference optimization, and its variants IPO and RPO."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from nemo_like_aligner.algorithms.base import ModelInfo, Requirements, Task, register_algorithm
from nemo_like_aligner.algorithms.losses import MIN_MARGIN, PREFERENCE_LOSSES
from nemo_like_aligner.algorithms.offline import Objective
from nemo_like_aligner.algorithms.preference import PreferenceAlgorithm, PreferenceConfig, PreferenceLossConfig
from nemo_like_aligner.common import option, section
from nemo_like_aligner.core import Batch, LogProbsHead, Outputs
from nemo_like_aligner.data.formats import PreferenceFormat

LossName = Literal["dpo", "ipo", "rpo_sq", "rpo_bwd_kl", "rpo_fwd_kl"]


class DPOLossConfig(PreferenceLossConfig):
    preference_loss: LossName = option("dpo", "dpo, ipo, rpo_sq, rpo_bwd_kl or rpo_fwd_kl")
    gt_reward_scale: NonNegativeFloat = option(1.0, "RPO: multiplies chosen_reward - rejected_reward")


class DPOConfig(PreferenceConfig, prefix="model.data"):
    BLOCK, CONFIG_NAME = "dpo", "gpt_dpo"
    loss: DPOLossConfig = section("model.dpo")
    default_chosen_reward: float = option(1.0, "RPO: for a record without `chosen_reward`")
    default_rejected_reward: float = option(0.0, "RPO: for a record without `rejected_reward`")

    def get_requirements(self) -> Requirements:
        return replace(super().get_requirements(), rows_per_example=2)


def create_dpo_objective(pairs: Batch, reference_logprobs: Tensor, config: DPOLossConfig) -> Objective:
    """Rows alternate between chosen and rejected."""

    def compute_losses(outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        chosen, rejected = config.compute_log_ratios(batch, outputs["logprobs"]).view(-1, 2).unbind(1)
        reward_gap = config.gt_reward_scale * (batch.per_row["reward"][::2] - batch.per_row["reward"][1::2])
        preference_loss = PREFERENCE_LOSSES[config.preference_loss](chosen - rejected, config.beta, reward_gap)
        sft_loss = -config.compute_sft_logprobs(batch, outputs["logprobs"])[::2]
        loss = config.preference_loss_weight * preference_loss + config.sft_loss_weight * sft_loss
        losses = {"loss": loss, "preference_loss": preference_loss, "sft_loss": sft_loss}
        means = {"rewards_chosen_mean": chosen, "rewards_rejected_mean": rejected}
        return {**losses, "acc": chosen - rejected > MIN_MARGIN, **means}

    pairs = pairs.with_row_columns(reference=reference_logprobs)
    return Objective(pairs, LogProbsHead(), compute_losses, len(pairs) // 2)


@register_algorithm("train_gpt_dpo", DPOConfig)
class DPO(PreferenceAlgorithm[DPOConfig]):
    """Train on chosen and rejected answers, by DPO, IPO or RPO."""

    @classmethod
    def create_task(cls, config: DPOConfig, model: ModelInfo) -> Task:
        rewards = config.default_chosen_reward, config.default_rejected_reward
        shared: dict = {"tokenizer": model.tokenizer, "as_chat": config.data.chat, "add_eos": config.append_eod}
        record_format = PreferenceFormat(**shared, default_rewards=rewards)
        return Task(config.data.create_splits(record_format), config.batch.global_batch_size)

    def create_objective(self, batch: Batch) -> Objective:
        return create_dpo_objective(batch, self.get_reference_logprobs(batch), self.config.loss)
