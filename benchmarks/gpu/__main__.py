"""Times each task on one GPU against the GPU's measured limits, and prints each row when it completes."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import aligner, baselines
from benchmarks.gpu.inputs import SEEDS, Inputs
from benchmarks.speed.flops import count_parameters, count_row_flops
from nemo_like_aligner.launch.processes import prepare_environment


def run_in_subprocess(function: Callable, *arguments: object) -> Any:
    """The exit of the subprocess releases all of its GPU memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@dataclass
class Benchmark:
    """Each method returns the seconds and the text of the Result column."""

    inputs: Inputs
    trl_python: str | None
    peak_flops: float
    bandwidth: float  # bytes per second

    def measure_ppo(self, row_count: int) -> tuple[float, str]:
        seconds = run_in_subprocess(aligner.time_ppo, self.inputs, row_count)
        name, time_baseline = "the same steps implemented with transformers, not TRL", partial(baselines.time_ppo)
        if self.trl_python:
            name, time_baseline = "TRL 1.12", partial(baselines.time_trl_ppo, python=self.trl_python)
        baseline_seconds = run_in_subprocess(time_baseline, self.inputs, row_count)
        return seconds, f"{baseline_seconds / seconds:.2f}x {name} ({baseline_seconds:.2f} s)"

    def measure_decode(self, shape: str, row_count: int) -> tuple[float, str]:
        """The limit excludes prefill. Each step reads the weights once, and the KV cache of each running row."""
        seconds, prefill_seconds = run_in_subprocess(aligner.time_decode, self.inputs, row_count, shape)
        config, rows = self.inputs.create_config(shape), self.inputs.create_rows(row_count, SEEDS[-1])
        cached_token_count = sum(len(prompt) + step for prompt, answer in rows for step in range(1, len(answer)))
        element_count = (max(len(answer) for _, answer in rows) - 1) * sum(count_parameters(config))
        elements_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        element_count += cached_token_count * elements_per_token
        result = f"{2 * element_count / self.bandwidth / (seconds - prefill_seconds):.0%} of the bandwidth limit"
        if shape == "1B":
            baseline_seconds = run_in_subprocess(baselines.time_generation, self.inputs, row_count)
            result += f", {baseline_seconds / seconds:.2f}x transformers ({baseline_seconds:.2f} s)"
        return seconds, result

    def measure_utilization(self, shape: str, row_count: int, task: str, time_task: Callable) -> tuple[float, str]:
        seconds = run_in_subprocess(time_task, self.inputs, row_count, shape)
        config, rows = self.inputs.create_config(shape), self.inputs.create_rows(row_count, SEEDS[-1])
        flop_count = sum(count_row_flops(config, task, len(prompt), len(answer)) for prompt, answer in rows)
        return seconds, f"{flop_count / seconds / self.peak_flops:.0%} of peak throughput"


DECODE, UTILIZATION = Benchmark.measure_decode, Benchmark.measure_utilization
ROWS: dict[str, tuple] = {  # title, target, and the measuring method with its arguments
    "ppo": ("PPO step, 1B, 256 prompts", "5x", Benchmark.measure_ppo, 256),
    "decode-256": ("Decode, 1B, batch 256", "50%, and 5x", DECODE, "1B", 256),
    "sft": ("SFT step, 1B, 128 rows", "50%", UTILIZATION, "1B", 128, "sft", aligner.time_sft),
    "reward": ("Reward model step, 1B, 128 rows", "50%", UTILIZATION, "1B", 128, "reward", aligner.time_reward_step),
    "decode-1": ("Decode, 8B, batch 1", "70%", DECODE, "8B", 1),
    "decode-64": ("Decode, 8B, batch 64", "70%", DECODE, "8B", 64),
    "lora": ("LoRA step, 8B, 64 rows", "50%", UTILIZATION, "8B", 64, "lora", partial(aligner.time_sft, use_lora=True)),
    "scoring": ("Reward scoring, 8B, 128 rows", "65%", UTILIZATION, "8B", 128, "server", aligner.time_scoring),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--trl-python", help="an interpreter with TRL 1.12; default: a PPO baseline in transformers")
    parser.add_argument("--tiny", action="store_true", help="a smoke test on any device; its figures are meaningless")
    args, failed_rows = parser.parse_args(), []
    if not torch.cuda.is_available() and not args.tiny:
        parser.error("PyTorch detects no GPU: pass --tiny for a smoke test on the CPU")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    prepare_environment()  # for the subprocesses
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as directory:  # 21 GB
        inputs = Inputs(Path(directory), device, args.tiny)
        benchmark = Benchmark(inputs, args.trl_python, *run_in_subprocess(aligner.measure_device_limits, inputs))
        device_name = run_in_subprocess(torch.cuda.get_device_name) if device.type == "cuda" else "CPU"
        print(f"{device_name}: {benchmark.peak_flops / 1e12:.0f} TFLOP/s, {benchmark.bandwidth / 1e12:.2f} TB/s\n")
        print("| Task | Seconds | Result | Target |\n| --- | --- | --- | --- |", flush=True)
        for row in args.rows:
            title, target, measure, *arguments = ROWS[row]
            try:
                seconds, result = measure(benchmark, *arguments)
                print(f"| {title} | {seconds:.2f} | {result} | {target} |", flush=True)
            except Exception:
                traceback.print_exc()
                failed_rows.append(row)
    if failed_rows:
        sys.exit(f"failed rows: {' '.join(failed_rows)}")


if __name__ == "__main__":
    main()
