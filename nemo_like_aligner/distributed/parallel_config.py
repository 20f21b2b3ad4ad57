"""The parallel layout of a model with its validation, and the engine's options."""

import itertools
from dataclasses import dataclass

import torch

from nemo_like_aligner.common import UserError
from nemo_like_aligner.models.spec import ModelSpec


@dataclass(frozen=True)
class ParallelConfig:
    rank_count: int
    tp: int = 1
    pp: int = 1

    @property
    def dp(self) -> int:
        return self.rank_count // (self.tp * self.pp)

    def __str__(self) -> str:
        return f"TP {self.tp} x PP {self.pp} x DP {self.dp}"

    def get_stage_layers(self, layer_count: int) -> list[range]:
        """Remainder layers go to the earlier stages, since the last also computes the logits."""
        counts = [layer_count // self.pp + (stage < layer_count % self.pp) for stage in range(self.pp)]
        return [range(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]

    def get_validation_error(self, model: ModelSpec) -> str | None:
        if model.kv_group_count % self.tp:
            return f"TP {self.tp} does not divide the model's {model.kv_group_count} KV groups"
        if model.ffn_size % self.tp:
            return f"TP {self.tp} does not divide the model's feed-forward size {model.ffn_size}"
        if self.pp > model.layer_count:
            return f"PP {self.pp} is more than the model's {model.layer_count} layers"
        if self.rank_count % (self.tp * self.pp):
            return f"TP {self.tp} x PP {self.pp} needs a multiple of {self.tp * self.pp} devices, not {self.rank_count}"
        return None

    def validate(self, model: ModelSpec) -> None:
        if error := self.get_validation_error(model):
            sizes = [size for size in range(1, self.rank_count + 1) if self.rank_count % size == 0]
            layouts = [ParallelConfig(self.rank_count, tp, pp) for tp in sizes for pp in sizes]
            valid = ", ".join(str(layout) for layout in layouts if not layout.get_validation_error(model))
            tp_layouts = (ParallelConfig(tp, tp) for tp in range(1, model.kv_group_count + 1))
            tp_sizes = [layout.tp for layout in tp_layouts if not layout.get_validation_error(model)]
            raise UserError(
                f"{error}. Layouts that work on {self.rank_count} device(s): {valid}. With other device counts, "
                f"TP can be any of {tp_sizes} and PP up to {model.layer_count}. The keys are "
                "model.tensor_model_parallel_size, model.pipeline_model_parallel_size and trainer.devices."
            )


@dataclass(frozen=True)
class ModelOptions:
    layout: ParallelConfig
    dtype: torch.dtype = torch.float32
    sequence_parallel: bool = False
    transformer_engine: bool = True  # on a GPU, use its modules and Apex's if they are installed
    cuda_graphs: bool = True  # for decode steps
    recompute_method: str | None = None  # "uniform" or "block"; None keeps all activations
    recompute_layer_count: int | None = None  # None: one at a time ("uniform"), or all ("block")
    micro_batch_size: int | None = None  # the maximum examples in a micro-batch, in addition to the token budget
    forward_micro_batch_size: int | None = None
    prefix_tokens: int = 0  # extra tokens that a micro-batch may hold to avoid recomputing a shared prefix
    cache_bytes: int | None = None  # for the KV cache, if a memory plan has set it
    offload_optimizer: bool = False  # during generation, if a memory plan has set it
    equalize_micro_batches: bool = False  # all data-parallel ranks run the same number of micro-batches
