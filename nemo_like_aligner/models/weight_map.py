"""How a checkpoint format names, fuses, transposes and stacks a model's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_like_aligner.models.spec import ATTENTION, MLP, ModelSpec, Shape, TensorKey, TensorSlice


class TensorStore(ABC):
    """Tensors by the format's names."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.names, self.shape = shapes.keys(), shapes.__getitem__

    @abstractmethod
    def read(self, name: str, tensor_slice: TensorSlice = ()) -> Tensor: ...


@dataclass(frozen=True)
class FusedWeight:
    """A stored tensor of `block_count` blocks of rows. Each block has a slice of every tensor in `shapes`, in order."""

    name: str
    shapes: dict[TensorKey, Shape]
    block_count: int = 1
    transposed: bool = False
    stack_index: int | None = None  # if the format stacks all layers along a leading axis

    @property
    def shape(self) -> Shape:
        """As stored, for one layer."""
        shapes = list(self.shapes.values())
        shape = (sum(x[0] for x in shapes), *shapes[0][1:])
        return shape[::-1] if self.transposed else shape

    def fuse(self, tensors: Mapping[TensorKey, Tensor]) -> Tensor:
        parts = [tensors[key].unflatten(0, (self.block_count, -1)) for key in self.shapes]
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).flatten(0, 1)

    def split(self, fused: Tensor) -> dict[TensorKey, Tensor]:
        heights = [shape[0] // self.block_count for shape in self.shapes.values()]
        parts = fused.unflatten(0, (self.block_count, -1)).split(heights, 1)
        return {key: part.flatten(0, 1) for key, part in zip(self.shapes, parts, strict=True)}

    def read(self, store: TensorStore, key: TensorKey, tensor_slice: TensorSlice) -> Tensor:
        """Reads only the blocks that overlap `tensor_slice`."""
        heights = [shape[0] // self.block_count for shape in self.shapes.values()]
        index = list(self.shapes).index(key)
        offset, height, block_height = sum(heights[:index]), heights[index], sum(heights)
        rows, *columns = (*tensor_slice, *[slice(None)] * (len(self.shapes[key]) - len(tensor_slice)))
        start, stop, _ = rows.indices(self.shapes[key][0])

        def read_rows(rows: slice) -> Tensor:
            if self.stack_index is not None:
                return store.read(self.name, (slice(self.stack_index, self.stack_index + 1), rows, *columns))[0]
            if self.transposed:
                return store.read(self.name, (*columns, rows)).T
            return store.read(self.name, (rows, *columns))

        if self.block_count == 1:
            return read_rows(slice(offset + start, offset + stop))
        first_block, end_block = start // height, -(-stop // height)
        blocks = read_rows(slice(first_block * block_height, end_block * block_height)).unflatten(0, (-1, block_height))
        key_rows = blocks[:, offset : offset + height].flatten(0, 1)
        return key_rows[start - first_block * height : stop - first_block * height]


@dataclass(frozen=True)
class WeightMap:
    table: Mapping[str, str]  # stored name -> the parts fused in it. A layer's tensor without {layer} is stacked.
    by_kv_group: bool = False  # q, k and v are interleaved by KV group, not concatenated
    transposed: bool = False  # a layer's linear weights are [in, out]

    def map_model(self, spec: ModelSpec, head_keys: Iterable[TensorKey] = ()) -> dict[TensorKey, FusedWeight]:
        """The stored tensor that contains each of the model's tensors."""
        shapes = spec.get_shapes() | dict.fromkeys(head_keys, ())  # a head is never fused, so it needs no shape
        templates = {part: (name, parts.split()) for name, parts in self.table.items() for part in parts.split()}
        weights = {}
        for key in shapes:
            name, parts = templates[key.part]
            weights[key] = FusedWeight(
                name.format(layer=key.layer, kind=key.kind),
                {x: shapes[x] for part in parts if (x := key._replace(part=part)) in shapes},
                block_count=spec.kv_group_count if self.by_kv_group and "q" in parts else 1,
                transposed=self.transposed and key.kind == "weight" and key.part in (*ATTENTION, *MLP),
                stack_index=None if "{layer}" in name else key.layer,
            )
        return weights


def fuse_tensors(
    weights: Mapping[TensorKey, FusedWeight], tensors: Iterable[tuple[TensorKey, Tensor]]
) -> Iterator[tuple[FusedWeight, Tensor]]:
    """Yields each stored tensor as soon as `tensors` has produced all of its parts."""
    pending: dict[TensorKey, Tensor] = {}
    for key, tensor in tensors:
        weight, pending[key] = weights[key], tensor
        if weight.shapes.keys() <= pending.keys():
            fused = weight.fuse({part: pending.pop(part) for part in weight.shapes})
            yield weight, (fused.T if weight.transposed else fused).contiguous()
