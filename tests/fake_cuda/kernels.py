"""CPU implementations of the CUDA-only kernels: FlashAttention 2, and Triton's through its interpreter."""

import functools
import importlib
import os

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.fake_cuda.dispatch import detach_tensors, list_tensors, state


def register_kernels():
    state.library = torch.library.Library("aten", "IMPL")  # the registrations last as long as this object
    state.library.impl("_flash_attention_forward", _run_flash_forward, "CPU")
    state.library.impl("_flash_attention_backward", _run_flash_backward, "CPU")
    enable_triton_interpreter()
    _patch_triton_interpreter()
    # With the 16 splits that fill a real GPU, the interpreter would run 8 times as many programs.
    importlib.import_module("nemo_like_aligner.kernels.triton_attention").MAX_SPLITS = 2


def enable_triton_interpreter():
    """Irreversible. Triton reads the variable when a kernel is defined, and its standard library has kernels too."""
    os.environ["TRITON_INTERPRET"] = "1"
    for name in ("triton.language.standard", "triton.language"):
        importlib.reload(importlib.import_module(name))


def _patch_triton_interpreter():
    import triton.language as tl
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launch, create_dot = GridExecutor.__call__, InterpreterBuilder.create_dot

    def create_fp32_dot(builder, left, right, *args):  # the interpreter would multiply bf16's bits as integers
        return create_dot(builder, builder.cast_impl(left, tl.float32), builder.cast_impl(right, tl.float32), *args)

    def launch_kernel(executor, *args, **kwargs):
        if not all(tensor.is_cuda for tensor in list_tensors(args)):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        state.counts["triton_launches"] += 1
        step = functools.partial(launch, executor, *detach_tensors(args), **kwargs)
        if state.captured_steps is not None:
            state.captured_steps.append(step)
            return
        with _disable_current_modes():
            step()

    InterpreterBuilder.create_dot, GridExecutor.__call__ = create_fp32_dot, launch_kernel
    # No copies to the host and back: the kernels also reach the KV cache by its address.
    GridExecutor._init_args_hst = lambda executor, *args: args
    GridExecutor._restore_args_dev = lambda *args: None


def _compute_scores(q, k, cu_q, cu_k, max_q, max_k, dropout, causal, *, window_size_left, window_size_right, **_):
    """[heads, queries, keys], after FlashAttention's argument checks. A row's last query aligns with its last key."""
    assert q.dtype == k.dtype and q.itemsize == 2 and q.shape[2] % 8 == 0 and q.shape[2] <= 256
    assert all(tensor.stride(-1) == 1 for tensor in (q, k, cu_q, cu_k)) and cu_q.dtype == cu_k.dtype == torch.int32
    assert (cu_q.diff().max(), cu_k.diff().max(), cu_q[-1], cu_k[-1]) == (max_q, max_k, len(q), len(k))
    assert causal and not dropout and window_size_right == 0
    state.counts["flash_calls"] += 1
    query_rows, key_rows = torch.repeat_interleave(cu_q.diff()), torch.repeat_interleave(cu_k.diff())
    query_offsets, key_offsets = torch.arange(len(q)) - cu_q[1:][query_rows], torch.arange(len(k)) - cu_k[1:][key_rows]
    distances = query_offsets[:, None] - key_offsets
    visible = (query_rows[:, None] == key_rows) & (distances >= 0)
    if window_size_left >= 0:
        visible &= distances <= window_size_left
    scores = torch.einsum("qhd,khd->hqk", q.float(), _repeat_heads(k, q)) * q.shape[2] ** -0.5
    return scores.masked_fill(~visible, -torch.inf)


def _repeat_heads(tensor, q):
    return tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1)


def _run_flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, return_debug_mask, **options):
    scores = _compute_scores(q, k, cu_q, cu_k, max_q, max_k, dropout, causal, **options)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(2), _repeat_heads(v, q))
    return output.to(q.dtype).contiguous(), scores.logsumexp(2), *(torch.empty(0) for _ in range(3))


def _run_flash_backward(grad, q, k, v, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout, causal, *_, **options):
    weights = _compute_scores(q, k, cu_q, cu_k, max_q, max_k, dropout, causal, **options).softmax(2)
    grad_weights = torch.einsum("qhd,khd->hqk", grad.float(), _repeat_heads(v, q))
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(2, keepdim=True)) * q.shape[2] ** -0.5
    grad_q = torch.einsum("hqk,khd->qhd", grad_scores, _repeat_heads(k, q))
    grad_k, grad_v = (
        torch.einsum("hqk,qhd->khd", left, right.float()).unflatten(1, (k.shape[1], -1)).sum(2)
        for left, right in ((grad_scores, q), (weights, grad))
    )
    return tuple(tensor.to(q.dtype).contiguous() for tensor in (grad_q, grad_k, grad_v))
