"""The CPU kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like_aligner.kernels.interface import Kernels, LinearKernel

UPCAST_CHUNK_SIZE = 2**17  # elements
REORDER_BATCH_SIZE = 32  # the batch size for which oneDNN lays out a weight
MAX_VECTOR_ROWS = 2  # up to this batch size, PyTorch's native bf16 matmul is faster than oneDNN's
MAX_PACKED_ROWS = 256  # above this batch size, F.linear is the fastest in fp32
FP16_UNDERFLOW_ERROR = 2**-25
MIN_STEPS_TO_REORDER = {2: 16, 4: 48}  # decode steps that amortize reordering, by the item size of the weights


def should_reorder_weights(dtype: torch.dtype, step_count: int, batch_size: int) -> bool:
    return step_count >= MIN_STEPS_TO_REORDER[dtype.itemsize] and (dtype.itemsize == 4 or batch_size > MAX_VECTOR_ROWS)


class CpuKernels(Kernels):
    max_running = 128
    decode_steps_per_sync = 1
    block_logit_count = 2**20  # fits the CPU cache
    saved_logit_bytes = 2**27
    tile_query_count = 128
    top_p_candidate_count = 128

    def apply_rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        if torch.is_grad_enabled():
            return _RMSNorm.apply(hidden, weight, eps)
        return _normalize(hidden, eps)[0].mul_(weight)

    def add_weight_gradient(self, inputs: Tensor, grad_output: Tensor, buffer: Tensor) -> None:
        if inputs.dtype == buffer.dtype:
            return super().add_weight_gradient(inputs, grad_output, buffer)
        # Adding bf16 to fp32 makes an fp32 copy, which for a small chunk stays in the CPU cache.
        gradient, row_count = grad_output.T @ inputs, max(1, UPCAST_CHUNK_SIZE // buffer.shape[1])
        for buffer_chunk, gradient_chunk in zip(buffer.split(row_count), gradient.split(row_count), strict=True):
            buffer_chunk.add_(gradient_chunk)

    def add_embedding_gradient(self, rows: Tensor, grad_output: Tensor, buffer: Tensor) -> None:
        """A multithreaded index_put_ would add in a nondeterministic order."""
        rows, inverse = rows.unique(return_inverse=True)
        buffer[rows] += torch.ops.aten.embedding_dense_backward(grad_output.float(), inverse, len(rows), -1, False)

    def create_linear(self, weight: Tensor, *, reorder: bool = False) -> LinearKernel:
        def multiply_bf16(inputs: Tensor) -> Tensor:
            enabled = torch._C._get_mkldnn_enabled()
            torch._C._set_mkldnn_enabled(enabled and inputs.shape[0] > MAX_VECTOR_ROWS)
            try:
                return F.linear(inputs, weight)
            finally:
                torch._C._set_mkldnn_enabled(enabled)

        reordered = self.create_reordered_linear(weight) if reorder else None
        if weight.dtype == torch.bfloat16:
            return _dispatch_by_rows(MAX_VECTOR_ROWS, multiply_bf16, reordered) if reordered else multiply_bf16
        default = super().create_linear(weight)
        return _dispatch_by_rows(MAX_PACKED_ROWS, reordered, default) if reordered else default

    def create_reordered_linear(self, weight: Tensor) -> LinearKernel | None:
        ops, is_bf16 = torch.ops.mkldnn, weight.dtype == torch.bfloat16
        if not torch.backends.mkldnn.is_available() or (is_bf16 and not ops._is_mkldnn_bf16_supported()):
            return None
        reordered = ops._reorder_linear_weight(weight.detach(), REORDER_BATCH_SIZE)
        return lambda x: ops._linear_pointwise.default(x, reordered, None, "none", [], "")

    def create_fp16_linear(self, weight: Tensor) -> LinearKernel | None:
        if weight.dtype != torch.float32 or "fbgemm" not in torch.backends.quantized.supported_engines:
            return None
        if not all((x.half() - x).abs().max() <= FP16_UNDERFLOW_ERROR for x in weight.split(256)):  # also rejects NaN
            return None
        ops, default = torch.ops.quantized, self.create_linear(weight)
        packed = ops.linear_prepack_fp16(weight.detach(), None)
        return _dispatch_by_rows(MAX_PACKED_ROWS, lambda x: ops.linear_dynamic_fp16(x, packed), default)

    def supports_bf16(self) -> bool:
        return torch.cpu._is_avx512_bf16_supported()


def _dispatch_by_rows(max_rows: int, small_kernel: LinearKernel, large_kernel: LinearKernel) -> LinearKernel:
    return lambda x: small_kernel(x) if x.shape[0] <= max_rows else large_kernel(x)


def _normalize(hidden: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Also returns the fp32 scale. On a CPU, F.rms_norm is seven operator calls."""
    hidden_fp32 = hidden.float()
    norm = torch.linalg.vector_norm(hidden_fp32, dim=-1, keepdim=True)
    scale = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / hidden.shape[-1]).rsqrt_()
    return (hidden_fp32 * scale).to(hidden.dtype), scale


class _RMSNorm(torch.autograd.Function):
    """Saves only its input and the scale for the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        normalized, scale = _normalize(hidden, eps)
        ctx.save_for_backward(hidden, weight, scale)
        return normalized.mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        """Layer norm's kernel with a mean of zero, corrected for its term from subtracting the mean."""
        hidden, weight, scale = ctx.saved_tensors
        output_mask = [True, ctx.needs_input_grad[1], False]
        grad_hidden, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output, hidden, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, output_mask
        )
        grad_mean = (grad_output @ weight).unsqueeze(-1) * scale / hidden.shape[-1]
        return grad_hidden.add_(grad_mean.to(hidden.dtype)), grad_weight, None
