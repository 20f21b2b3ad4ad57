"""The interfaces through which algorithms use models. Every rank makes the same calls, and gets the same results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.heads import OutputHead, Outputs
from nemo_like_aligner.core.metrics import Metrics

# (outputs, micro-batch), both on the device -> named scalars, each a sum over the micro-batch divided by its count in
# the global batch. The engine sums each over the micro-batches, and differentiates the one named "loss".
type LossFunction = Callable[[Outputs, Batch], dict[str, Tensor]]


@dataclass(frozen=True)
class Deferred[T]:
    """The result of a submitted call. Unlike a Future's, `result()` may be a collective, so every rank must call it."""

    result: Callable[[], T]

    @classmethod
    def from_value(cls, value: T) -> "Deferred[T]":
        return cls(lambda: value)


@dataclass(frozen=True)
class CheckpointInfo:
    run_id: str | None
    step: int
    directory: Path | None  # None at step 0
    earlier_steps: tuple[int, ...] = ()  # of the run's other checkpoints; set while this one is written


class RankZeroRunner(Protocol):
    def __call__[T](self, action: Callable[[], T], /) -> T:
        """Run `action` on rank 0, and return its result or raise its error on every rank."""


class TrainEngine(Protocol):
    @property
    def step_count(self) -> int: ...
    @property
    def head_width(self) -> int: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def forward(self, batch: Batch, head: OutputHead, /) -> Outputs: ...
    def evaluate(self, batch: Batch, head: OutputHead, loss: LossFunction, /) -> Metrics: ...
    def train_step(self, batch: Batch, head: OutputHead, loss: LossFunction, /) -> tuple[Metrics, Outputs]: ...
    def create_snapshot(self) -> Self: ...
    def save(self, directory: Path, metadata: Mapping[str, Any] = ..., /) -> None: ...
    def load(self, directory: Path | None, /) -> None: ...
    def save_snapshot(self, directory: Path, /) -> None: ...
    def load_snapshot(self, directory: Path, /) -> None: ...


class Scorer(Protocol):
    def compute_rewards(self, batch: Batch) -> Deferred[Tensor]:
        """[B, head width]"""


class Critic(Protocol):
    def compute_values(self, batch: Batch) -> Deferred[Tensor]:
        """[T] the value of the state after each token."""

    def train_batch(self, batch: Batch) -> Deferred[list[float]]:
        """Fit the column `returns`, clipped around `old_values`. Return the loss of each optimizer step."""

    def save(self, run_id: str | None, step: int, keep: Sequence[int]) -> Deferred[None]:
        """Save under the actor's `step`, before the actor does. `keep` has the actor's other checkpoint steps."""

    def restore(self, run_id: str | None, step: int) -> Deferred[None]:
        """Load the checkpoint of the actor's `step`, or the initial weights for step 0."""
