"""Conversion between a .nemo's model_config.yaml and a Hugging Face config."""

from dataclasses import fields
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from nemo_like_aligner.common import UserError
from nemo_like_aligner.models.family import parse_model_config, validate_fields
from nemo_like_aligner.models.spec import ModelSpec

LLAMA3_KEYS = {  # Hugging Face's name -> NeMo's name and default
    "factor": ("scale_factor", 8),
    "low_freq_factor": ("low_freq_factor", 1),
    "high_freq_factor": ("high_freq_factor", 4),
    "original_max_position_embeddings": ("old_context_len", 8192),
}
DEFAULTS: dict[str, Any] = {  # NeMo's
    "normalization": "layernorm",
    "activation": "gelu",
    "position_embedding_type": "learned_absolute",
    **dict.fromkeys(["bias", "bias_activation_fusion", "share_embeddings_and_output_weights"], True),
    "layernorm_epsilon": 1e-5,
    "rotary_base": 10000,
    "rotary_percentage": 1.0,
    **dict(LLAMA3_KEYS.values()),
}
DISABLED = (None, False)
SUPPORTED_VALUES = {
    "transformer_block_type": ("pre_ln", None),
    "normalize_attention_scores": (True, None),
    "num_moe_experts": (None, 0, 1),
    **dict.fromkeys(["rotary_interleaved", "headscale", "apply_embedding_scaling", "use_avg_pool"], DISABLED),
    **dict.fromkeys(["apply_residual_connection_post_layernorm", "layernorm_zero_centered_gamma"], DISABLED),
}
NEMO_FAMILIES = ("gpt2", "llama", "mistral", "nemotron", "qwen2", "qwen3")  # those that a .nemo is read as
NORMS = {"rms": "rmsnorm", "layer": "layernorm", "layer_1p": "layernorm1p"}
ACTIVATIONS = {"swiglu": "fast-swiglu", "relu2": "squared-relu", "gelu_tanh": "gelu"}


def convert_config_from_nemo(stored: dict[str, Any], vocab_size: int, source: str) -> PreTrainedConfig:
    """`normalization` selects the family. A field that the family cannot express is rejected by name."""
    nemo = DEFAULTS | {name: value for name, value in stored.items() if value is not None}
    nemo["qk_layernorm"] = bool(nemo.get("qk_layernorm"))
    nemo["qkv_bias"] = bool(nemo.get("qkv_bias")) and not nemo["bias"]
    nemo["activation"] = {"swiglu": "fast-swiglu"}.get(nemo["activation"], nemo["activation"])
    nemo["normalization"] = norm = nemo["normalization"].lower()
    window = (nemo.get("window_size") or [None])[0]  # NeMo's converter copies `sliding_window` here unchanged
    nemo["window_size"] = window and [window, 0]
    validate_fields(source, nemo, {**SUPPORTED_VALUES, "normalization": NORMS.values()})

    nemo.setdefault("num_query_groups", nemo["num_attention_heads"])
    nemo.setdefault("kv_channels", nemo["hidden_size"] // nemo["num_attention_heads"])
    values = {
        "vocab_size": vocab_size,
        "num_hidden_layers": nemo["num_layers"],
        "hidden_size": nemo["hidden_size"],
        "num_attention_heads": nemo["num_attention_heads"],
        "max_position_embeddings": nemo.get("max_position_embeddings") or nemo["encoder_seq_length"],
        "tie_word_embeddings": nemo["share_embeddings_and_output_weights"],
    }
    ffn_size, epsilon = nemo.get("ffn_hidden_size", 4 * nemo["hidden_size"]), float(nemo["layernorm_epsilon"])
    if norm == "layernorm":
        family, is_approximate = "gpt2", nemo.get("openai_gelu") or nemo["bias_activation_fusion"]
        activation = "relu" if nemo["activation"] == "relu" else "gelu_new" if is_approximate else "gelu"
        values |= {"n_inner": ffn_size, "layer_norm_epsilon": epsilon, "activation_function": activation}
    else:
        values |= {"intermediate_size": ffn_size, "num_key_value_heads": nemo["num_query_groups"]}
        values |= {"head_dim": nemo["kv_channels"], "rope_parameters": _get_rope_parameters(nemo)}
        values["norm_eps" if norm == "layernorm1p" else "rms_norm_eps"] = epsilon
        if norm == "rmsnorm" and (nemo["qk_layernorm"] or nemo["qkv_bias"]):
            family = "qwen3" if nemo["qk_layernorm"] else "qwen2"
            values |= {"use_sliding_window": bool(window), "sliding_window": window, "max_window_layers": 0}
        elif norm == "rmsnorm" and window:
            family, values["sliding_window"] = "mistral", window
        else:
            family = "llama" if norm == "rmsnorm" else "nemotron"
            values |= {"attention_bias": nemo["bias"], "mlp_bias": nemo["bias"]}
    config = AutoConfig.for_model(family, **values)
    expected = {name: (value,) for name, value in _get_layer_fields(parse_model_config(config, source)).items()}
    validate_fields(f"{source}, a {family} model by its normalization", nemo, expected)
    return config


def convert_config_to_nemo(config: PreTrainedConfig, source: str) -> dict[str, Any]:
    validate_fields(f"{source} cannot be written as a .nemo", config.to_dict(), {"model_type": NEMO_FAMILIES})
    spec, rope = parse_model_config(config, source), getattr(config, "rope_parameters", None) or {}
    nemo = {
        "mcore_gpt": True,
        "num_layers": spec.layer_count,
        "hidden_size": spec.hidden_size,
        "ffn_hidden_size": spec.ffn_size,
        "num_attention_heads": spec.head_count,
        **_get_layer_fields(spec),
        "transformer_block_type": "pre_ln",
        "openai_gelu": spec.activation == "gelu_tanh",
        "bias_activation_fusion": False,
        "layernorm_epsilon": spec.norm_eps,
        "encoder_seq_length": spec.max_positions,
        "max_position_embeddings": spec.max_positions,
        "share_embeddings_and_output_weights": spec.tied_embeddings,
        "override_vocab_size": spec.vocab_size,
        "rotary_base": rope.get("rope_theta"),
        "rotary_percentage": rope.get("partial_rotary_factor") or 1.0,
        "seq_len_interpolation_factor": rope["factor"] if rope.get("rope_type") == "linear" else None,
        "scale_positional_embedding": rope.get("rope_type") == "llama3",
        **{nemo_name: rope[name] for name, (nemo_name, _) in LLAMA3_KEYS.items() if rope.get("rope_type") == "llama3"},
    }
    round_trip = parse_model_config(convert_config_from_nemo(nemo, spec.vocab_size, source), source)
    if lost := [x.name for x in fields(spec) if getattr(spec, x.name) != getattr(round_trip, x.name)]:
        raise UserError(f"{source} cannot be written as a .nemo, whose config cannot express its {' or '.join(lost)}")
    return nemo


def resolve_rope_scaling(stored: dict[str, Any], is_reward_model: bool, scale_rope: bool | None, source: str) -> dict:
    """Works around two defects of NeMo: see docs/checkpoints.md. `scale_rope` is the user's override."""
    linear_factor = stored.get("seq_len_interpolation_factor")
    if scale_rope is None and stored.get("scale_positional_embedding"):
        if is_reward_model:
            scale_rope = False
        elif linear_factor or stored.get("rotary_base", 10000) <= 10000:
            conflict = "seq_len_interpolation_factor" if linear_factor else "the rotary base of Llama 2"
            cause = f"{source} has scale_positional_embedding=true with {conflict}, as a faulty NeMo converter writes"
            raise UserError(f"{cause}: set model.scale_positional_embedding to true from Llama 3.1 on, else false")
    if scale_rope and linear_factor:
        stored = stored | {"scale_factor": linear_factor, "seq_len_interpolation_factor": None}
    return stored if scale_rope is None else stored | {"scale_positional_embedding": scale_rope}


def _get_layer_fields(spec: ModelSpec) -> dict[str, Any]:
    return {
        "normalization": NORMS[spec.norm],
        "activation": ACTIVATIONS.get(spec.activation, spec.activation),
        "position_embedding_type": "rope" if spec.rope else "learned_absolute",
        "num_query_groups": spec.kv_group_count,
        "kv_channels": spec.head_size,
        "bias": "down" in spec.biased,
        "qkv_bias": "q" in spec.biased and "down" not in spec.biased,
        "qk_layernorm": spec.qk_norm,
        "window_size": spec.windows[0] and [spec.windows[0], 0],
    }


def _get_rope_parameters(nemo: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(nemo["rotary_base"])}
    if nemo["rotary_percentage"] != 1 or nemo["normalization"] == "layernorm1p":
        rope["partial_rotary_factor"] = float(nemo["rotary_percentage"])
    if nemo.get("scale_positional_embedding"):
        rope |= {name: float(nemo[nemo_name]) for name, (nemo_name, _) in LLAMA3_KEYS.items()}
        return rope | {"rope_type": "llama3", "original_max_position_embeddings": int(nemo["old_context_len"])}
    factor = nemo.get("seq_len_interpolation_factor")
    return rope | {"rope_type": "linear", "factor": float(factor)} if factor else rope
