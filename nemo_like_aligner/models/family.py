"""The registry of model families, and the helpers that their files share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.nemotron.modeling_nemotron import NemotronRotaryEmbedding

from nemo_like_aligner.common import Registry, UserError
from nemo_like_aligner.models.spec import ATTENTION, MLP, ActivationName, ModelSpec, Rope
from nemo_like_aligner.models.weight_map import WeightMap

SupportedValues = Mapping[str, Collection]  # by config field; an absent field has the value None
LLAMA_TENSOR_NAMES = {
    "model.embed_tokens.{kind}": "embedding",
    "model.layers.{layer}.input_layernorm.{kind}": "attention_norm",
    **{f"model.layers.{{layer}}.self_attn.{x}_proj.{{kind}}": x for x in ATTENTION},
    **{f"model.layers.{{layer}}.self_attn.{x}.{{kind}}": x for x in ("q_norm", "k_norm")},
    "model.layers.{layer}.post_attention_layernorm.{kind}": "mlp_norm",
    **{f"model.layers.{{layer}}.mlp.{x}_proj.{{kind}}": x for x in MLP},
    "model.norm.{kind}": "final_norm",
    "lm_head.{kind}": "output",
    "score.{kind}": "head",
}
LLAMA_WEIGHT_MAP = WeightMap(LLAMA_TENSOR_NAMES)
# The frequencies of the other RoPE types depend on the sequence length of the batch.
ROPE_VALUES = {"rope_type": ("default", "linear", "llama3", "yarn")}
LLAMA_VALUES: SupportedValues = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1.0, None), **ROPE_VALUES}


@dataclass(frozen=True)
class ModelFamily:
    """Describes one `model_type` of transformers."""

    parse_config: Callable[[Any], ModelSpec]  # takes the family's config class
    supported_values: SupportedValues  # of every field that changes the output and that `parse_config` ignores
    weight_map: WeightMap = LLAMA_WEIGHT_MAP
    base_model_prefix: str = "model."  # absent from the tensor names of a model that was saved without a head
    causal_lm_suffix: str = "ForCausalLM"  # of the class name in the config's `architectures`


FAMILIES = Registry[ModelFamily]("model family", "nemo_like_aligner.models")


def register_family(model_type: str, family: ModelFamily) -> None:
    FAMILIES.register(model_type, family)


def parse_model_config(config: PreTrainedConfig, source: str) -> ModelSpec:
    family = FAMILIES.get(config.model_type)
    values = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
    validate_fields(source, values, {"quantization_config": (None,), "is_causal": (None, True)})
    validate_fields(source, values, family.supported_values)
    return family.parse_config(config)


def validate_fields(source: str, values: Mapping[str, object], supported_values: SupportedValues) -> None:
    for name, choices in supported_values.items():
        if values.get(name) not in list(choices):
            allowed = " or ".join(map(str, choices))
            raise UserError(f"{source}: {name}={values.get(name)} is not supported; it can be {allowed}")


def create_rotary_spec(config: Any, norm_eps: float, activation: ActivationName = "swiglu", **fields: Any) -> ModelSpec:
    """From a config with Llama's field names. `fields` sets the norm, biases and windows of the ModelSpec."""
    rope = NemotronRotaryEmbedding(config)  # equals Llama's, and also supports partial_rotary_factor
    return ModelSpec(
        layer_count=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_size=config.intermediate_size,
        head_count=config.num_attention_heads,
        kv_group_count=config.num_key_value_heads or config.num_attention_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        norm_eps=norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        rope=Rope(tuple(rope.inv_freq.tolist()), rope.attention_scaling),
        activation=activation,
        **{"windows": (None,) * config.num_hidden_layers, **fields},
    )


def get_biased_parts(config: Any) -> tuple[str, ...]:
    return ATTENTION * bool(config.attention_bias) + MLP * bool(config.mlp_bias)


def get_layer_windows(config: Any) -> tuple[int | None, ...]:
    return tuple(config.sliding_window if x == "sliding_attention" else None for x in config.layer_types)
