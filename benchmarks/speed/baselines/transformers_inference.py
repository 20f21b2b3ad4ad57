"""Generation and scoring in transformers, in batches sorted by length."""

import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.speed.baselines.compilation import compile_layers
from benchmarks.speed.job import Job, Result, Settings, run_baseline


def create_batches(rows: list[list[int]], batch_size: int) -> list[list[list[int]]]:
    """A much longer row starts a new batch, so that it adds no padding to the others."""
    batches: list[list[list[int]]] = []
    for row in sorted(rows, key=len):
        if not batches or len(batches[-1]) == batch_size or len(row) > 2 * len(batches[-1][0]) + 256:
            batches.append([])
        batches[-1].append(row)
    return batches


@torch.inference_mode()
def measure_job(job: Job, settings: Settings, directory: Path) -> Result:
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left" if job.max_new_tokens else "right")
    model_class = AutoModelForCausalLM if job.max_new_tokens else AutoModelForSequenceClassification
    dtype = "bfloat16" if settings.get("bf16") else "float32"
    model = model_class.from_pretrained(job.reward_model or job.model, dtype=dtype)
    if settings.get("compile") and job.max_new_tokens:
        model.forward = torch.compile(model.forward, dynamic=True)
    elif settings.get("compile"):
        compile_layers(model)

    def time_texts(texts: list[str], new_token_count: int) -> Result:
        start_time, token_count = time.perf_counter(), 0
        for rows in create_batches(tokenizer(texts).input_ids, settings["batch"]):
            inputs = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
            if new_token_count:
                limits = {"min_new_tokens": new_token_count, "max_new_tokens": new_token_count}
                samples = model.generate(**inputs, do_sample=True, top_k=0, **limits)
                token_count += samples.numel() - inputs.input_ids.numel()
            else:
                model(inputs.input_ids, use_cache=False)  # padding on the right needs no mask, which is faster
                token_count += sum(map(len, rows))
        return {"seconds": time.perf_counter() - start_time, "tokens": token_count}

    texts = job.texts or [x["prompt"] for x in job.records]
    # Like this package's server, a reward model warms up on all texts. A full warmup also compiles every shape.
    is_full_warmup = job.texts or settings.get("compile")
    warmup = time_texts(texts, job.max_new_tokens) if is_full_warmup else time_texts(["Hello there"], 2)
    return time_texts(texts, job.max_new_tokens) | {"warm_up_s": warmup["seconds"]}


if __name__ == "__main__":
    run_baseline(measure_job)
