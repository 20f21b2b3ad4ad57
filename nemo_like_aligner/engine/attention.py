"""The attention layer. Its kernel and token positions come from a context that is passed with the batch."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from nemo_like_aligner.engine.backends import ModuleClasses
from nemo_like_aligner.engine.layers import gather_rows
from nemo_like_aligner.kernels import fuse
from nemo_like_aligner.models.spec import ModelSpec


@dataclass
class AttentionContext(PackedSeqParams):
    """megatron-core passes a `PackedSeqParams` to every layer, including recomputed ones."""

    attention: Any = None  # a `kernels.interface.Attention`
    token_count: int = 0  # the remaining rows are padding for sequence parallelism
    output_indices: Any = None  # the only tokens whose output the last layer has to compute
    cos: Any = None  # [P, 1, 1, rotated dimensions]; None for learned positions
    sin: Any = None  # its first half is negated, so that the rotation needs one roll


class SelfAttention(nn.Module):
    def __init__(
        self, config: TransformerConfig, layer_number: int, spec: ModelSpec, modules: ModuleClasses, **kwargs: Any
    ) -> None:
        super().__init__()
        self.layer, self.head_size, self.qk_norm = layer_number - 1, config.kv_channels, spec.qk_norm
        self.window = spec.windows[self.layer]
        self.heads_per_group = config.num_attention_heads // config.num_query_groups
        query_width = config.num_attention_heads * config.kv_channels
        qkv_width = query_width + 2 * config.num_query_groups * config.kv_channels
        tp_group = kwargs["pg_collection"].tp
        common = {"config": config, "init_method": config.init_method, "is_expert": False, "tp_group": tp_group}
        column = {"bias": "q" in spec.biased, "gather_output": False, "skip_bias_add": False}
        row = {"bias": "o" in spec.biased, "input_is_parallel": True, "skip_bias_add": True}
        self.linear_qkv = modules.column(config.hidden_size, qkv_width, **column, **common)
        self.linear_proj = modules.row(query_width, config.hidden_size, **row, **common)
        if self.qk_norm:  # megatron-core sums the gradients of modules with these names over the ranks
            self.q_layernorm = modules.norm(config, self.head_size, config.layernorm_epsilon)
            self.k_layernorm = modules.norm(config, self.head_size, config.layernorm_epsilon)

    def forward(self, hidden: Tensor, context: AttentionContext, output_indices: Tensor | None) -> tuple[Tensor, Any]:
        head_count = self.heads_per_group
        qkv, _bias = self.linear_qkv(hidden)
        padding = qkv.shape[0] - context.token_count
        # Each KV group holds its query heads, then its key, then its value.
        qkv = qkv.view(qkv.shape[0], -1, head_count + 2, self.head_size)
        qk, values = (qkv[:-padding] if padding else qkv).split_with_sizes([head_count + 1, 1], 2)
        if self.qk_norm:
            queries, keys = qk.split([head_count, 1], dim=2)
            qk = torch.cat([self.q_layernorm(queries), self.k_layernorm(keys)], dim=2)
        if context.cos is not None:
            qk = _rotate(qk, context.cos, context.sin)
        queries, keys = qk.split_with_sizes([head_count, 1], 2)
        output = context.attention(self.layer, self.window, queries, keys.squeeze(2), values.squeeze(2)).flatten(1)
        if padding:
            output = F.pad(output, (0, 0, 0, padding))
        if output_indices is not None:
            output = gather_rows(output, output_indices)
        return self.linear_proj(output.unsqueeze(1))


@fuse
def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    rotary = x if width == x.shape[-1] else x[..., :width]
    rotated = torch.addcmul(rotary * cos, rotary.roll(width // 2, -1), sin)
    return rotated if rotary is x else torch.cat([rotated, x[..., width:]], -1)
