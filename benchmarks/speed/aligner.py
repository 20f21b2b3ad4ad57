"""Measures this package through its commands. Overrides define the work; keys that affect speed keep their defaults."""

import re
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.speed.baseline_runner import run_module
from benchmarks.speed.job import (
    KL_PENALTY,
    LORA_RANK,
    SAMPLES_PER_PROMPT,
    Job,
    Result,
    Settings,
    read_jsonl,
    write_jsonl,
)
from benchmarks.speed.processes import ProcessError, run_process, start_process
from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.serving.http import HttpClient

EXECUTABLE = Path(sys.executable).with_name("nemo-like-aligner")
CLIENT_COUNT = 16
TRAINERS = {  # the command, and the name of its keys under `trainer` and `model`
    "ppo": ("run_ppo", "ppo"),
    "grpo": ("train_gpt_grpo", "grpo"),
    "rloo": ("train_gpt_reinforce_actor", "reinforce"),
    "reward": ("train_reward_model", "rm"),
    "dpo": ("train_gpt_dpo", "dpo"),
    "kto": ("train_gpt_kto", "kto"),
    "sft": ("train_gpt_sft", "sft"),
    "lora": ("train_gpt_sft", "sft"),
}


def measure_job(job: Job, extra_overrides: Settings, directory: Path) -> Result:
    records_path = write_jsonl(directory / "records.jsonl", job.records)
    task, _, variant = job.task.partition("-")
    if task == "start":
        return _measure_startup(job, variant, records_path, directory)
    if task == "generate":
        return _measure_generation(job, extra_overrides, records_path, directory)
    if task in TRAINERS:
        return _measure_training(job, task, extra_overrides, records_path, directory)
    return _measure_scoring(job, records_path, directory) | {"tokens": sum(map(sum, job.lengths))}


def _measure_training(job: Job, task: str, extra_overrides: Settings, records_path: Path, directory: Path) -> Result:
    command, block = TRAINERS[task]
    overrides: Settings = {
        "pretrained_checkpoint.restore_from_path": job.reward_model if task == "reward" else job.model,
        "model.data.train_ds.file_path" if block == "sft" else "model.data.data_prefix": (
            records_path if block == "sft" else f"{{train: ['{records_path}']}}"
        ),
        "exp_manager.explicit_log_dir": directory,
        "exp_manager.create_checkpoint_callback": "false",
        f"trainer.{block}.train_random_sampler": "false",
        "model.global_batch_size": job.batch_size,
    }
    if job.max_new_tokens:
        overrides[f"model.{block}.num_rollout_samples"] = job.batch_size
        overrides[f"model.{block}.length_params.max_length"] = job.max_new_tokens
    if task in ("grpo", "rloo"):
        overrides["model.global_batch_size"] *= SAMPLES_PER_PROMPT
        overrides[f"trainer.{block}.num_rollouts_per_prompt"] = SAMPLES_PER_PROMPT
        overrides[f"model.{block}.length_params.min_length"] = job.max_new_tokens
        overrides["rewards"] = f"[{{function: '{Path(__file__).with_name('job.py')}:compute_reward'}}]"
    if task in ("ppo", "rloo"):
        overrides[f"trainer.{block}.initial_policy_kl_penalty"] = KL_PENALTY
    if task == "reward":
        overrides["model.data.append_eod"] = "true"  # as TRL does
    if task == "lora":
        overrides |= {"model.peft.peft_scheme": "lora", "model.peft.lora_tuning.adapter_dim": LORA_RANK}
    if task == "ppo":
        overrides = {f"actor.{key}": value for key, value in overrides.items()}
        overrides["critic.pretrained_checkpoint.restore_from_path"] = job.reward_model
        overrides["critic.model.global_batch_size"] = job.batch_size
    run_process(_build_command(command, overrides | extra_overrides), directory / "log")
    steps, metrics_path = [], directory / "metrics.jsonl"
    for metrics in read_jsonl(metrics_path):
        timers = {name.removeprefix("timers/"): x for name, x in metrics.items() if name.startswith("timers/")}
        seconds = timers.pop("step_time")
        steps.append({"seconds": seconds, "tokens": round(timers.pop("tokens_per_second") * seconds), **timers})
    return job.average_timed_steps(steps) | {"ended": metrics_path.stat().st_mtime}


def _measure_generation(job: Job, extra_overrides: Settings, records_path: Path, directory: Path) -> Result:
    overrides = extra_overrides | {
        "pretrained_checkpoint.restore_from_path": job.model,
        "prompts_file": records_path,
        "output_file": directory / "samples.jsonl",
        "length_params.min_length": job.max_new_tokens,
        "length_params.max_length": job.max_new_tokens,
    }
    log = run_process(_build_command("generate", overrides), directory / "log")
    token_count, seconds = _find_last_match(r"generated (\d+) tokens in ([\d.]+) s", log)
    return {"seconds": float(seconds), "tokens": int(token_count), "ended": overrides["output_file"].stat().st_mtime}


def _measure_scoring(job: Job, records_path: Path, directory: Path) -> Result:
    client = HttpClient("127.0.0.1", port := find_free_port(), 600)

    def request_reward(text: str) -> None:
        client.infer("reward_model", {"sentences": np.array([[text.encode()]], object)}, "rewards")

    command = _build_command("serve_reward_model", {"rm_model_file": job.reward_model, "inference.port": port})
    with start_process(command, directory / "server.log", "at http:"), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        client.await_server(partial(request_reward, "Hello"))
        if job.task == "latency":
            return run_module(sys.executable, "local_forward", job, {"port": port}, directory)
        list(pool.map(request_reward, job.texts))  # warmup; the server caches no results
        if job.task == "server":
            seconds = timeit.timeit(lambda: list(pool.map(request_reward, job.texts)), number=1)
            return {"seconds": seconds, "ended": time.time()}
        flags = {"--input-file": records_path, "--output-file": directory / "labeled.jsonl", "--port": port}
        # The progress bar's elapsed time spans from the first request to the last output line.
        bar_format = "took {elapsed_s:.3f} s"
        log = run_process(_build_command("attribute_annotate", flags), directory / "log", TQDM_BAR_FORMAT=bar_format)
        return {"seconds": float(_find_last_match(r"took ([\d.]+) s", log)), "ended": time.time()}


def _measure_startup(job: Job, variant: str, records_path: Path, directory: Path) -> Result:
    if variant == "ppo":
        start_time = time.time()
        step = _measure_training(job, "ppo", {}, records_path, directory)
        step_start_time = step["ended"] - step["seconds"]
        return {"seconds": step_start_time - start_time, "ended": step_start_time}
    argument, expected_status = ("--help", 0) if variant == "help" else ("actor.model.global_batch_sise=8", 1)
    run_command = partial(run_process, [EXECUTABLE, "run_ppo", argument], directory / "log", expected_status)
    return {"seconds": median(timeit.repeat(run_command, number=1, repeat=3)), "ended": time.time()}


def _build_command(name: str, arguments: Settings) -> list:
    return [EXECUTABLE, name, *(f"{key}={value}" for key, value in arguments.items())]


def _find_last_match(pattern: str, log: str) -> Any:
    if not (matches := re.findall(pattern, log)):
        raise ProcessError(f"{log[-3000:]}\nno line of the output matches `{pattern}`")
    return matches[-1]
