"""A model family outside the package: Arcee's AFM, which is Llama with an ungated squared-ReLU MLP."""

from dataclasses import replace

from transformers import ArceeConfig

from nemo_like_aligner.models import family
from nemo_like_aligner.models.spec import ModelSpec


def parse_config(config: ArceeConfig) -> ModelSpec:
    spec = family.create_rotary_spec(config, config.rms_norm_eps, "relu2")
    return replace(spec, biased=family.get_biased_parts(config))


family.register_family("arcee", family.ModelFamily(parse_config, {**family.LLAMA_VALUES, "hidden_act": ("relu2",)}))
