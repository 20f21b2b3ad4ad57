"""GPT-2: learned positions, LayerNorm, and transposed linear weights."""

from transformers import GPT2Config

from nemo_like_aligner.models.family import ModelFamily, SupportedValues, register_family
from nemo_like_aligner.models.spec import ATTENTION, MLP, ActivationName, ModelSpec
from nemo_like_aligner.models.weight_map import WeightMap

TENSOR_NAMES = {
    "transformer.wte.{kind}": "embedding",
    "transformer.wpe.{kind}": "positions",
    "transformer.h.{layer}.ln_1.{kind}": "attention_norm",
    "transformer.h.{layer}.attn.c_attn.{kind}": "q k v",
    "transformer.h.{layer}.attn.c_proj.{kind}": "o",
    "transformer.h.{layer}.ln_2.{kind}": "mlp_norm",
    "transformer.h.{layer}.mlp.c_fc.{kind}": "up",
    "transformer.h.{layer}.mlp.c_proj.{kind}": "down",
    "transformer.ln_f.{kind}": "final_norm",
    "lm_head.{kind}": "output",
    "score.{kind}": "head",
}
ACTIVATIONS: dict[str, ActivationName] = {"gelu": "gelu", "relu": "relu"}
ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
SUPPORTED_VALUES: SupportedValues = {
    "activation_function": ACTIVATIONS,
    "scale_attn_weights": (True,),
    **dict.fromkeys(["scale_attn_by_inverse_layer_idx", "add_cross_attention"], (False,)),
}


def parse_config(config: GPT2Config) -> ModelSpec:
    return ModelSpec(
        layer_count=config.n_layer,
        hidden_size=config.n_embd,
        ffn_size=config.n_inner or 4 * config.n_embd,
        head_count=config.n_head,
        kv_group_count=config.n_head,
        head_size=config.n_embd // config.n_head,
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        norm_eps=config.layer_norm_epsilon,
        tied_embeddings=config.tie_word_embeddings,
        rope=None,
        windows=(None,) * config.n_layer,
        activation=ACTIVATIONS[config.activation_function],
        norm="layer",
        biased=(*ATTENTION, *MLP),
    )


WEIGHT_MAP = WeightMap(TENSOR_NAMES, transposed=True)
register_family("gpt2", ModelFamily(parse_config, SUPPORTED_VALUES, WEIGHT_MAP, "transformer.", "LMHeadModel"))
