"""The entry points of a rank process: as a child of the launcher, or under torchrun or srun."""

import logging
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from nemo_like_aligner.common import OutOfMemoryError, UserError
from nemo_like_aligner.launch.cluster import RankInfo

STOP_TIMEOUT_S = 45  # PyTriton waits up to 30 s for its server
JOB_VARIABLE = "NEMO_LIKE_ALIGNER_JOB"  # identifies the descendants of a job's ranks, such as Triton
PRELOAD_MODULE = f"{__package__}.preload"
SHUTDOWN_FILE = "shutdown"  # the launcher creates it on SIGUSR1


@dataclass(frozen=True)
class Job:
    name: str
    function: str  # "module:function", called on every rank with `config` and the DistributedContext
    config: Any
    devices: Sequence[str]  # on this node, one for each rank
    node_count: int = 1
    background: bool = False  # stopped when the other jobs end
    collective_timeout_s: float = 1800
    environment: Mapping[str, str] = field(default_factory=dict)


def configure_logging(name: str, *, verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"[%(asctime)s {name}] %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("nemo_like_aligner")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO if verbose else logging.ERROR)


def run_child_rank(job: Job, rank: int, state_directory: Path, environment: dict[str, str]) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(STOP_TIMEOUT_S)  # a rank that is blocked on an unresponsive peer cannot run its signal handler
        os._exit(1)

    def report_error(message: str) -> None:
        # The launcher shows only the earliest error: when a rank fails, its peers fail too.
        temporary_path = state_directory / f"{time.monotonic_ns():020d}-{os.getpid()}"
        temporary_path.write_text(f"{job.name}: {message}")
        temporary_path.rename(temporary_path.with_suffix(".error"))

    def abort(message: str) -> NoReturn:
        report_error(message)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher handles Ctrl-C, and stops the ranks
    threading.Thread(target=exit_with_parent, daemon=True).start()
    tempfile.tempdir = str(state_directory)  # so that the launcher deletes a killed rank's temporary files
    os.environ.clear()
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **environment})
    os.environ[JOB_VARIABLE] = str(state_directory)
    phase_fd = os.open(state_directory / f"{os.getpid()}.phase", os.O_WRONLY | os.O_CREAT)
    callbacks = (
        abort,
        lambda phase: os.pwrite(phase_fd, phase.ljust(32).encode(), 0),
        lambda: not job.background and (state_directory / SHUTDOWN_FILE).exists(),
    )
    rendezvous = (state_directory / f"{job.name}.store").as_uri()
    try:
        _run_job(job, _create_context(job, RankInfo(rank, len(job.devices), rank, 1), rendezvous, callbacks))
    except Exception as error:
        report_error(_format_error(error, rank))
        sys.exit(1)


def run_external_rank(job: Job, rank_info: RankInfo) -> None:
    """Under torchrun or srun there is no launcher to monitor the ranks, so each rank monitors the next."""
    abort_lock, shutdown_requested = threading.Lock(), threading.Event()
    peer_failures: list[str] = []

    def abort(message: str) -> NoReturn:
        with abort_lock:
            print(f"error: {job.name}: {message}", file=sys.stderr, flush=True)
            os._exit(1)

    def handle_peer_exit(peer_rank: int) -> None:
        peer_failures.append(f"rank {peer_rank} has died")
        time.sleep(2)  # if all ranks are exiting with the same error, that error is the better message
        abort(peer_failures[0])

    warnings.simplefilter("ignore")  # PYTHONWARNINGS is read only at interpreter start
    # SLURM signals a preemption with SIGTERM, and sends SIGKILL after the grace period.
    for signum in [signal.SIGUSR1, signal.SIGTERM] if "SLURM_JOB_ID" in os.environ else [signal.SIGUSR1]:
        signal.signal(signum, lambda *_: shutdown_requested.set())
        signal.siginterrupt(signum, False)
    try:
        distributed = _create_context(job, rank_info, "env://", (abort, lambda _: None, shutdown_requested.is_set))
        distributed.watch_peer(handle_peer_exit)
        _run_job(job, distributed)
    except Exception as error:
        time.sleep(0.5)  # a collective can fail just before the monitor detects the peer's exit
        is_caused_by_peer = peer_failures and not isinstance(error, UserError | OutOfMemoryError)
        abort(peer_failures[0] if is_caused_by_peer else _format_error(error, rank_info.rank))


def _run_job(job: Job, distributed: Any) -> None:
    with distributed.activate():
        pkgutil.resolve_name(job.function)(job.config, distributed)
    distributed.close()


def _format_error(error: Exception, rank: int) -> str:
    if isinstance(error, OutOfMemoryError):
        return f"rank {rank} ran {error}"
    return str(error) if isinstance(error, UserError) else f"rank {rank} failed:\n{traceback.format_exc()}"


def _create_context(job: Job, rank_info: RankInfo, rendezvous: str, supervisor_callbacks: Sequence[Any]) -> Any:
    pkgutil.resolve_name(PRELOAD_MODULE)
    pkgutil.resolve_name(job.function)  # the slow imports must not count against the rendezvous timeout
    import torch

    from nemo_like_aligner.distributed.context import DistributedContext, Supervisor

    rank, rank_count, local_rank, _ = rank_info
    configure_logging(job.name, verbose=rank == 0)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // len(job.devices)))
    device, supervisor = torch.device(job.devices[local_rank % len(job.devices)]), Supervisor(*supervisor_callbacks)
    return DistributedContext(rank, rank_count, device, rendezvous, supervisor, job.collective_timeout_s)
