"""Formats the results as a Markdown table."""

import json

from benchmarks.speed.job import Result
from benchmarks.speed.rows import ROWS, WORKLOADS, Row

JOB_FIELDS = ("task", "workload", "model", "scale", "steps")
HEADER = ["Task", "Workload", "Ours", "Baseline", "Speedup", "Normalized", "Target", "Of peak", "GiB", "GiB, baseline"]


def get_cache_key(result: Result) -> str:
    return json.dumps([result[name] for name in (*JOB_FIELDS, "system", "setting")], sort_keys=True)


def format_table(results: list[Result]) -> str:
    """Uses the latest result of each cache key, and the fastest of a baseline's settings."""
    peak_flops, max_host_speed = (max(x[name] for x in results) for name in ("peak_flops", "host"))
    results = list({get_cache_key(x): x for x in results}.values())
    results = [x | {"normalized": x["seconds"] * x["host"] / max_host_speed} for x in results]
    results.sort(key=lambda x: (x["scale"], WORKLOADS.index(x["workload"])))
    lines = [HEADER, ["---"] * len(HEADER)]
    for row in ROWS.values():
        for result in results:
            if (result["task"], result["system"], result["setting"]) != (row.task, "ours", row.layout):
                continue
            same_job = (x for x in results if all(x[name] == result[name] for name in JOB_FIELDS))
            baselines = [x for x in same_job if x["system"] == row.baseline]
            baselines = [x for x in baselines if row.baseline != "ours" or not x["setting"]]
            if baselines or row.baseline != "llama.cpp":  # otherwise it would duplicate the transformers row
                lines.append(_format_cells(row, result, sorted(baselines, key=lambda x: x["normalized"]), peak_flops))
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"{text}\n\nPeak matmul throughput is {peak_flops / 1e9:.0f} GFLOP/s."


def _format_cells(row: Row, result: Result, baselines: list[Result], peak_flops: float) -> list[str]:
    """`baselines` is sorted by normalized time."""
    workload = result["workload"] + (f", scale {result['scale']:g}" if result["scale"] != 1 else "")
    utilization = f"{result['flops'] / result['normalized'] / peak_flops:.0%}" if result["flops"] else ""
    baseline_time = speedup = normalized_speedup = baseline_memory = ""
    if forward_s := result.get("forward_s"):
        baseline_time = f"{_format_time(forward_s)} (our forward pass)"
        speedup = f"{(result['seconds'] - forward_s) * 1e3:+.1f} ms"
    if baselines:
        fastest, system = baselines[0], "one rank" if row.baseline == "ours" else row.baseline
        labels = [f"{name} {x}".replace("_", " ").removesuffix(" True") for name, x in fastest["setting"].items() if x]
        baseline_time = f"{_format_time(fastest['seconds'])} ({', '.join([str(system), *labels])})"
        # Sampled lengths differ. Fewer tokens than the baseline's lower the speedup, and more do not raise it.
        token_ratio = min(1, result["tokens"] / fastest["tokens"])
        speedup, normalized_speedup = (
            f"{fastest[x] / result[x] * token_ratio:.2f}x" for x in ("seconds", "normalized")
        )
        baseline_memory = next((f"{x['gib']:.1f}" for x in baselines if _has_comparable_memory(x)), "")
    times = [_format_time(result["seconds"]), baseline_time, speedup, normalized_speedup]
    memory = f"{result['gib']:.1f}" if row.baseline else ""
    return [row.title, workload, *times, row.target, utilization, memory, baseline_memory]


def _has_comparable_memory(baseline: Result) -> bool:
    """A trainer must have fp32 master weights, as this package does."""
    settings = baseline["setting"]
    return "TRL" not in baseline["system"] or not settings.get("bf16") or bool(settings.get("fp32_master"))


def _format_time(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds < 0.2 else f"{seconds:.2f} s"
