"""The kernel interface. Its methods are portable PyTorch implementations, which each device overrides as needed."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like_aligner.kernels.kv_cache import KVCache, PagedAttention
from nemo_like_aligner.kernels.tiled_attention import PackedRow, TiledAttention

LinearKernel = Callable[[Tensor], Tensor]  # x -> x @ weight.T, outside autograd
# (layer, window, queries [P, G, R, d], keys [P, G, d], values [P, G, d]) -> [P, G, R, d], for P tokens and G KV groups
# of R query heads.
Attention = Callable[[int, int | None, Tensor, Tensor, Tensor], Tensor]


class Kernels:
    max_running: int  # the default maximum decode batch size
    decode_steps_per_sync: int  # before the host reads the tokens and checks the stop criteria
    block_logit_count: int  # in one vocabulary block of the log-prob computation
    saved_logit_bytes: int  # for the backward pass, which recomputes the other blocks
    tile_query_count: int  # in tiled attention
    top_p_candidate_count: int  # sorted first; sorting more on demand synchronizes the host
    supports_cuda_extensions = False  # CUDA graphs, Transformer Engine, Apex, and megatron-core's device allocation
    pads_decode_batch = False  # decode attention accepts rows of length 0, so that few shapes occur

    def compile(self, function: Callable) -> Callable:
        return function

    def get_activation(self, name: str) -> Callable[[Tensor], Tensor]:
        return ACTIVATIONS[name]

    def apply_rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(hidden, weight.shape, weight, eps)

    @staticmethod
    def gather_rows(tensor: Tensor, rows: Tensor) -> Tensor:
        return tensor.index_select(0, rows)

    def add_weight_gradient(self, inputs: Tensor, grad_output: Tensor, buffer: Tensor) -> None:
        """buffer [out, in] (fp32) += grad_output [N, out].T @ inputs [N, in]"""
        if inputs.dtype == buffer.dtype:
            buffer.addmm_(grad_output.T, inputs)
        else:
            buffer.add_(grad_output.T @ inputs)

    def add_embedding_gradient(self, rows: Tensor, grad_output: Tensor, buffer: Tensor) -> None:
        """buffer[rows] += grad_output. On CUDA it neither synchronizes nor, like index_add_, adds in a random order."""
        buffer.index_put_((rows,), grad_output.float(), accumulate=True)

    def create_pack_attention(self, rows: list[PackedRow], dtype: torch.dtype, head_size: int) -> Attention:
        """Causal attention in which each row's queries attend to the full row, including its shared prefix."""
        return TiledAttention(rows, self.tile_query_count)

    def create_decode_attention(self, cache: KVCache, pointer: Tensor, lengths: Tensor, table: Tensor) -> Attention:
        """For one new token per row. `pointer` equals `cache.pointer`, as an input that a CUDA graph can rebind."""
        return PagedAttention(cache, lengths, table)

    def create_linear(self, weight: Tensor, *, reorder: bool = False) -> LinearKernel:
        """With `reorder`, the kernel may hold a reordered copy of `weight`."""
        return partial(F.linear, weight=weight)

    def create_reordered_linear(self, weight: Tensor) -> LinearKernel | None:
        """A kernel that holds only a reordered copy of `weight`, if the device has one."""
        return None

    def create_fp16_linear(self, weight: Tensor) -> LinearKernel | None:
        """A kernel that reads an fp16 copy and accumulates in fp32, if `weight` is fp32 from a 16-bit checkpoint."""
        return None

    def supports_bf16(self) -> bool:
        """Natively. Emulated bf16 is several times slower than fp32."""
        return False

    def get_free_memory(self, device: torch.device) -> int:
        """Unlimited on a CPU: the cache size determines batching and thus rounding, so it must be reproducible."""
        return sys.maxsize


def apply_swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    """Saves only its input for the backward pass, and writes both halves of the gradient in place."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        return apply_swiglu(gate_and_up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        (gate_and_up,) = ctx.saved_tensors
        gate, up = gate_and_up.chunk(2, dim=-1)
        grad_input = torch.empty_like(gate_and_up)
        grad_gate, grad_up = grad_input.chunk(2, dim=-1)
        torch.ops.aten.silu_backward(grad_output * up, gate, grad_input=grad_gate)
        torch.mul(F.silu(gate), grad_output, out=grad_up)
        return grad_input


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": lambda x: _SwiGLU.apply(x) if x.requires_grad else apply_swiglu(x),
    "relu2": lambda x: F.relu(x).square(),
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
