"""The ranks of one job: process groups, supervision, and collectives on Python objects."""

import os
import pickle
import re
import socket
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection

from nemo_like_aligner.common import OutOfMemoryError, UserError
from nemo_like_aligner.distributed import patches
from nemo_like_aligner.distributed.parallel_config import ParallelConfig

# An idle server's ranks wait this long for the next request. A dead peer ends the wait by closing its socket.
CONTROL_TIMEOUT = timedelta(days=365)
OUT_OF_MEMORY = "allocate memory|out of memory|ALLOC_FAILED"  # from the CPU; from PyTorch, CUDA and NCCL; from cuBLAS

patches.restore_tensor_unpickling()


@dataclass(frozen=True)
class Supervisor:
    """Callbacks from a rank to its launcher."""

    abort: Callable[[str], NoReturn]  # ends the process with this message, from any thread
    report_phase: Callable[[str], object] = lambda _: None  # for the error report of a killed rank
    is_shutdown_requested: Callable[[], bool] = lambda: False  # a signal has requested a graceful shutdown


class DistributedContext:
    def __init__(
        self, rank: int, size: int, device: torch.device, init_url: str, supervisor: Supervisor, timeout_s: float = 1800
    ) -> None:
        """`init_url` is a file URI, "env://" under torchrun or srun, or "" for one rank in the caller's process."""
        self.rank, self.size, self.device, self.supervisor = rank, size, device, supervisor
        self.current_phase, self._timeout_s = "", timeout_s
        self.layout: ParallelConfig | None = None
        self.groups: ProcessGroupCollection = None  # set by `init_model_parallel`
        self.graph_caches: weakref.WeakSet[Any] = weakref.WeakSet()  # the `GraphCache` of each model on a GPU
        self._cache_owner: weakref.WeakMethod | None = None
        self._watcher: tuple[dist.ProcessGroup, threading.Thread] | None = None

        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend, timeout = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=timeout_s)
        store = _create_tcp_store(rank, size, timeout) if init_url == "env://" else None
        if not init_url:
            if dist.is_initialized():
                raise UserError("this process already has a torch.distributed group: use a server")
            store = dist.HashStore()
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, None if store else init_url, timeout, size, rank, store)
        # Waiting in NCCL would spin a core and trigger its watchdog.
        self._control_group: Any = dist.new_group(backend="gloo", timeout=CONTROL_TIMEOUT)
        self.host_group: Any = dist.new_group(backend="gloo", timeout=timeout)  # detects a hang

    def activate(self) -> AbstractContextManager:
        """Every engine call must be inside this context."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else patches.redirect_megatron_to_cpu()

    def init_model_parallel(self, layout: ParallelConfig) -> None:
        """Creates the parallel groups, which all models of a process share."""
        if self.layout is None:
            minutes = self._timeout_s / 60
            parallel_state.initialize_model_parallel(layout.tp, layout.pp, distributed_timeout_minutes=minutes)
            # megatron-core's layers require a tracker. This one leaves dropout to our seed, and allows CUDA graphs.
            tensor_parallel.model_parallel_cuda_manual_seed(0, inference_rng_tracker=True)
            self.layout, self.groups = layout, ProcessGroupCollection.use_mpu_process_groups()
        assert self.layout == layout

    def set_cache_owner(self, release: Callable[[], None] | None) -> None:
        """Calls the previous owner's `release` method. The memory plan allows one KV cache, or another phase."""
        previous = self._cache_owner() if self._cache_owner else None
        if previous and previous != release:
            previous()
        self._cache_owner = weakref.WeakMethod(release) if release else None

    @contextmanager
    def track_phase(self, name: str) -> Iterator[None]:
        """Reports `name`, a key of `PHASES`, to the supervisor and in an out-of-memory error."""
        outer_phase, self.current_phase = self.current_phase, name
        self.supervisor.report_phase(name)
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or re.search(OUT_OF_MEMORY, str(error)):
                raise OutOfMemoryError(name) from error
            raise
        finally:
            self.current_phase = outer_phase
            self.supervisor.report_phase(outer_phase)

    def watch_peer(self, on_death: Callable[[int], object]) -> None:
        """For ranks that torchrun or srun started. NCCL would wait for a dead peer until its timeout."""
        if self.size == 1:
            return
        ring: Any = dist.new_group(backend="gloo", timeout=CONTROL_TIMEOUT)
        next_rank = (self.rank + 1) % self.size

        def wait_for_peer() -> None:
            try:
                dist.recv(torch.empty(1), next_rank, ring)
            except RuntimeError:
                on_death(next_rank)

        self._watcher = ring, threading.Thread(target=wait_for_peer, daemon=True)
        self._watcher[1].start()

    def run_on_rank_zero[T](self, action: Callable[[], T]) -> T:
        """Every rank gets the result of `action`, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = pickle.dumps(action())
            except (UserError, OSError) as error:
                outcome[1] = error
            except Exception:
                outcome[1] = RuntimeError(f"rank 0 failed:\n{traceback.format_exc()}")
        dist.broadcast_object_list(outcome, src=0, group=self._control_group)
        if outcome[1] is not None:
            raise outcome[1]
        return pickle.loads(outcome[0])

    def all_gather_objects[T](self, value: T) -> list[T]:
        """Returns every rank's `value`, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def scatter_from_rank_zero[T](self, request: Any, handle_request: Callable[[Any], T]) -> T:
        """Rank 0 handles every rank's `request`, and each rank receives only its response."""
        requests = self.all_gather_objects(request)
        responses = [handle_request(x) for x in requests] if self.rank == 0 else None
        received: list[Any] = responses[:1] if responses else [None]
        if self.size > 1:
            dist.scatter_object_list(received, responses, src=0, group=self.host_group)
        return received[0]

    def close(self) -> None:
        if self._watcher:
            dist.send(torch.zeros(1), (self.rank - 1) % self.size, self._watcher[0])
            self._watcher[1].join()
        self.all_gather_objects(None)  # a barrier: no rank closes its sockets while another still reads
        for cache in self.graph_caches:  # NCCL does not close a communicator while a graph holds one of its collectives
            torch.cuda.synchronize()
            cache.set_dependencies(None)
        dist.destroy_process_group()


def _create_tcp_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Also selects the network interface."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        address = socket.gethostbyname(host)
    except OSError as error:
        raise UserError(f"cannot resolve {host}: set MASTER_ADDR to the first node's IPv4 address") from error
    is_loopback = host in ("localhost", "127.0.0.1")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    else:
        try:  # PyTorch's listener would bind every interface, even for a single host
            listener = socket.create_server((address if is_loopback else "", port)).detach() if rank == 0 else None
        except OSError as error:
            raise UserError(f"MASTER_PORT={port} is in use: set it to a free port") from error
        store = dist.TCPStore(address, port, size, rank == 0, timeout, master_listen_fd=listener)

    # gloo would advertise the address of this host's name, which is often loopback. MASTER_ADDR may also resolve to
    # loopback on the first node, but not on the last.
    if rank == size - 1:
        store.set("master_address", address)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _find_interface(store.get("master_address").decode()))
    if is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return store


def _find_interface(destination: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((destination, 1))  # selects a route, and sends nothing
        source = probe.getsockname()[0]
    return next(name for name, entries in psutil.net_if_addrs().items() if any(x.address == source for x in entries))
