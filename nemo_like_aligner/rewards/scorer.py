"""A reward model in this process. The reward server wraps it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_like_aligner.core import Batch, Deferred, TrainEngine, ValueHead


@dataclass(frozen=True)
class Standardization:
    mean: float = 0.0
    std: float = 1.0

    def __call__(self, scores: Tensor) -> Tensor:
        return (scores - self.mean) / self.std


def create_reward_head(pad_id: int | None) -> ValueHead:
    """Read each row at its last token that is not `pad_id`, as transformers does for a sequence classifier."""

    def get_positions(batch: Batch) -> Tensor:
        is_content = torch.ones_like(batch.tokens, dtype=torch.bool) if pad_id is None else batch.tokens != pad_id
        return batch.positions == batch.get_last_positions(is_content).clamp(min=0)[batch.row_ids]

    return ValueHead(get_positions)


@dataclass(frozen=True)
class LocalScorer:
    engine: TrainEngine
    standardize: Standardization
    pad_id: int | None
    fingerprint: str  # of the checkpoint

    def compute_rewards(self, batch: Batch) -> Deferred[Tensor]:
        scores = self.engine.forward(batch, create_reward_head(self.pad_id))["scores"]
        return Deferred.from_value(self.standardize(scores))
