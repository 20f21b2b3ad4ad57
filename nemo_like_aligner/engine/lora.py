"""Trainable LoRA adapters on the parallel linear layers."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_like_aligner.checkpoints.adapter import Adapter, LoraFactors
from nemo_like_aligner.engine.model import Model
from nemo_like_aligner.engine.shards import Shard

# By (the weight's sharded axis, sequence parallelism): the collective from x @ A.T to the input of B.
COLLECTIVES = {
    (0, False): tensor_parallel.copy_to_tensor_model_parallel_region,
    (0, True): tensor_parallel.gather_from_sequence_parallel_region,
    (1, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
    (1, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
}


@dataclass(frozen=True)
class LoraOptions:
    adapter: Adapter  # the initial weights
    dropout: float = 0.0
    seed: int = 0


class LoraAdapter(nn.Module):
    """The factor on the weight's sharded axis is sharded too, and the other is replicated."""

    def __init__(self, weight: Shard, factor: LoraFactors, lora: LoraOptions, sequence_parallel: bool) -> None:
        super().__init__()
        self.scale, self.dropout = lora.adapter.scale, lora.dropout
        self.collective = partial(COLLECTIVES[int(weight.axis or 0), sequence_parallel], group=weight.group)
        rank, (output_size, input_size) = len(factor.a), weight.parameter.shape
        fused = weight.fused_weight
        rows = fused.split(torch.arange(output_size, device=weight.parameter.device))
        columns = replace(fused, shapes={key: fused.shapes[key] for key in factor.b}).fuse(rows)
        self.columns = columns if len(columns) < output_size else None  # a PEFT adapter may skip k

        self.a = nn.Parameter(weight.parameter.new_empty(rank, input_size))
        self.b = nn.Parameter(weight.parameter.new_empty(len(columns), rank))
        # With sequence parallelism, the replicated factor's gradient must be summed over the ranks.
        (self.b if weight.axis else self.a).sequence_parallel = sequence_parallel  # type: ignore[attr-defined]
        b_shapes = {key._replace(kind="lora_b"): tuple(b.shape) for key, b in factor.b.items()}
        self.shards = [
            Shard(self.a, {factor.a_key: tuple(factor.a.shape)}, weight.axis or None, 1, weight.group),
            Shard(self.b, b_shapes, None if weight.axis else 0, weight.block_count, weight.group),
        ]

    def forward(self, inputs: Tensor, output: Tensor) -> Tensor:
        """[P, 1, in], and the base layer's output [P, 1, out] -> the adapted output."""
        projected = self.collective(F.linear(F.dropout(inputs, self.dropout, self.training), self.a))
        if self.columns is not None:
            return output.index_add(2, self.columns, F.linear(projected, self.b), alpha=self.scale)
        return torch.addmm(output.squeeze(1), projected.squeeze(1), self.b.T, alpha=self.scale).unsqueeze(1)


def attach_adapters(model: Model, weights: list[Shard], lora: LoraOptions) -> list[Shard]:
    """Adds the adapters of this rank's layers, and returns their shards."""
    linears = {id(module.weight): module for module in model.list_linears()}
    shards_by_key = {key: shard for shard in weights for key in shard.shapes}
    adapter_shards = []
    for factor in lora.adapter.factors:
        if weight := shards_by_key.get(next(iter(factor.b))):
            module = LoraAdapter(weight, factor, lora, model.config.sequence_parallel)
            linears[id(weight.parameter)].adapters.append(module)
            adapter_shards += module.shards
    return adapter_shards
