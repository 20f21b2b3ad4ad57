"""Maps each of a rank's parameters to the slices of the checkpoint tensors that it holds."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_like_aligner.engine.model import Model
from nemo_like_aligner.models.spec import VOCABULARY_PARTS, Shape, TensorKey, TensorSlice
from nemo_like_aligner.models.weight_map import FusedWeight

SliceReader = Callable[[TensorKey, TensorSlice], Tensor]
# Module -> the parts that are fused in it, and the tensor-parallel axis of its weight.
MODULES = {
    "word_embeddings": ("embedding", 0),
    "position_embeddings": ("positions", None),
    "input_layernorm": ("attention_norm", None),
    "linear_qkv": ("q k v", 0),
    "q_layernorm": ("q_norm", None),
    "k_layernorm": ("k_norm", None),
    "linear_proj": ("o", 1),
    "pre_mlp_layernorm": ("mlp_norm", None),
    "linear_fc1": ("gate up", 0),
    "linear_fc2": ("down", 1),
    "final_layernorm": ("final_norm", None),
    "output_layer": ("output", 0),
    "head": ("head", None),
}


@dataclass(frozen=True)
class Shard:
    parameter: nn.Parameter
    shapes: dict[TensorKey, Shape]  # of the unsharded tensors
    axis: int | None
    block_count: int  # see FusedWeight
    group: dist.ProcessGroup  # the tensor-parallel ranks

    @property
    def is_tied_copy(self) -> bool:
        """The last stage's copy of a tied embedding."""
        return getattr(self.parameter, "shared", False)

    @property
    def fused_weight(self) -> FusedWeight:
        """The layout of this rank's slices in the parameter."""
        total = sum(shape[0] for shape in self.shapes.values())
        heights = {key: (shape[0] * len(self.parameter) // total,) for key, shape in self.shapes.items()}
        return FusedWeight("", dict(heights), self.block_count)

    def assemble(self, read_slice: SliceReader) -> Tensor:
        """Returns a CPU tensor with the parameter's shape."""
        slices = {}
        for key, (height,) in self.fused_weight.shapes.items():
            index: TensorSlice = ()
            if self.axis is not None:
                size = self.parameter.shape[1] if self.axis else height
                start, full_size = self.group.rank() * size, self.shapes[key][self.axis]
                index = (*[slice(None)] * self.axis, slice(start, min(start + size, full_size)))
            slices[key] = stored = read_slice(key, index)
            if key.part in VOCABULARY_PARTS and len(stored) < height:  # padding stays zero
                slices[key] = torch.cat([stored, stored.new_zeros(height - len(stored), stored.shape[1])])
        return self.fused_weight.fuse(slices)

    def gather(self, local: Tensor) -> Iterator[tuple[TensorKey, Tensor]]:
        """Yields unsharded tensors from `local`, which has the parameter's shape on every tensor-parallel rank."""
        for key, tensor in self.fused_weight.split(local).items():
            if self.axis is not None and self.group.size() > 1:
                slices = [tensor.new_empty(tensor.shape) for _ in range(self.group.size())]
                dist.all_gather(slices, tensor.contiguous(), group=self.group)
                tensor = torch.cat(slices, self.axis)
            yield key, tensor[: self.shapes[key][0]]


def list_shards(model: Model) -> list[Shard]:
    """Excludes adapters."""
    shards, full_shapes = [], model.spec.get_shapes()  # a reward head is not among them
    for name, parameter in model.named_parameters():
        module, kind = name.split(".")[-2:]
        parts, axis = MODULES[module]
        if module == "output_layer" and model.share_embeddings_and_output_weights:
            parts = "embedding"
        layer = next((model.layer_range[int(x)] for x in re.findall(r"\.(\d+)\.", name)), None)
        keys = [TensorKey(part, layer, kind) for part in parts.split()]
        shapes = {key: full_shapes[key] for key in keys if key in full_shapes} or {keys[0]: tuple(parameter.shape)}
        block_count = model.spec.kv_group_count // model.tp_group.size() if module == "linear_qkv" else 1
        axis = None if axis == 1 and kind == "bias" else axis
        shards.append(Shard(parameter, shapes, axis, block_count, model.tp_group))
    return shards
