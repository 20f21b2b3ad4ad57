"""The reward of a sample: a weighted sum over reward models, Python functions and environments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_like_aligner.common import UserError
from nemo_like_aligner.core import Batch
from nemo_like_aligner.core.protocols import Deferred, Scorer
from nemo_like_aligner.data.tokenizer import Tokenizer

type RowValues = Tensor  # [B]


class RewardResult(NamedTuple):
    values: RowValues
    is_valid: RowValues | bool = True  # false where the reward model truncated the sample


RewardSource = Callable[[Batch], Deferred[RewardResult]]


@dataclass(frozen=True)
class WeightedRewards:
    sources: Mapping[str, tuple[float, RewardSource]]  # by name, each with its weight

    def submit_batch(self, samples: Batch) -> Deferred[dict[str, Tensor]]:
        """The result has the row columns `rewards`, `is_valid`, and `rewards/NAME` without its weight."""
        submitted = [(name, weight, source(samples)) for name, (weight, source) in self.sources.items()]

        def collect_columns() -> dict[str, Tensor]:
            columns = {"rewards": torch.zeros(len(samples)), "is_valid": torch.ones(len(samples), dtype=torch.bool)}
            for name, weight, deferred in submitted:
                columns[f"rewards/{name}"], is_valid = deferred.result()
                columns["rewards"] += weight * columns[f"rewards/{name}"]
                columns["is_valid"] &= is_valid
            return columns

        return Deferred(collect_columns)


@dataclass(frozen=True)
class TokenRewards:
    """A reward model with the actor's vocabulary. Samples get the special tokens that its training texts had."""

    scorer: Scorer
    tokenizer: Tokenizer
    special_tokens: Sequence[list[int]]  # that its tokenizer adds before and after a text
    context_length: int

    def __call__(self, samples: Batch) -> Deferred[RewardResult]:
        rows = zip(samples.get_rows(), samples.records, strict=True)
        batch = Batch.from_rows(self._add_special_tokens(row.tolist(), bool(x["messages"])) for row, x in rows)
        scores = self.scorer.compute_rewards(batch)
        return Deferred(lambda: RewardResult(to_scalar_rewards(scores.result())))

    def _add_special_tokens(self, row: list[int], is_chat: bool) -> list[int]:
        (prefix, suffix), (actor_prefix, _) = self.special_tokens, self.tokenizer.default_special_tokens
        tokens = row if is_chat or row[: len(actor_prefix)] != actor_prefix else row[len(actor_prefix) :]
        tokens = tokens if tokens[: len(prefix)] == prefix else prefix + tokens
        for ending in (self.tokenizer.reply_ending_tokens if is_chat else [], suffix):
            overlap = max(n for n in range(len(ending) + 1) if tokens[len(tokens) - n :] == ending[:n])
            tokens = tokens + ending[overlap:]
        return tokens if len(tokens) <= self.context_length else row


def to_scalar_rewards(scores: Tensor) -> Tensor:
    if scores.shape[1] != 1:
        cause = f"training needs one reward for each sample, but the reward model returns {scores.shape[1]}"
        raise UserError(f"{cause}: start its server with model.regression.merge_attributes=true")
    if not scores.isfinite().all():
        raise UserError("the reward model returned a reward that is not finite")
    return scores.squeeze(1)


def decode_responses(samples: Batch, tokenizer: Tokenizer) -> list[str]:
    rows = zip(samples.get_rows(), samples.prompt_lengths.tolist(), strict=True)
    return [tokenizer.decode_response(row.tolist(), prompt_length) for row, prompt_length in rows]
