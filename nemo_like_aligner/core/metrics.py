"""Named scalars, and timers."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

from torch import Tensor

Metrics = dict[str, float]


def add_prefix(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}


def average_metrics(steps: Sequence[Metrics]) -> Metrics:
    return {name: fmean(metrics[name] for metrics in steps) for name in steps[0]}


def compute_statistics(**columns: Tensor) -> Metrics:
    means = {f"{name}_mean": values.mean().item() for name, values in columns.items()}
    return means | {f"{name}_std": values.std(correction=0).item() for name, values in columns.items()}


class Timers:
    def __init__(self) -> None:
        self.seconds: Metrics = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start
