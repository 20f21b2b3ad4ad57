"""Runs each baseline, and lists the settings to try for it."""

import json
import os
import pickle
import time
from fnmatch import fnmatch
from pathlib import Path
from statistics import fmean
from urllib.request import ProxyHandler, Request, build_opener

from transformers import AutoTokenizer

from benchmarks.speed.flops import HAS_NATIVE_BF16
from benchmarks.speed.job import SAMPLES_PER_PROMPT, Job, Result, Settings, read_jsonl
from benchmarks.speed.processes import run_process, start_process
from nemo_like_aligner.launch.cluster import find_free_port

# With fewer tokens matmuls are inefficient, and more add padding and cache misses.
TARGET_TOKENS_PER_PASS = 400 if HAS_NATIVE_BF16 else 600


def list_settings(baseline: str, job: Job) -> list[Settings]:
    """The first entry is the default, which is most likely the fastest."""
    row_count, mean_length = len(job.lengths) // job.step_count, fmean(map(sum, job.lengths))
    if baseline == "llama.cpp":
        default = {"slots": min(row_count, 32), "flash_attention": "off"}
        return _vary_settings(default, slots=[min(row_count, x) for x in (8, 64)], flash_attention=["on"])
    choices: dict[str, list] = {"bf16": [False] if HAS_NATIVE_BF16 else [], "compile": [True, False]}
    common = {"bf16": HAS_NATIVE_BF16, "compile": False}
    if job.task.startswith("generate"):
        size = 16 if row_count == 32 and mean_length > 100 else 32  # a single batch would be half padding
        sizes = [min(row_count, x) for x in (8, 16, 32, 64)]
        return _vary_settings({"batch": min(row_count, size)} | common, batch=sizes, **choices)
    common["compile"] = True
    if baseline == "transformers":
        sizes = sorted([1, 2, 4, 8, 16, 32], key=lambda x: abs(x * mean_length - TARGET_TOKENS_PER_PASS))
        return _vary_settings({"batch": sizes[0]} | common, batch=sizes[:3], **choices)

    example_count = job.batch_size * (SAMPLES_PER_PROMPT if job.task in ("grpo", "rloo") else 1)
    min_size = 2 if job.task == "kto" else 1  # TRL's KTO rejects a micro-batch size of 1
    sizes = [x for x in range(min_size, example_count + 1) if example_count % x == 0]
    sizes.sort(key=lambda x: abs(x * mean_length * row_count / example_count - TARGET_TOKENS_PER_PASS))
    default = {"micro_batch": sizes[0], **common}
    if job.task == "ppo":
        default["rollout_batch"], choices["rollout_batch"] = example_count, [max(1, example_count // 2)]
    if job.task in ("sft", "lora") and sizes[0] > 1:  # TRL's packing, with the same records in each step
        default["padding_free"], choices["padding_free"] = True, [False]
    if HAS_NATIVE_BF16:
        choices["fp32_master"] = [True]
    return _vary_settings(default, micro_batch=sizes[:3], **choices)


def filter_settings(candidates: list[Settings], patterns: list[str]) -> list[Settings]:
    """Returns the default, and the candidates that differ from it only in keys that match one of `patterns`."""

    def is_selected(settings: Settings) -> bool:
        changed_keys = (key for key, value in settings.items() if candidates[0].get(key) != value)
        return all(any(fnmatch(key, pattern) for pattern in patterns) for key in changed_keys)

    return list(filter(is_selected, candidates))


def _vary_settings(default: Settings, **choices: list) -> list[Settings]:
    """Returns `default`, and its variants with one value changed."""
    variants = [default | {name: value} for name, values in choices.items() for value in values]
    return list({str(x): x for x in [default, *variants]}.values())


def run_module(python: str, module: str, job: Job, settings: Settings, directory: Path) -> Result:
    """Runs a program of the `baselines` package with the interpreter `python`."""
    (directory / "job.pickle").write_bytes(pickle.dumps((job, settings)))
    command = [python, "-m", f"{__package__}.baselines.{module}", directory]
    # This package's ranks enable huge pages, which also speed up the baselines.
    run_process(command, directory / "log", THP_MEM_ALLOC_ENABLE="1")
    return read_jsonl(directory / "result.json")[0]


def convert_to_gguf(python: str, job: Job, directory: Path) -> Path:
    if not (directory / "model.gguf").exists():
        directory.mkdir(parents=True, exist_ok=True)
        run_module(python, "to_gguf", job, {}, directory)
    return directory / "model.gguf"


def measure_llama_cpp(executable: str, gguf_path: Path, job: Job, settings: Settings, directory: Path) -> Result:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    prompts = tokenizer([x["prompt"] for x in job.records]).input_ids
    # The server fails on a sample that is not valid UTF-8, so disable the tokens that are a partial character.
    logit_bias = [[x, False] for x in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([x])]
    port, slot_count, opener = find_free_port(), settings["slots"], build_opener(ProxyHandler({}))

    def request_completions(rows: list[list[int]], new_token_count: int) -> int:
        body = {"prompt": rows, "n_predict": new_token_count, "ignore_eos": True, "samplers": ["temperature"]}
        data = json.dumps(body | {"temperature": 1.0, "logit_bias": logit_bias}).encode()
        request = Request(f"http://127.0.0.1:{port}/completion", data, {"Content-Type": "application/json"})
        with opener.open(request) as response:
            replies = json.load(response)
        return sum(x["tokens_predicted"] for x in (replies if len(rows) > 1 else [replies]))

    command = [executable, "--model", gguf_path, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["--parallel", slot_count, "--ctx-size", slot_count * (max(map(sum, job.lengths)) + 8)]
    command += ["--flash-attn", settings["flash_attention"], "--threads", len(os.sched_getaffinity(0))]
    with start_process(command, directory / "log", ready_text="all slots are idle"):
        request_completions([[100, 101]], 2)  # warmup
        start_time = time.perf_counter()
        token_count = request_completions(sorted(prompts, key=len), job.max_new_tokens)
        return {"seconds": time.perf_counter() - start_time, "tokens": token_count, "ended": time.time()}
