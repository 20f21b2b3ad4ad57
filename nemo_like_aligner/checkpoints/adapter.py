"""LoRA adapters, independent of any file format."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like_aligner.common import UserError
from nemo_like_aligner.models.spec import HEAD, HEAD_BIAS, ModelSpec, TensorKey, TensorSlice
from nemo_like_aligner.models.weight_map import FusedWeight

# NeMo's names for the fused linear layers.
TARGET_MODULES = {
    "attention_qkv": ("q", "k", "v"),
    "attention_dense": ("o",),
    "mlp_fc1": ("gate", "up"),
    "mlp_fc2": ("down",),
}
INITIAL_DEVIATIONS = {  # the standard deviation of a new A
    "xavier": lambda rank, input_size: math.sqrt(2 / (rank + input_size)),
    "kaiming": lambda rank, input_size: math.sqrt(1 / (3 * input_size)),
    "normal": lambda rank, input_size: 0.2,
}


@dataclass(frozen=True)
class LoraFactors:
    """Adds B @ A to each weight in `b`. In NeMo q, k and v share one A; in PEFT each has a separate A."""

    a: Tensor  # [rank, in]
    b: dict[TensorKey, Tensor]  # [out, rank]

    @classmethod
    def from_fused(cls, weight: FusedWeight, a: Tensor, b: Tensor, source: str) -> "LoraFactors":
        output_size, input_size = weight.shape[::-1] if weight.transposed else weight.shape
        if a.shape[1:] != (input_size,) or b.shape != (output_size, len(a)):
            shapes = f"shapes {list(a.shape)} and {list(b.shape)}, but the weight has {input_size=} and {output_size=}"
            raise UserError(f"{source} belongs to another base model: its adapter for {weight.name} has {shapes}")
        return cls(a, weight.split(b))

    @property
    def a_key(self) -> TensorKey:
        return next(iter(self.b))._replace(kind="lora_a")

    def fuse_b(self, weight: FusedWeight) -> Tensor:
        """With zeros for the parts of `weight` that this factor does not change."""
        return weight.fuse({key: self.a.new_zeros(x[0], len(self.a)) for key, x in weight.shapes.items()} | self.b)


@dataclass(frozen=True)
class Adapter:
    factors: list[LoraFactors]
    scale: float  # alpha / rank
    head: dict[TensorKey, Tensor] = field(default_factory=dict)  # a reward head that was trained with the adapter

    @staticmethod
    def create(
        spec: ModelSpec, modules: Container[str], layers: Iterable[int], rank: int, scale: float, method: str, seed: int
    ) -> "Adapter":
        """`method` initializes A. B is zero, so the model's output is unchanged."""
        shapes, rng, factors = spec.get_shapes(), torch.Generator().manual_seed(seed), []
        for layer in layers:
            for parts in (parts for module, parts in TARGET_MODULES.items() if module in modules):
                keys = [key for part in parts if (key := TensorKey(part, layer)) in shapes]
                input_size = shapes[keys[0]][1]
                a = torch.randn(rank, input_size, generator=rng) * INITIAL_DEVIATIONS[method](rank, input_size)
                factors.append(LoraFactors(a, {key: torch.zeros(()).expand(shapes[key][0], rank) for key in keys}))
        return Adapter(factors, scale)

    def get_tensors(self) -> dict[TensorKey, Tensor]:
        b_tensors = {key._replace(kind="lora_b"): b for factor in self.factors for key, b in factor.b.items()}
        return b_tensors | {factor.a_key: factor.a for factor in self.factors} | self.head

    def with_tensors(self, tensors: Mapping[TensorKey, Tensor]) -> "Adapter":
        factors = [
            LoraFactors(tensors[factor.a_key], {key: tensors[key._replace(kind="lora_b")] for key in factor.b})
            for factor in self.factors
        ]
        return Adapter(factors, self.scale, {key: tensors[key] for key in (HEAD, HEAD_BIAS) if key in tensors})

    def compose_with(self, previous: "Adapter | None") -> "Adapter":
        """One adapter that applies the updates of both."""
        if previous is None:
            return self
        ratio = previous.scale / self.scale
        rescaled = [LoraFactors(x.a, {key: b.float() * ratio for key, b in x.b.items()}) for x in previous.factors]
        return replace(self, factors=[*rescaled, *self.factors], head=self.head or previous.head)

    def merge_into(self, weight: Tensor, key: TensorKey, tensor_slice: TensorSlice) -> Tensor:
        """Adds the update to `weight`, which is `tensor_slice` of the base model's tensor `key`."""
        for factor in self.factors:
            if key in factor.b:
                b, a = factor.b[key][tensor_slice[:1]], factor.a[(slice(None), *tensor_slice[1:])]
                weight = torch.addmm(weight.float(), b.float(), a.float(), alpha=self.scale)
        return weight

    def fuse(self, weights: Mapping[TensorKey, FusedWeight]) -> tuple[int, list[tuple[FusedWeight, Tensor, Tensor]]]:
        """A common rank, and A and B for each stored weight: its factors are concatenated, then padded with zeros."""
        factors_by_weight: dict[TensorKey, list[LoraFactors]] = {}  # by the weight's first key
        for factor in self.factors:
            for first_key in dict.fromkeys(next(iter(weights[key].shapes)) for key in factor.b):
                factors_by_weight.setdefault(first_key, []).append(factor)
        fused = [
            (weights[key], torch.cat([x.a for x in factors]), torch.cat([x.fuse_b(weights[key]) for x in factors], 1))
            for key, factors in factors_by_weight.items()
        ]
        rank = max(len(a) for _, a, _ in fused)
        return rank, [(x, F.pad(a, (0, 0, 0, rank - len(a))), F.pad(b, (0, rank - len(a)))) for x, a, b in fused]

    def compute_alpha(self, rank: int) -> float:
        alpha = round(self.scale * rank, 12)
        return int(alpha) if alpha == int(alpha) else alpha
