"""The CUDA kernels, and the replay of a function as a CUDA graph."""

import functools
import gc
import importlib.util
import inspect
import os
import shutil
import sys
from collections.abc import Callable, Hashable
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from nemo_like_aligner.core import copy_to_device
from nemo_like_aligner.kernels.interface import ACTIVATIONS, Attention, Kernels, apply_swiglu
from nemo_like_aligner.kernels.kv_cache import KVCache
from nemo_like_aligner.kernels.tiled_attention import PackedRow

CapturedGraph = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]  # with its static inputs and output
# PyTorch 2.11 has no such parameter, and always accepts grouped heads.
GQA_OPTIONS: dict = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_compile_once = functools.cache(lambda function: torch.compile(function, dynamic=True))


class CudaKernels(Kernels):
    max_running = 256
    decode_steps_per_sync = 8
    block_logit_count = 2**26
    saved_logit_bytes = 2**29
    tile_query_count = 1024
    top_p_candidate_count = sys.maxsize
    supports_cuda_extensions = True

    def __init__(self) -> None:
        # Triton builds its launcher with a C compiler. Without one, the portable implementations are used.
        has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        self.pads_decode_batch = self._has_triton = has_compiler and bool(importlib.util.find_spec("triton"))

    def compile(self, function: Callable) -> Callable:
        return _compile_once(function) if self._has_triton else function

    def get_activation(self, name: str) -> Callable[[Tensor], Tensor]:
        fusible = {"swiglu": apply_swiglu, "relu2": ACTIVATIONS["relu2"]}.get(name)
        return self.compile(fusible) if fusible and self._has_triton else ACTIVATIONS[name]

    @staticmethod
    def gather_rows(tensor: Tensor, rows: Tensor) -> Tensor:
        """The backward pass of index_select would sum a repeated row in bf16, in a nondeterministic order."""
        return F.embedding(rows, tensor.flatten(1)).unflatten(1, tensor.shape[1:])

    def create_pack_attention(self, rows: list[PackedRow], dtype: torch.dtype, head_size: int) -> Attention:
        if dtype == torch.bfloat16 and head_size % 8 == 0:
            return FlashAttention(rows, torch.device("cuda"))
        return super().create_pack_attention(rows, dtype, head_size)

    def create_decode_attention(self, cache: KVCache, pointer: Tensor, lengths: Tensor, table: Tensor) -> Attention:
        if not self._has_triton:
            return super().create_decode_attention(cache, pointer, lengths, table)
        from nemo_like_aligner.kernels.triton_attention import TritonAttention  # a CPU install lacks Triton

        return TritonAttention(pointer, min(cache.keys), lengths, table)

    def supports_bf16(self) -> bool:
        return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False)  # plan.only needs no GPU

    def get_free_memory(self, device: torch.device) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]


class FlashAttention:
    """One call per pack. Each row gets a copy of its prefix's keys, and its queries align with its last keys."""

    def __init__(self, rows: list[PackedRow], device: torch.device) -> None:
        counts = [query_count for _, query_count in rows], [len(indices) for indices, _ in rows]
        starts = copy_to_device(torch.tensor([[0, *accumulate(x)] for x in counts], dtype=torch.int32), device)
        self._sizes: tuple = *starts, *map(max, counts)
        self._key_indices: Tensor | None = None
        if counts[0] != counts[1]:
            self._key_indices = copy_to_device(torch.tensor([x for indices, _ in rows for x in indices]), device)

    def __call__(self, layer: int, window: int | None, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self._key_indices is not None:
            keys, values = (CudaKernels.gather_rows(x, self._key_indices) for x in (keys, values))
        sides = window - 1 if window else -1, 0
        output: Any = varlen_attn(queries.flatten(1, 2), keys, values, *self._sizes, window_size=sides, **GQA_OPTIONS)
        return output.view(queries.shape)


class GraphCache:
    """One CUDA graph for each set of shapes. A graph holds addresses, so it sees in-place weight updates."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, CapturedGraph] = {}
        self._dependencies: Hashable = None
        self._pool: Any = None
        self._stream = torch.cuda.Stream()  # a dropped graph frees its stream's cuBLAS workspace

    def set_dependencies(self, dependencies: Hashable) -> None:
        """Drops all graphs if `dependencies`, the addresses and flags that the function reads, have changed."""
        if dependencies != self._dependencies:
            self._graphs, self._dependencies, self._pool = {}, dependencies, None

    def run(self, function: Callable[..., Tensor], *args: Tensor) -> Tensor:
        """`function` must be idempotent, since it may run twice."""
        shapes = tuple(x.shape for x in args)
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture(function, [x.clone() for x in args])
        graph, static_inputs, output = self._graphs[shapes]
        for static_input, argument in zip(static_inputs, args, strict=True):
            static_input.copy_(argument)
        graph.replay()
        return output.clone()  # the graphs share one memory pool

    def _capture(self, function: Callable, inputs: list[Tensor]) -> CapturedGraph:
        function(*inputs)  # compiles kernels and opens communicators, which is illegal during capture
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        gc.disable()  # freeing a deleted model's graphs would invalidate the capture
        try:
            # Other threads, such as NCCL's watchdog, keep calling CUDA.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return graph, inputs, function(*inputs)
        finally:
            gc.enable()
