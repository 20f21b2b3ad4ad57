"""SteerLM 2.0: importance weights move the policy towards the posterior of the attributes."""

import torch
from torch import Tensor

from nemo_like_aligner.algorithms.base import ModelInfo, Task, register_algorithm
from nemo_like_aligner.algorithms.losses import compute_softmax_kl
from nemo_like_aligner.algorithms.offline import Objective, OfflineAlgorithm
from nemo_like_aligner.algorithms.sft import SFTConfig
from nemo_like_aligner.core import Batch, LogProbsHead, Outputs
from nemo_like_aligner.data.formats import SteerLM2Format


@register_algorithm("train_steerlm2", SFTConfig)
class SteerLM2(OfflineAlgorithm[SFTConfig]):
    """Train by SteerLM 2.0 on scored responses."""

    @classmethod
    def create_task(cls, config: SFTConfig, model: ModelInfo) -> Task:
        splits = config.data.create_splits(lambda _: SteerLM2Format(tokenizer=model.tokenizer))
        return config.create_task(splits, "SteerLM 2.0")

    def create_objective(self, batch: Batch) -> Objective:
        return Objective(batch, LogProbsHead(), compute_losses, len(batch.get_groups()))


def compute_losses(outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
    """A group has the responses to one prompt."""
    logprobs, lengths = batch.sum_by_row(outputs["logprobs"]), batch.trained_lengths.float()
    target, policy = (x - batch.per_row["log_proposal"] for x in (batch.per_row["log_target"], logprobs.detach()))
    losses, distances = [], []
    for rows in (slice(group[0], group[-1] + 1) for group in batch.get_groups()):
        weights = target[rows].softmax(0) - policy[rows].softmax(0)
        losses.append(-(weights * logprobs[rows]).sum() / lengths[rows].mean())
        distances.append(compute_softmax_kl(target[rows], policy[rows]))
    return {"loss": torch.stack(losses), "distance": torch.stack(distances)}
