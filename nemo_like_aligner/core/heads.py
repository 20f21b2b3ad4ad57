"""Output heads: which hidden states to select, and what to compute from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nemo_like_aligner.core.batch import Batch

type Outputs = dict[str, Tensor]  # each has one entry per selected position, in batch order
type TopKReducer = Callable[[Tensor, Tensor, Tensor, Batch], Outputs]
type PositionSelector = Callable[[Batch], Tensor]


class OutputProjection(Protocol):
    """The model's output layers. `hidden` is [N, H]."""

    def compute_logprobs(self, hidden: Tensor, ids: Tensor, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        """Returns log softmax(logits / temperature) at `ids` [N, K], and the entropy [N] (zeros unless `entropy`)."""

    def compute_top_tokens(self, hidden: Tensor, count: int) -> Tensor:
        """[N, count] the most likely next tokens, in descending order."""

    def compute_scores(self, hidden: Tensor) -> Tensor:
        """[N, head width] the output of the reward head."""


class OutputHead(Protocol):
    @property
    def get_positions(self) -> Callable[[Batch], Tensor]:
        """A method or a function that maps the global batch to a [T] mask of the hidden states to select."""

    def __call__(self, model: OutputProjection, hidden: Tensor, batch: Batch) -> Outputs:
        """`batch` is a micro-batch on the device of `hidden`."""


@dataclass(frozen=True)
class LogProbsHead:
    """`logprobs` [N] of the trained tokens, and `entropy` [N] of their distributions (zeros unless requested)."""

    temperature: float = 1.0
    entropy: bool = False

    def get_positions(self, batch: Batch) -> Tensor:
        return batch.logits_mask

    def __call__(self, model: OutputProjection, hidden: Tensor, batch: Batch) -> Outputs:
        targets = batch.tokens[batch.trained_indices].unsqueeze(1)
        logprobs, entropy = model.compute_logprobs(hidden, targets, self.temperature, self.entropy)
        return {"logprobs": logprobs.squeeze(1), "entropy": entropy}


@dataclass(frozen=True)
class TopKHead:
    """Log-probs of the trained tokens [N], log-probs of K candidates for each [N, K], and the candidates' ids.

    `reduce` maps these three to the outputs on the device, so that no [N, K] tensor has to be transferred.
    """

    candidates: str | int  # the name of a top-k column of ids, or K for the model's top K
    reduce: TopKReducer
    temperature: float = 1.0

    def get_positions(self, batch: Batch) -> Tensor:
        return batch.logits_mask

    def __call__(self, model: OutputProjection, hidden: Tensor, batch: Batch) -> Outputs:
        source = self.candidates
        ids = model.compute_top_tokens(hidden, source) if isinstance(source, int) else batch.top_k_columns[source]
        targets = torch.cat([batch.tokens[batch.trained_indices].unsqueeze(1), ids], 1)
        logprobs, _ = model.compute_logprobs(hidden, targets, self.temperature, entropy=False)
        return self.reduce(logprobs[:, 0], logprobs[:, 1:], ids, batch)


@dataclass(frozen=True)
class ValueHead:
    """`scores` [selected positions, head width] from the reward head."""

    get_positions: PositionSelector

    def __call__(self, model: OutputProjection, hidden: Tensor, batch: Batch) -> Outputs:
        return {"scores": model.compute_scores(hidden)}
