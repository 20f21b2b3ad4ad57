"""Samples the host's speed during a measurement. On a shared machine, other tenants can halve a core's speed."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np

PROBE_INTERVAL_S = 0.1  # for each core; a probe takes about 0.3 ms
MAX_CORE_COUNT = 4


@contextmanager
def sample_host_speed() -> Iterator[Callable[[float, float], float]]:
    """Yields a function from a start and end time to the mean speed of the slowest core, in probes per second."""
    cores, stop_event = sorted(os.sched_getaffinity(0))[:MAX_CORE_COUNT], threading.Event()
    matrices = np.ones((8, 64, 64), np.float32)  # small enough for one thread and its cache
    samples: list[tuple[float, float]] = []  # speed and time

    def probe_core(core: int) -> float:
        time.sleep(PROBE_INTERVAL_S / len(cores))
        os.sched_setaffinity(0, {core})  # affects only this thread
        output, start_time = matrices @ matrices[0], time.thread_time()
        for _ in range(6):
            np.matmul(matrices, matrices[0], out=output)
        return 1 / (time.thread_time() - start_time)

    def poll_cores() -> None:
        while not stop_event.is_set():
            samples.append((min(map(probe_core, cores)), time.time()))

    def get_mean_speed(start_time: float, end_time: float) -> float:
        return fmean(
            speed for speed, timestamp in samples if start_time - 2 * PROBE_INTERVAL_S <= timestamp <= end_time
        )

    threading.Thread(target=poll_cores, daemon=True).start()
    try:
        yield get_mean_speed
    finally:
        stop_event.set()
