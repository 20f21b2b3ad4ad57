"""The base class of algorithms that train on a fixed dataset."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from nemo_like_aligner.algorithms.base import Algorithm, AlgorithmConfig, CountOrFraction, resolve_count
from nemo_like_aligner.common import option
from nemo_like_aligner.core import Batch, LossFunction, Metrics, OutputHead, Outputs, add_prefix

PROGRESS_METRICS = {"loss": "train/loss", "accuracy": "train/acc", "val loss": "val/loss", "val acc": "val/acc"}


class OfflineConfig(AlgorithmConfig, prefix="trainer.{block}"):
    limit_val_batches: CountOrFraction = option(1.0, "Global batches in a validation (float: fraction of the data)")

    def get_validation_batch_size(self) -> int | None:
        """None: as in training."""
        return None


@dataclass(frozen=True)
class Objective:
    """For one global batch. Each loss is summed, and divided by its entry in `counts`, or else by `count`."""

    batch: Batch
    head: OutputHead
    compute_losses: LossFunction  # elementwise
    count: int
    counts: Mapping[str, int] = field(default_factory=dict)

    def reduce_losses(self, outputs: Outputs, micro_batch: Batch) -> dict[str, Tensor]:
        losses = self.compute_losses(outputs, micro_batch)
        return {name: values.sum() / max(self.counts.get(name, self.count), 1) for name, values in losses.items()}


class OfflineAlgorithm[C: OfflineConfig](Algorithm[C]):
    progress_metrics = PROGRESS_METRICS

    @abstractmethod
    def create_objective(self, batch: Batch) -> Objective: ...

    def train_step(self, step: int, batch: Batch) -> Metrics:
        return self.optimize(self.create_objective(batch))

    def optimize(self, objective: Objective) -> Metrics:
        return add_prefix("train", self.model.train_step(objective.batch, objective.head, objective.reduce_losses)[0])

    def validate(self) -> Metrics:
        metrics: Metrics = {}
        for split in self.resources.validation_data:
            metrics |= add_prefix(split, self.evaluate(self.iterate_validation_batches(split)))
        return metrics

    def iterate_validation_batches(self, split: str) -> Iterable[Batch]:
        dataset = self.resources.validation_data[split]
        size = self.config.get_validation_batch_size() or self.resources.examples_per_step
        batch_count = resolve_count(self.config.limit_val_batches, -(-len(dataset) // size))
        return dataset.iterate_in_order(size, size * batch_count)

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        """Return the metrics that the concatenation of `batches` would have."""
        totals, counts = defaultdict[str, float](float), defaultdict[str, int](int)
        for objective in map(self.create_objective, batches):
            for name, mean in self.model.evaluate(objective.batch, objective.head, objective.reduce_losses).items():
                totals[name] += mean * (count := objective.counts.get(name, objective.count))
                counts[name] += count
        return {name: total / max(counts[name], 1) for name, total in totals.items()}
