"""Times each task in this package and in its baseline, appends the results to a file, and prints that file's table."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import transformers

from benchmarks.speed import aligner, baseline_runner
from benchmarks.speed.flops import count_step_flops, measure_peak_flops
from benchmarks.speed.host_speed import sample_host_speed
from benchmarks.speed.job import Job, Result, Settings, read_jsonl, write_jsonl
from benchmarks.speed.processes import ROOT, ProcessError, sample_memory
from benchmarks.speed.rows import ROWS, TP_KEY, WORKLOADS, Row
from benchmarks.speed.table import format_table, get_cache_key
from benchmarks.speed.workloads import Workload

MeasureFunction = Callable[[Job, Settings, Path], Result]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=ROOT.parent / "shared/data", help="the directory of OpenAssistant and GSM8K files")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the `shape` workload uses only its tokenizer")
    add("--results", type=Path, default=ROOT / "build/speed.jsonl", help="the cache of results")
    add("--remeasure", action="store_true", help="ignores cached results; the table shows the new ones")
    add("--table", action="store_true", help="only prints the table of the cached results")
    add("--rows", nargs="+", default=["*"], help=f"names or glob patterns; the rows are: {' '.join(ROWS)}")
    add("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
    add("--systems", default="both", choices=["ours", "baseline", "both"])
    add("--scale", type=float, default=1.0, help="multiplies the records in a step; in generation, the new tokens")
    add("--steps", type=int, default=1, help="timed steps of a trainer")
    add("--search", nargs="+", default=[], help="baseline settings to vary, as in: compile '*batch' '*'")
    add("--set", type=json.loads, default={}, help="""overrides baseline settings, as in '{"compile": false}'""")
    add("--trl-python", default=ROOT / ".venv-trl/bin/python", help="an interpreter with TRL 1.12")
    add("--newest-trl-python", default=ROOT / ".venv-newest-trl/bin/python", help="an interpreter with the latest TRL")
    add("--llama-server", help="llama.cpp's executable; without it, the llama.cpp rows are skipped")
    args = parser.parse_args()
    if unmatched := [pattern for pattern in args.rows if not any(fnmatch(name, pattern) for name in ROWS)]:
        parser.error(f"--rows {unmatched[0]} matches no row; the rows are: {' '.join(ROWS)}")
    if args.scale <= 0 or args.steps < 1:
        parser.error(f"--scale={args.scale} and --steps={args.steps} must both be positive")
    if not args.table and not args.data.is_dir():
        parser.error(f"--data={args.data} is not a directory; docs/performance.md lists the files that it needs")
    return args


def iterate_trials(args: argparse.Namespace, row: Row, job: Job) -> Iterator[tuple[str, Settings]]:
    """Yields each system to measure, with its settings."""
    if TP_KEY in row.layout and transformers.AutoConfig.from_pretrained(job.model).num_key_value_heads % 2:
        print(f"skipped {row.title}: {job.model} has an odd number of KV groups", file=sys.stderr)
        return
    if row.baseline == "llama.cpp" and not args.llama_server:
        print(f"skipped {row.title} on llama.cpp: --llama-server is not set", file=sys.stderr)
        return
    if args.systems != "baseline":
        yield "ours", row.layout
    if row.baseline == "ours":  # regardless of --systems, since it changes with this package's code
        yield row.baseline, {}
    elif row.baseline and args.systems != "ours":
        for settings in baseline_runner.filter_settings(baseline_runner.list_settings(row.baseline, job), args.search):
            yield row.baseline, settings | args.set


def create_measure_function(args: argparse.Namespace, system: str, job: Job, workload: Workload) -> MeasureFunction:
    if system == "llama.cpp":
        gguf_path = baseline_runner.convert_to_gguf(args.newest_trl_python, job, workload.directory / "gguf")
        return partial(baseline_runner.measure_llama_cpp, args.llama_server, gguf_path)
    functions: dict[str, MeasureFunction] = {
        "ours": aligner.measure_job,
        "TRL 1.12": partial(baseline_runner.run_module, args.trl_python, "trl_ppo"),
        "TRL": partial(baseline_runner.run_module, args.newest_trl_python, "trl_trainers"),
        "transformers": partial(baseline_runner.run_module, args.newest_trl_python, "transformers_inference"),
    }
    return functions[system]


def run_trial(measure: MeasureFunction, job: Job, settings: Settings) -> Result:
    peak_flops = measure_peak_flops()
    with tempfile.TemporaryDirectory() as directory, sample_memory() as memory_gib, sample_host_speed() as get_speed:
        result = measure(job, settings, Path(directory))
        host_speed = get_speed(result["ended"] - max(1, result["seconds"] * job.step_count), result["ended"])
    flop_count = count_step_flops(job, result.get("tokens", 0))
    return result | {"host": host_speed, "gib": max(memory_gib), "flops": flop_count, "peak_flops": peak_flops}


def measure_workload(args: argparse.Namespace, workload: Workload, cached_keys: set[str]) -> list[str]:
    """Returns the titles of the failed trials."""
    failed_trials = []
    for name, row in ROWS.items():
        if workload.name not in row.workloads or not any(fnmatch(name, pattern) for pattern in args.rows):
            continue
        job = workload.create_job(row.task)
        for system, settings in iterate_trials(args, row, job):
            result = {"task": row.task, "workload": workload.name, "model": args.model, "scale": args.scale}
            result |= {"steps": job.step_count, "system": system, "setting": settings}
            if get_cache_key(result) in cached_keys:
                continue
            cached_keys.add(get_cache_key(result))
            title, start_time = f"{row.task}, {workload.name}, {system} {settings or ''}".strip(), time.monotonic()
            try:
                result |= run_trial(create_measure_function(args, system, job, workload), job, settings)
            except (ProcessError, OSError) as error:
                print(f"{title} failed:\n{error}", file=sys.stderr)
                failed_trials.append(title)
                continue
            write_jsonl(args.results, [result], "a")
            details = f"{result.get('tokens', 0):.0f} tokens, {time.monotonic() - start_time:.0f} s in total"
            details += f", peak {result['peak_flops'] / 1e9:.0f} GFLOP/s, {result['host']:.0f} probes per second"
            print(f"{title}: {result['seconds']:.3f} s ({details})", file=sys.stderr)
    return failed_trials


def main() -> None:
    args, failed_trials = parse_arguments(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    if not args.table:
        cached_keys = set() if args.remeasure else set(map(get_cache_key, read_jsonl(args.results)))
        for name in args.workloads:
            with tempfile.TemporaryDirectory() as directory:
                workload = Workload(name, args.model, args.data, Path(directory), args.scale, args.steps)
                failed_trials += measure_workload(args, workload, cached_keys)
    if results := [result for result in read_jsonl(args.results) if result["model"] == args.model]:
        print(format_table(results))
    if failed_trials:
        sys.exit("failed trials: " + "; ".join(failed_trials))


if __name__ == "__main__":
    main()
