"""A model in any format, read one tensor slice at a time."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import EllipsisType as Unset
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from nemo_like_aligner.checkpoints.adapter import Adapter
from nemo_like_aligner.checkpoints.vocabulary import Vocabulary, VocabularyLoader
from nemo_like_aligner.common import UserError
from nemo_like_aligner.models.family import parse_model_config
from nemo_like_aligner.models.spec import HEAD, HEAD_BIAS, ModelSpec, Shape, TensorKey, TensorSlice
from nemo_like_aligner.models.weight_map import FusedWeight, TensorStore, WeightMap

# Stored tensors that do not affect the output: masks, frequencies, and the heads of other tasks.
UNUSED_TENSOR = re.compile(
    r"(.*\.(inv_freq|attn\.bias|masked_bias)|mean|std|v_head\..*|(model\.)?(lm_head|output_layer)\.weight)"
    r"|(model\.)?(score|value_head|rm_head)\.(weight|bias)"
)
FIRST_ROW = (slice(0, 1),)


class StoredModel:
    """A full model's files, with a subclass for each format. Copies of a checkpoint share it, and so its caches."""

    # A subclass defines these, as cached properties if they need the weights.
    store: TensorStore
    weight_map: WeightMap
    head: dict[TensorKey, Tensor]
    pad_id: int | None
    revision: str | None = None  # on the Hub
    scale_rope: bool | None = None  # the user's override for a .nemo, which is saved with an adapter on it

    def __init__(self, source: str, config: PreTrainedConfig, metadata: dict, generation_config: dict) -> None:
        path = Path(source).expanduser()
        self.source = str(path.absolute()) if path.exists() else source  # independent of the working directory
        self.config, self.spec = config, parse_model_config(config, source)
        self.metadata, self.generation_config = metadata, generation_config

    def read(self, key: TensorKey, tensor_slice: TensorSlice) -> Tensor:
        weight = self._weights[key]
        if weight.name not in self.store.names:
            raise UserError(f"{self.source} has no tensor {weight.name}")
        if not self.is_valid_shape(weight, shape := self.store.shape(weight.name)):
            expected = list(weight.shape)
            raise UserError(f"{self.source}: {weight.name} has shape {list(shape)}, but its config says {expected}")
        tensor = weight.read(self.store, key, tensor_slice)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise UserError(f"{self.source}: {weight.name} is quantized to {tensor.dtype}, which is not supported")
        return tensor

    @cached_property
    def fingerprint(self) -> str:
        """Hashes one row of every tensor except the heads. It is independent of the path and the format."""
        spec = self.spec
        rows: dict[object, Tensor] = {key: self.read(key, FIRST_ROW) for key in spec.get_shapes(with_output=False)}
        min_frequency = spec.rope.frequencies[-1] if spec.rope else 0
        return hash_tensors(rows | {f"{spec.kv_group_count} {spec.windows} {min_frequency:.3g}": torch.empty(0)})

    def is_unused(self, name: str) -> bool:
        return bool(UNUSED_TENSOR.fullmatch(name))

    def is_valid_shape(self, weight: FusedWeight, shape: Shape) -> bool:
        return shape == (weight.shape if weight.stack_index is None else (self.spec.layer_count, *weight.shape))

    @cached_property
    def _weights(self) -> dict[TensorKey, FusedWeight]:
        weights = self.weight_map.map_model(self.spec)
        if extra := [x for x in self.store.names - {x.name for x in weights.values()} if not self.is_unused(x)]:
            raise UserError(f"{self.source} has a tensor {min(extra)}, for which its config defines no weight")
        return weights


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Opening one reads only its config. The weights and the tokenizer are fetched on first use."""

    source: str  # under an adapter, it differs from base.source
    base: StoredModel
    config: PreTrainedConfig
    spec: ModelSpec
    load_vocabulary: VocabularyLoader  # memoized
    metadata: dict[str, Any]  # recorded by a trainer, and preserved by every format
    is_nemo: bool
    adapter: Adapter | None = None  # merged into every tensor that is read
    _head: dict[TensorKey, Tensor] | Unset = ...  # these two override the stored values
    _pad_id: int | Unset | None = ...

    def replace(
        self, *, head: dict | Unset = ..., pad_id: int | Unset | None = ..., metadata: dict | Unset = ...
    ) -> Self:
        """A shallow copy with these values. It reads nothing."""
        changes: dict[str, Any] = {"_head": head, "_pad_id": pad_id, "metadata": metadata}
        return replace(self, **{name: value for name, value in changes.items() if value is not ...})

    @property
    def vocabulary(self) -> Vocabulary:
        return self.load_vocabulary()

    @property
    def pad_id(self) -> int | None:
        """A reward is read at the last token that differs from this id."""
        return self.base.pad_id if isinstance(self._pad_id, Unset) else self._pad_id

    @cached_property
    def head(self) -> dict[TensorKey, Tensor]:
        """The reward head; empty for a language model."""
        if not isinstance(self._head, Unset):
            return self._head
        head, hidden_size = (self.adapter and self.adapter.head) or self.base.head, self.spec.hidden_size
        if head and head[HEAD].shape[1:] != (hidden_size,):
            raise UserError(f"{self.source}: the head has shape {list(head[HEAD].shape)}, but {hidden_size=}")
        return {key: x for key, x in head.items() if key != HEAD_BIAS or x.any()}

    @property
    def head_width(self) -> int:
        return len(self.head[HEAD]) if self.head else 0

    def read(self, key: TensorKey, tensor_slice: TensorSlice = (), dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` defaults to the stored one."""
        stored = self.base.read(key, tensor_slice)
        merged = self.adapter.merge_into(stored, key, tensor_slice) if self.adapter else stored
        return merged.to(dtype or stored.dtype)

    def get_tensors(self, dtype: torch.dtype | None = None) -> Iterator[tuple[TensorKey, Tensor]]:
        """All except the reward head."""
        return ((key, self.read(key, dtype=dtype)) for key in self.spec.get_shapes(with_output=not self.head))

    @cached_property
    def fingerprint(self) -> str:
        output_key = TensorKey("embedding" if self.head or self.spec.tied_embeddings else "output")
        rows: dict[object, Tensor] = {self.base.fingerprint: self.base.read(output_key, FIRST_ROW)}
        return hash_tensors({**rows, **(self.adapter.get_tensors() if self.adapter else {}), **self.head})

    def create_adapter_header(self) -> dict[str, Any]:
        """The entries that a saved adapter adds to its format header."""
        return {"pad_id": self.pad_id, "scale_rope": self.base.scale_rope, "base_fingerprint": self.base.fingerprint}


def hash_tensors(tensors: Mapping[Any, Tensor]) -> str:
    """Resume checkpoints store the result, so the computation must never change."""
    hasher = hashlib.sha256()
    for name in sorted(tensors, key=str):
        hasher.update(f"{name}{list(tensors[name].shape)}".encode())
        hasher.update(tensors[name].float().contiguous().numpy().data)
    return hasher.hexdigest()[:16]


def read_head(store: TensorStore, module: str | None, header: Mapping[str, Any] = {}) -> dict[TensorKey, Tensor]:
    """Empty if `module` is None. The format header has the bias of transformers' `score` module."""
    names = {key: f"{module}.{key.kind}" for key in (HEAD, HEAD_BIAS) if module}
    head = {key: store.read(name) for key, name in names.items() if name in store.names}
    return head | {HEAD_BIAS: torch.tensor(header["head_bias"])} if head and "head_bias" in header else head
