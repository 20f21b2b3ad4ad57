"""A model's architecture, and the format-independent names of its tensors."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Shape = tuple[int, ...]
TensorSlice = tuple[slice, ...]  # of a tensor's leading axes; () selects the full tensor
ActivationName = Literal["swiglu", "relu2", "relu", "gelu", "gelu_tanh"]


class TensorKey(NamedTuple):
    part: str
    layer: int | None = None
    kind: str = "weight"

    def __str__(self) -> str:
        return ".".join(str(x) for x in (self.layer, self.part, self.kind) if x is not None)


HEAD, HEAD_BIAS = TensorKey("head"), TensorKey("head", kind="bias")
ATTENTION, MLP = ("q", "k", "v", "o"), ("gate", "up", "down")
VOCABULARY_PARTS = ("embedding", "output")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # each rotates two of a head's leading dimensions
    scale: float


@dataclass(frozen=True)
class ModelSpec:
    layer_count: int
    hidden_size: int
    ffn_size: int
    head_count: int
    kv_group_count: int
    head_size: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    rope: Rope | None  # None: learned position embeddings
    windows: tuple[int | None, ...]  # each layer's sliding window, which includes the query token
    activation: ActivationName
    norm: Literal["rms", "layer", "layer_1p"] = "rms"  # layer_1p stores its weight minus 1
    biased: tuple[str, ...] = ()  # the linear parts that have a bias
    qk_norm: bool = False

    def get_shapes(self, *, with_output: bool = True) -> dict[TensorKey, Shape]:
        """Every tensor except a reward head, in the order of the forward pass. Linear weights are [out, in]."""
        query_size, kv_size = self.head_count * self.head_size, self.kv_group_count * self.head_size
        hidden_size = self.hidden_size
        layer_shapes: dict[str, Shape] = {
            "attention_norm": (hidden_size,),
            "q": (query_size, hidden_size),
            **dict.fromkeys(["k", "v"], (kv_size, hidden_size)),
            "o": (hidden_size, query_size),
            **dict.fromkeys(["q_norm", "k_norm"] if self.qk_norm else [], (self.head_size,)),
            "mlp_norm": (hidden_size,),
            **dict.fromkeys(["gate", "up"] if self.activation == "swiglu" else ["up"], (self.ffn_size, hidden_size)),
            "down": (hidden_size, self.ffn_size),
        }
        weights: dict[TensorKey, Shape] = {TensorKey("embedding"): (self.vocab_size, hidden_size)}
        if not self.rope:
            weights[TensorKey("positions")] = (self.max_positions, hidden_size)
        for layer in range(self.layer_count):
            weights |= {TensorKey(part, layer): shape for part, shape in layer_shapes.items()}
        weights[TensorKey("final_norm")] = (hidden_size,)
        if with_output and not self.tied_embeddings:
            weights[TensorKey("output")] = (self.vocab_size, hidden_size)

        shapes = {}
        for key, shape in weights.items():
            shapes[key] = shape
            if key.part in self.biased or (key.part.endswith("_norm") and self.norm != "rms"):
                shapes[key._replace(kind="bias")] = shape[:1]
        return shapes
