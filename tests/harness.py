"""Real ranks, commands and servers for the tests."""

import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from nemo_like_aligner import cli
from nemo_like_aligner.distributed.parallel_config import ModelOptions, ParallelConfig
from nemo_like_aligner.launch import processes as launch
from nemo_like_aligner.launch.rank import Job

ROOT = Path(__file__).parent.parent
ON_GPU = os.environ.get("TEST_ON_GPU") == "1"
LAYOUTS = {
    "one": ModelOptions(ParallelConfig(1)),
    "tp2": ModelOptions(ParallelConfig(2, tp=2)),
    "pp2": ModelOptions(ParallelConfig(2, pp=2)),
    "pp3": ModelOptions(ParallelConfig(3, pp=3)),
    "dp2": ModelOptions(ParallelConfig(2)),
    "tp2_pp2_sp": ModelOptions(ParallelConfig(4, tp=2, pp=2), sequence_parallel=True),
}

launch.prepare_environment(shares_cores=True)


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """The first launch in a process determines what the fork server imports, and every later rank inherits that."""
    if not ON_GPU:
        launch.launch_jobs([Job("preload", "tests.preload:do_nothing", None, ["cpu"])])


def _call_and_save(arguments, distributed):
    function, values, directory = arguments
    torch.save(function(distributed, *values), Path(directory, str(distributed.rank)))


def get_devices(rank_count):
    if ON_GPU and rank_count > torch.cuda.device_count():
        pytest.skip(f"needs {rank_count} GPUs")
    return [f"cuda:{rank}" if ON_GPU else "cpu" for rank in range(rank_count)]


def run_on_ranks(rank_count, function, *values):
    """Return the result of `function(distributed, *values)` on the last rank."""
    with tempfile.TemporaryDirectory() as directory:
        launch.launch_jobs(
            [Job("test", "tests.harness:_call_and_save", (function, values, directory), get_devices(rank_count))]
        )
        return torch.load(Path(directory, str(rank_count - 1)), weights_only=False)


def run_in_subprocess(function, *values):
    """For a function that permanently changes its process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pickle.loads(pool.submit(_call_and_pickle, function, *values).result())


def _call_and_pickle(function, *values):
    return pickle.dumps(function(*values))  # multiprocessing would share tensors through a process that has exited


def get_layout_overrides(name, prefix=""):
    options = LAYOUTS[name]
    return [
        f"{prefix}trainer.accelerator={'gpu' if ON_GPU else 'cpu'}",
        f"{prefix}trainer.precision=32",
        f"{prefix}trainer.devices={len(get_devices(options.layout.rank_count))}",
        f"++{prefix}model.tensor_model_parallel_size={options.layout.tp}",
        f"+{prefix}model.pipeline_model_parallel_size={options.layout.pp}",
        f"{prefix}model.sequence_parallel={options.sequence_parallel}",
    ]


def mark_slow_except(cases, *fast_cases):
    """For `parametrize`. `make test` runs `fast_cases`, and `make test-slow` the others."""
    assert all(case in cases for case in fast_cases)
    return [
        case
        if case in fast_cases
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
        for case in cases
    ]


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_metrics(directory):
    rows = read_jsonl(directory / "metrics.jsonl")
    return [{name: float(x) for name, x in row.items() if "time" not in name} for row in rows]


def copy_interrupted_run(source, target, *steps):
    """Copy a run as if it was killed before the checkpoints `steps`, while writing a line of metrics."""
    shutil.copytree(source, target)
    for step in steps:
        shutil.rmtree(target / step)
    with (target / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "trai')
    return target


def run_conversion(source, target, *keys):
    cli.run("convert_checkpoint", [f"input_path='{source}'", f"output_path='{target}'", *keys])
    return target


def get_script_command(name):
    return [sys.executable, str(next(ROOT.glob(f"examples/nlp/**/{name}.py")))]


@contextmanager
def start_script(name, arguments, log, ready="at http:", **options):
    """Run an example script until the block ends."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [*get_script_command(name), *arguments], stdout=output, stderr=output, cwd=log.parent, **options
        )
    try:
        deadline = time.monotonic() + 180
        while ready not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield process
    finally:
        process.terminate()
        process.wait(60)
