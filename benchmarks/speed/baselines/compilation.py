"""torch.compile for a transformers model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel


def compile_layers(model: PreTrainedModel) -> PreTrainedModel:
    """All layers share one graph, which compiles several times faster than a graph of the entire model."""

    def forward(eager: Callable, compiled: Callable, *arguments: Tensor, **options: object) -> Tensor:
        # With a KV cache, each layer would need a separate graph.
        has_cache = any(isinstance(x, Cache) for x in options.values())
        return (eager if has_cache else compiled)(*arguments, **options)

    torch._dynamo.config.recompile_limit = 16
    model.config.use_cache = False  # `generate` uses generation_config instead
    for layer in model.base_model.layers:
        layer.forward = partial(forward, layer.forward, torch.compile(layer.forward, dynamic=True))
    return model
