"""Generates and scores the samples of an online algorithm."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nemo_like_aligner.common import UserError
from nemo_like_aligner.core import Batch, Metrics, SamplingParams, Timers
from nemo_like_aligner.core.inference import InferenceEngine, Seed
from nemo_like_aligner.rewards.sources import WeightedRewards
from nemo_like_aligner.rollout.episodes import TURN_REWARDS, EpisodeRunner

log = logging.getLogger(__name__)
Hook = Callable[[Batch, Timers], Batch]  # adds columns to samples that have no rewards yet


@dataclass(frozen=True)
class Rollout:
    """B scored samples with N generated tokens. The values are columns of `batch`, so they follow its rows."""

    batch: Batch
    policy_version: int  # the optimizer step count of the weights that generated it

    @property
    def logprobs(self) -> Tensor:
        """[N] as the sampler computed them."""
        return self.batch.get_trained("logprobs")

    @property
    def rewards(self) -> Tensor:
        """[B] the weighted sum over the reward sources."""
        return self.batch.per_row["rewards"]

    @property
    def turn_rewards(self) -> Tensor:
        """[N] the part of `rewards` that an environment returned, at the last token of each turn."""
        return self.batch.per_token.get(TURN_REWARDS, torch.zeros(len(self.batch.tokens)))[self.batch.loss_mask]

    @property
    def group_ids(self) -> Tensor:
        """[B] equal for the samples of one prompt, which are adjacent."""
        return self.batch.per_row["group_id"]

    @property
    def truncated(self) -> Tensor:
        """[B] true where the finish reason is a length or turn limit."""
        return ~self.batch.per_row["ended"]

    def get_groups(self) -> list[list[int]]:
        return self.batch.with_row_columns(group=self.group_ids).get_groups()

    def select_rows(self, rows: Sequence[int] | Tensor) -> "Rollout":
        return replace(self, batch=self.batch.select(rows))

    def with_trained_columns(self, **columns: Tensor) -> "Rollout":
        return replace(self, batch=self.batch.with_trained_columns(**columns))

    def compute_metrics(self) -> Metrics:
        batch = self.batch
        columns = {
            **{name: values for name, values in batch.per_row.items() if name.partition("/")[0] == "rewards"},
            "prompt_lengths": batch.lengths - batch.trained_lengths,
            "response_lengths": batch.lengths,  # including the prompt, as in NeMo-Aligner
            "generation_length": batch.trained_lengths,
            "fraction_of_samples_properly_ended": ~self.truncated,
        }
        if "turns" in batch.per_row:
            columns["turns"] = batch.per_row["turns"]
            if not batch.per_row["success"].isnan().all():
                columns["success_rate"] = batch.per_row["success"].nan_to_num()
        return {name: values.double().mean().item() for name, values in columns.items()} | {"rollout_size": len(batch)}


@dataclass(frozen=True)
class RolloutWorker:
    inference: InferenceEngine
    sampling: SamplingParams
    rewards: WeightedRewards
    episode_runner: EpisodeRunner | None = None  # with one, a sample is an episode

    def generate_rollout(self, prompts: Batch, group_size: int, seed: Seed, timers: Timers, *hooks: Hook) -> Rollout:
        """`hooks` run while the reward servers work."""
        group_ids = torch.arange(len(prompts)).repeat_interleave(group_size)
        prompts = replace(prompts.select(group_ids), per_row={"group_id": group_ids})
        with timers("generate"):
            if self.episode_runner:
                samples = self.episode_runner.run_episodes(self.inference, prompts, self.sampling, seed)
            else:
                samples = self.inference.generate(prompts, self.sampling, seed)
        with timers("critic_wait"):
            reward_columns = self.rewards.submit_batch(samples)
        for hook in hooks:
            samples = hook(samples, timers)
        with timers("critic_wait"):
            samples = samples.with_row_columns(**reward_columns.result())
        is_valid = samples.per_row["is_valid"]
        if not is_valid.any():
            raise UserError("every sample is too long for the reward model: raise its model.encoder_seq_length")
        if skipped_count := int((~is_valid).sum()):
            log.warning("%d of %d samples are too long for the reward model: skipped", skipped_count, len(samples))
        return Rollout(samples.filter_rows(is_valid), self.inference.policy_version)
