"""The launcher: starts the ranks of one or more jobs, monitors them, and stops every process that they start."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from nemo_like_aligner.common import PHASES, UserError
from nemo_like_aligner.launch import cluster, rank
from nemo_like_aligner.launch.rank import Job

ORPHAN_TIMEOUT_S = 8
RANK_ENVIRONMENT = {
    "PYTHONWARNINGS": "ignore",  # megatron-core warns about every missing optional backend
    "TRANSFORMERS_VERBOSITY": "error",
    "THP_MEM_ALLOC_ENABLE": "1",  # puts large tensors on huge pages
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # megatron-core requires this to overlap its collectives
}
# Iterations that an idle OpenMP thread spins before it sleeps. Wake-ups slow decoding; spinning slows other processes.
SPIN_COUNT, SHARED_CORES_SPIN_COUNT = "10000", "300"


def get_gpu_count(accelerator: str) -> int:
    """Returns 0 if the ranks run on the CPU."""
    if accelerator == "cpu":
        return 0
    import torch

    if not torch.cuda.device_count() and accelerator != "auto":
        raise UserError(f"trainer.accelerator={accelerator}, but PyTorch detects no GPU: set trainer.accelerator=cpu")
    return torch.cuda.device_count()


def prepare_environment(*, shares_cores: bool = False) -> None:
    """Call it before importing torch, which reads these variables at import."""
    os.environ.setdefault("GOMP_SPINCOUNT", SHARED_CORES_SPIN_COUNT if shares_cores else SPIN_COUNT)
    for name, value in RANK_ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def launch_jobs(jobs: Sequence[Job]) -> None:
    if rank_info := cluster.get_rank_info():
        if len(jobs) > 1:
            raise UserError("under torchrun or srun, start run_ppo twice: with side=critic and with side=actor")
        return rank.run_external_rank(jobs[0], rank_info)
    if (node_count := max(job.node_count for job in jobs)) > 1:
        raise UserError(f"with trainer.num_nodes={node_count}, start one process for each device with torchrun or srun")

    # CPU ranks are forked from a process that has done the slow imports. CUDA does not work after a fork.
    on_cpu = all(device == "cpu" for job in jobs for device in job.devices)
    context: Any = multiprocessing.get_context("forkserver" if on_cpu else "spawn")
    context.set_forkserver_preload([rank.PRELOAD_MODULE, *(job.function.partition(":")[0] for job in jobs)])
    job_by_process: dict[BaseProcess, Job] = {}
    previous_handler = signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    with tempfile.TemporaryDirectory(prefix="nemo_like_aligner-") as state_directory:
        signal.signal(signal.SIGUSR1, lambda *_: Path(state_directory, rank.SHUTDOWN_FILE).touch())
        try:
            for job in jobs:
                for index in range(len(job.devices)):
                    job_by_process[_start_rank(context, job, index, Path(state_directory))] = job
            _wait_for_ranks(job_by_process, Path(state_directory))
        finally:
            _stop_ranks(list(job_by_process), state_directory)
            signal.signal(signal.SIGTERM, previous_handler)
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def _start_rank(context: Any, job: Job, index: int, state_directory: Path) -> BaseProcess:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        # Parts of PyTorch use any visible GPU. A new fork server inherits os.environ, and imports torch under it.
        if job.devices[index] == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        args = (job, index, state_directory, {**os.environ, **job.environment})
        process = context.Process(target=rank.run_child_rank, args=args, name=f"rank {index} of {job.name}")
        process.start()
        return process
    finally:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices or ""
        if visible_devices is None:
            del os.environ["CUDA_VISIBLE_DEVICES"]


def _wait_for_ranks(job_by_process: dict[BaseProcess, Job], state_directory: Path) -> None:
    """Returns when all foreground jobs have succeeded, and raises at the first failure."""
    alive: dict[Any, BaseProcess] = {process.sentinel: process for process in job_by_process}
    while any(not job_by_process[process].background for process in alive.values()):
        for process in [alive.pop(sentinel) for sentinel in wait(alive)]:
            process.join()
            if process.exitcode == 0 and not job_by_process[process].background:
                continue
            # A killed rank is the cause of its peers' errors.
            if killed := next((peer for peer in job_by_process if (peer.exitcode or 0) < 0), None):
                raise UserError(_describe_kill(killed, state_directory))
            paths = sorted(state_directory.glob("*.error"))
            raise UserError(paths[0].read_text() if paths else f"{process.name} exited with status {process.exitcode}")


def _describe_kill(process: BaseProcess, state_directory: Path) -> str:
    signum = signal.Signals(-(process.exitcode or 0))
    phase = "".join(path.read_text() for path in state_directory.glob(f"{process.pid}.phase")).strip()
    message = f"{process.name} was killed by {signum.name}" + (f" in {phase}" if phase else "")
    if signum == signal.SIGKILL:
        message += ", which often means that it ran out of memory" + (f": {PHASES.get(phase)}" if phase else "")
    return message


def _stop_ranks(processes: Sequence[BaseProcess], job_id: str) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + rank.STOP_TIMEOUT_S
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:  # also on a second Ctrl-C
        for process in processes:
            process.kill()
            process.join()
        if any(process.exitcode for process in processes):
            _stop_orphans(job_id)


def _stop_orphans(job_id: str) -> None:
    """A Triton whose rank was killed would hold its port for 30 s. SIGTERM first lets it free /dev/shm."""
    processes = psutil.process_iter(["environ"])
    orphans = [process for process in processes if (process.info["environ"] or {}).get(rank.JOB_VARIABLE) == job_id]
    for signum, timeout_s in ((signal.SIGTERM, ORPHAN_TIMEOUT_S), (signal.SIGKILL, 1)):
        for orphan in orphans:
            with suppress(psutil.NoSuchProcess):
                orphan.send_signal(signum)
        orphans = psutil.wait_procs(orphans, timeout_s)[1]
