"""A strict fake CUDA device, on which the package takes its GPU code path on a CPU.

Like a GPU, it fails on operands of mixed devices, on a host read during graph capture, and on a CPU tensor in an NCCL
group. Triton kernels run in Triton's interpreter, and NCCL is gloo. It has no streams, and `torch.compile` is off.
"""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import torch
from megatron.core.tensor_parallel import random

from nemo_like_aligner.launch.cluster import find_free_port
from tests.fake_cuda import collectives, kernels, tensors
from tests.fake_cuda.dispatch import FakeGraph, StrictMode, capture_graph, state, synchronize

TOTAL_MEMORY, FREE_MEMORY = 80 << 30, 1 << 28


def run_on_fake_cuda(rank_count, function, *args):
    """Calls `function` in new processes with torchrun's variables. Returns rank 0's result and `state.counts`."""
    variables = {"WORLD_SIZE": rank_count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    with ProcessPoolExecutor(rank_count, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        futures = [
            pool.submit(_run_rank, variables | {"RANK": rank, "LOCAL_RANK": rank}, function, args)
            for rank in range(rank_count)
        ]
        results = [future.result() for future in futures]
    return pickle.loads(results[0])


def _run_rank(variables, function, args):
    os.environ.update({name: str(value) for name, value in variables.items()}, GLOO_SOCKET_IFNAME="lo")
    _install_fake_cuda()
    return pickle.dumps((function(*args), state.counts))


def _install_fake_cuda():
    """Irreversible. The dispatch mode is active inside `torch.cuda.device`, as in `DistributedContext.activate`."""
    tensors.patch_tensors()
    collectives.patch_collectives()
    kernels.register_kernels()

    def do_nothing(*args, **kwargs):
        pass

    def create_stream(*args, **kwargs):
        return SimpleNamespace(wait_stream=do_nothing, synchronize=synchronize)

    properties = SimpleNamespace(total_memory=TOTAL_MEMORY, major=9, minor=0)
    vars(torch.cuda).update(
        CUDAGraph=FakeGraph,
        Stream=create_stream,
        current_device=lambda: 0,
        current_stream=create_stream,
        device=lambda _: StrictMode(),
        device_count=lambda: 1,
        empty_cache=do_nothing,
        get_device_properties=lambda *_: properties,
        get_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        graph=capture_graph,
        graph_pool_handle=object,
        is_current_stream_capturing=lambda: state.captured_steps is not None,
        manual_seed=torch.default_generator.manual_seed,
        mem_get_info=lambda *_: (FREE_MEMORY, TOTAL_MEMORY),
        set_device=do_nothing,
        set_rng_state=lambda rng_state, *args, **kwargs: torch.set_rng_state(rng_state),
        synchronize=synchronize,
    )
    random._get_cuda_rng_state = torch.cuda.get_rng_state
    random._set_cuda_rng_state = torch.cuda.set_rng_state
    torch._C._is_cudnn_attention_decode_disabled = lambda: True  # varlen_attn calls the driver for one-token rows
    torch.compile = lambda function, **_: function  # Dynamo skips frames under a dispatch mode anyway
