"""The job that every system runs, and its result. The baselines' environments also import this module."""

import json
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Settings = dict[str, Any]
# `seconds` and `tokens` of one step or call, the Unix time at which the timed work `ended`, and optional details.
Result = dict[str, Any]
KL_PENALTY, LORA_RANK, SAMPLES_PER_PROMPT = 0.01, 32, 8


@dataclass
class Job:
    task: str
    model: str
    records: list[dict]  # those of the warmup steps come first
    lengths: list[tuple[int, int]]  # prompt and answer tokens of each row in the timed steps
    reward_model: str = ""
    batch_size: int = 0  # records in a step
    warmup_step_count: int = 0
    step_count: int = 1  # timed steps
    max_new_tokens: int = 0
    texts: list[str] = field(default_factory=list)  # the inputs of a reward model

    def average_timed_steps(self, steps: list[dict[str, float]]) -> Result:
        assert len(steps) == self.warmup_step_count + self.step_count, steps
        warmup_steps, timed_steps = steps[: self.warmup_step_count], steps[self.warmup_step_count :]
        means = {name: sum(step.get(name, 0) for step in timed_steps) / self.step_count for name in steps[-1]}
        return means | {"warm_up_s": sum(step["seconds"] for step in warmup_steps)}


def compute_reward(prompt: str, response: str) -> float:
    """It takes negligible time, and differs within a group, so that no system can skip a sample."""
    return zlib.crc32(response.encode()) / 2**32


def run_baseline(measure: Callable[[Job, Settings, Path], Result]) -> None:
    """The main function of a baseline program, whose only argument is its working directory."""
    directory = Path(sys.argv[1])
    job, settings = pickle.loads((directory / "job.pickle").read_bytes())
    write_jsonl(directory / "result.json", [measure(job, settings, directory) | {"ended": time.time()}])


def read_jsonl(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_jsonl(path: Path, records: Iterable[dict], mode: str = "w") -> Path:
    with path.open(mode) as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path
