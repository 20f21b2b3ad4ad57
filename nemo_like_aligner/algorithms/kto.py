"""Kahneman-Tversky optimization (Ethayarajh et al. 2024)."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from nemo_like_aligner.algorithms.base import ModelInfo, Task, register_algorithm
from nemo_like_aligner.algorithms.losses import MIN_MARGIN, compute_kto_loss
from nemo_like_aligner.algorithms.offline import Objective
from nemo_like_aligner.algorithms.preference import PreferenceAlgorithm, PreferenceConfig, compute_row_logprobs
from nemo_like_aligner.common import UserError, option
from nemo_like_aligner.core import Batch, LogProbsHead, Outputs
from nemo_like_aligner.data.formats import KTOFormat


class KTOConfig(PreferenceConfig, prefix="model.kto"):
    BLOCK, CONFIG_NAME = "kto", "gpt_kto"
    desirable_loss_weight: NonNegativeFloat = option(1.0, "Weight of the desirable answers")
    undesirable_loss_weight: NonNegativeFloat = option(1.0, "Weight of the undesirable answers")

    def model_post_init(self, _: object) -> None:
        if self.batch.global_batch_size < 2:
            raise UserError("model.global_batch_size=1 must be at least 2: KTO's baseline swaps answers between rows")


@register_algorithm("train_gpt_kto", KTOConfig)
class KTO(PreferenceAlgorithm[KTOConfig]):
    """Train on desirable and undesirable answers, by KTO."""

    @classmethod
    def create_task(cls, config: KTOConfig, model: ModelInfo) -> Task:
        record_format = KTOFormat(tokenizer=model.tokenizer, as_chat=config.data.chat, add_eos=config.append_eod)
        return Task(config.data.create_splits(record_format), config.batch.global_batch_size)

    def create_objective(self, batch: Batch) -> Objective:
        config, swapped = self.config.loss, swap_answers(batch, self.resources.context_length)
        swapped = swapped.with_row_columns(reference=compute_row_logprobs(self.reference, swapped))
        swapped_logprobs = self.model.forward(swapped, LogProbsHead())["logprobs"]
        baseline = max(0.0, config.compute_log_ratios(swapped, swapped_logprobs).mean().item())

        def compute_losses(outputs: Outputs, micro_batch: Batch) -> dict[str, Tensor]:
            desirable, logprobs = micro_batch.per_row["desirable"], outputs["logprobs"]
            log_ratios = config.compute_log_ratios(micro_batch, logprobs)
            weights = torch.where(desirable, self.config.desirable_loss_weight, self.config.undesirable_loss_weight)
            kto_loss = weights * compute_kto_loss(log_ratios, desirable, baseline, config.beta)
            sft_loss = -config.compute_sft_logprobs(micro_batch, logprobs) * desirable
            loss = config.preference_loss_weight * kto_loss + config.sft_loss_weight * sft_loss
            is_correct = torch.where(desirable, log_ratios - baseline, baseline - log_ratios) > MIN_MARGIN
            means = {"rewards_chosen_mean": log_ratios * desirable, "rewards_rejected_mean": log_ratios * ~desirable}
            return {"loss": loss, "acc": is_correct, "kl": torch.full_like(log_ratios, baseline), **means}

        desirable_count = int(batch.per_row["desirable"].sum())
        counts = {"rewards_chosen_mean": desirable_count, "rewards_rejected_mean": len(batch) - desirable_count}
        batch = batch.with_row_columns(reference=self.get_reference_logprobs(batch))
        return Objective(batch, LogProbsHead(), compute_losses, len(batch), counts)


def swap_answers(batch: Batch, max_length: int) -> Batch:
    """Join each prompt to a later row's answer. All rows use one shift, so every answer is used once."""
    rows, starts = batch.get_rows(), batch.prompt_lengths.tolist()
    prompts = torch.tensor([hash(tuple(row[:start].tolist())) for row, start in zip(rows, starts, strict=True)])
    # Avoid shifts that match equal prompts, such as the adjacent rows of a pair.
    shift = min(range(1, len(rows)), key=lambda x: int((prompts == prompts.roll(x)).sum()), default=0)

    def splice_rows(column: Sequence[Tensor]) -> list[Tensor]:
        pairs = [(row, (row + shift) % len(column)) for row in range(len(column))]
        return [torch.cat([column[a][: starts[a]], column[b][starts[b] :]])[:max_length] for a, b in pairs]

    loss_mask = torch.cat(splice_rows(batch.loss_mask.split(batch.lengths.tolist())))
    return Batch.from_rows(splice_rows(rows)).with_token_columns(loss_mask=loss_mask)
