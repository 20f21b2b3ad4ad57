"""Reads the metrics and samples in a log directory, to which a job may still be writing."""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import translate_os_errors


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Sample(NamedTuple):
    step: int
    split: str
    prompt: str
    response: str
    reward: float


class Run(NamedTuple):
    label: str
    directory: Path
    curves: dict[str, Curve]


def read_runs(directories: Sequence[Path]) -> list[Run]:
    # abspath, unlike resolve, retains the name of a symlink such as `latest`.
    paths = list(dict.fromkeys(Path(os.path.abspath(directory)) for directory in directories))
    return [Run(_get_unique_suffix(path, paths), path, read_curves(path)) for path in paths]


def read_curves(directory: Path) -> dict[str, Curve]:
    if not os.path.isfile(path := directory / "metrics.jsonl"):
        matches = [directory] if directory.name == path.name else sorted(directory.glob(f"*/{path.name}"))
        suggestions = ", ".join(str(match.parent) for match in matches[:5])
        hint = f"try {suggestions}" if matches else "pass the log directory of a run that has completed a step"
        raise UserError(f"{path} does not exist: {hint}")
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, value...
    for step, metrics in _read_jsonl(path, _parse_metrics, "`step` and numbers"):
        for name, value in metrics.items():
            points[name].extend((step, value))
    tables = {name: np.frombuffer(flat).reshape(-1, 2) for name, flat in points.items()}
    return {name: Curve(*table[table[:, 0].argsort(kind="stable")].T) for name, table in tables.items()}


def read_samples(directory: Path) -> dict[str, tuple[list[Sample], list[Sample]]]:
    """Split -> the samples of its first step and of its last. The second list is empty if there is one step."""
    path = directory / "samples.jsonl"
    samples_by_split: dict[str, tuple[list[Sample], list[Sample]]] = {}
    for sample in _read_jsonl(path, _parse_sample, ", ".join(Sample._fields)) if path.exists() else ():
        first, last = samples_by_split.setdefault(sample.split, ([], []))
        if last and last[0].step != sample.step:
            last.clear()
        (last if first and first[0].step != sample.step else first).append(sample)
    return samples_by_split


def _get_unique_suffix(path: Path, paths: Sequence[Path]) -> str:
    for length in range(1, len(path.parts)):
        if sum(other.parts[-length:] == path.parts[-length:] for other in paths) == 1:
            return "/".join(path.parts[-length:])
    return str(path)


def _parse_metrics(step: int, **metrics: float) -> tuple[int, dict[str, float]]:
    return int(step), {name: float(value) for name, value in metrics.items()}


def _parse_sample(step: int, split: str, prompt: str, response: str, reward: float, **_: Any) -> Sample:
    return Sample(int(step), str(split), str(prompt), str(response), float(reward))


def _read_jsonl[T](path: Path, parse: Callable[..., T], expected: str) -> Iterator[T]:
    with translate_os_errors(f"read {path}"), path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield parse(**json.loads(line))
            except (ValueError, TypeError, OverflowError) as error:
                if not line.endswith("\n"):  # the job is writing the line, or was killed while writing it
                    return
                raise UserError(f"{path}, line {line_number}: expected a JSON object with {expected}") from error
