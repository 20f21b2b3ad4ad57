"""Llama (also SmolLM2), and the families that differ from it in a few options."""

from transformers import LlamaConfig, MistralConfig, NemotronConfig, Qwen2Config, Qwen3Config

from nemo_like_aligner.models import family
from nemo_like_aligner.models.family import LLAMA_VALUES, ROPE_VALUES, ModelFamily, create_rotary_spec, register_family
from nemo_like_aligner.models.spec import ATTENTION, ModelSpec


def parse_llama(config: LlamaConfig) -> ModelSpec:
    return create_rotary_spec(config, config.rms_norm_eps, biased=family.get_biased_parts(config))


def parse_mistral(config: MistralConfig) -> ModelSpec:
    return create_rotary_spec(config, config.rms_norm_eps, windows=(config.sliding_window,) * config.num_hidden_layers)


def parse_nemotron(config: NemotronConfig) -> ModelSpec:
    return create_rotary_spec(config, config.norm_eps, "relu2", norm="layer_1p", biased=family.get_biased_parts(config))


def parse_qwen2(config: Qwen2Config) -> ModelSpec:
    windows = family.get_layer_windows(config)
    return create_rotary_spec(config, config.rms_norm_eps, windows=windows, biased=("q", "k", "v"))


def parse_qwen3(config: Qwen3Config) -> ModelSpec:
    windows, biased = family.get_layer_windows(config), ATTENTION if config.attention_bias else ()
    return create_rotary_spec(config, config.rms_norm_eps, windows=windows, biased=biased, qk_norm=True)


register_family("llama", ModelFamily(parse_llama, LLAMA_VALUES))
register_family("mistral", ModelFamily(parse_mistral, {**LLAMA_VALUES, "layer_types": (None,)}))
register_family("nemotron", ModelFamily(parse_nemotron, {"hidden_act": ("relu2",), **ROPE_VALUES}))
register_family("qwen2", ModelFamily(parse_qwen2, LLAMA_VALUES))
register_family("qwen3", ModelFamily(parse_qwen3, LLAMA_VALUES))
