"""Runs subprocesses, and samples their memory usage."""

import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
MEMORY_POLL_INTERVAL_S = 0.5


class ProcessError(Exception):
    """Its message has the end of the process's output."""


@contextmanager
def start_process(command: list, log_path: Path, ready_text: str = "", **variables: str) -> Iterator[subprocess.Popen]:
    """Waits until the output contains `ready_text`, and terminates the process on exit from the context."""
    with log_path.open("w") as log:
        arguments = list(map(str, command))
        process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=ROOT, env=os.environ | variables)
    try:
        while ready_text not in log_path.read_text(errors="replace"):
            if process.poll() is not None:
                raise ProcessError(log_path.read_text(errors="replace")[-3000:])
            time.sleep(0.1)
        yield process
    finally:
        process.terminate()
        process.wait()


def run_process(command: list, log_path: Path, expected_status: int = 0, **variables: str) -> str:
    """Returns the output."""
    with start_process(command, log_path, **variables) as process:
        if (status := process.wait()) != expected_status:
            raise ProcessError(f"{log_path.read_text()[-3000:]}\nexit status {status}; expected {expected_status}")
    return log_path.read_text()


@contextmanager
def sample_memory() -> Iterator[list[float]]:
    """Yields a growing list of the total PSS of all descendant processes, in GiB. PSS counts a shared page once."""
    samples, stop_event = [0.0], threading.Event()

    def poll_memory() -> None:
        max_rss = 0
        while not stop_event.wait(MEMORY_POLL_INTERVAL_S):
            with suppress(psutil.Error):  # a descendant has exited
                children = psutil.Process().children(recursive=True)
                # Reading PSS walks the page tables and slows the timed process, so read it only at a new RSS maximum.
                if (rss := sum(x.memory_info().rss for x in children)) > 1.02 * max_rss:
                    samples.append(sum(x.memory_full_info().pss for x in children) / 2**30)
                    max_rss = rss

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        yield samples
    finally:
        stop_event.set()
