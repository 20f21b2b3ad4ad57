"""Code for both releases of TRL."""

import time
from pathlib import Path

from torch._dynamo.utils import calculate_time_spent
from transformers import TrainerCallback

from benchmarks.speed.job import Job, Result


class StepTimer(TrainerCallback):
    """Subtracts compilation time from the step in which it occurs, and reports it separately."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.compile_s = 0.0

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._start_time = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        previous_compile_s, self.compile_s = self.compile_s, calculate_time_spent()["total_wall_time"]
        self.seconds.append(time.perf_counter() - self._start_time - (self.compile_s - previous_compile_s))
        self._start_time = time.perf_counter()

    def create_result(self, job: Job, token_counts: list[int]) -> Result:
        """`token_counts` has one entry for each step."""
        steps = [{"seconds": x, "tokens": count} for x, count in zip(self.seconds, token_counts, strict=True)]
        return job.average_timed_steps(steps) | {"compile_s": self.compile_s}


def create_training_arguments(directory: Path, example_count: int, micro_batch_size: int) -> dict:
    return {
        "output_dir": str(directory),
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": example_count // micro_batch_size,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }
