"""The modules that replace those of megatron-core's transformer layer."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from nemo_like_aligner.kernels import get_kernels
from nemo_like_aligner.kernels.interface import LinearKernel


def gather_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return get_kernels(tensor.device.type).gather_rows(tensor, rows)


class Linear(nn.Module):
    """A mixin that adds adapters and inference kernels to megatron-core's and Transformer Engine's linear layers."""

    weight: nn.Parameter
    kernel: LinearKernel | None = None  # if set, it replaces the matmul
    adapters_enabled = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.adapters = nn.ModuleList()
        self.is_single_matmul = kwargs["config"].tensor_model_parallel_size == 1 and not kwargs["bias"]

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.kernel and self.is_single_matmul:  # megatron-core's overhead equals the time of a decode step's matmul
            output, bias = self.kernel(inputs), None
        else:
            output, bias = super().forward(inputs)
        for adapter in self.adapters if self.adapters_enabled else ():
            output = adapter(inputs, output)
        return output, bias

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **kwargs: Any) -> Tensor:
        if self.kernel is None:
            return super()._forward_impl(input, weight, bias=bias, **kwargs)  # type: ignore[misc]
        if kwargs["sequence_parallel"]:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=self.tp_group)
        return self.kernel(input) if bias is None else self.kernel(input) + bias


class _EmbeddingLookup(torch.autograd.Function):
    """Adds its gradient directly to rows of the gradient buffer. A dense gradient would be almost all zeros."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.weight, ctx.rows = weight, rows
        return F.embedding(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, None]:
        get_kernels(ctx.weight.device.type).add_embedding_gradient(ctx.rows, grad_output, ctx.weight.main_grad)
        return None, None


def embed_tokens(embedding: tensor_parallel.VocabParallelEmbedding, tokens: Tensor) -> Tensor:
    """Replaces its forward: [1, P] -> [1, P, H], or with sequence parallelism this rank's shard of [P, 1, H]."""
    # The lookup is [P, 1, H]. With the strides of a transposed view, a matmul would copy its weight for every token.
    local_ids = tokens.view(-1, 1) - embedding.vocab_start_index
    rows = local_ids.clamp(0, len(embedding.weight) - 1)
    vectors = _EmbeddingLookup.apply(embedding.weight, rows) * (rows == local_ids).unsqueeze(2)
    if embedding.reduce_scatter_embeddings:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(vectors, embedding.tp_group)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(vectors, embedding.tp_group).transpose(0, 1)


class Norm(nn.Module):
    """megatron-core's norm does not support sequence parallelism without Transformer Engine."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self.bias = nn.Parameter(torch.empty_like(self.weight)) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # With sequence parallelism each rank has a shard of the tokens, so the gradient is summed over the ranks.
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        if self.bias is None:
            return get_kernels(hidden.device.type).apply_rms_norm(hidden, self.weight, self.eps)
        weight = self.weight + 1 if self.zero_centered else self.weight
        return F.layer_norm(hidden, weight.shape, weight, self.bias, self.eps)
