"""Selects the libraries of the layers and the optimizer: Transformer Engine and Apex if usable, otherwise PyTorch."""

from dataclasses import dataclass

import torch
from megatron.core import optimizer
from megatron.core.extensions import transformer_engine
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.tensor_parallel import layers

from nemo_like_aligner.engine.layers import Linear, Norm
from nemo_like_aligner.kernels import get_kernels

PYTORCH, TRANSFORMER_ENGINE, APEX = "PyTorch", "Transformer Engine", "Apex"


@dataclass(frozen=True)
class ModuleClasses:
    """The classes of both backends take the same arguments, and have the same parameter names and shapes."""

    column: type
    row: type
    norm: type


@dataclass(frozen=True)
class Backends:
    layers: str = PYTORCH
    adam: str = PYTORCH  # also computes the gradient norm
    fused_accumulation: bool = False  # a weight's gradient is added directly to the gradient buffer

    def __str__(self) -> str:
        return f"{self.layers} layers, {self.adam} Adam" + ", fused gradient accumulation" * self.fused_accumulation

    def get_module_classes(self) -> ModuleClasses:
        column, row, norm = layers.ColumnParallelLinear, layers.RowParallelLinear, Norm
        if self.layers == TRANSFORMER_ENGINE:
            specs = TESpecProvider()  # its fused norm and linear layer would hide the input of a LoRA adapter
            column, row, norm = specs.column_parallel_linear(), specs.row_parallel_linear(), specs.layer_norm()
        column, row = (type(base.__name__, (Linear, base), {}) for base in (column, row))
        return ModuleClasses(column, row, norm)


def select_backends(device: torch.device, use_extensions: bool = True) -> Backends:
    """Selects among the libraries that megatron-core imported. `use_extensions` is model.transformer_engine."""
    if not (use_extensions and get_kernels(device.type).supports_cuda_extensions):
        return Backends()
    adam_package = optimizer.Adam.__module__.partition(".")[0]
    return Backends(
        layers=TRANSFORMER_ENGINE if transformer_engine.HAVE_TE else PYTORCH,
        adam={"transformer_engine": TRANSFORMER_ENGINE, "apex": APEX}.get(adam_package, PYTORCH),
        # Transformer Engine has such a kernel too, but GPTModel's output layer requires Apex's.
        fused_accumulation=layers._grad_accum_fusion_available,
    )
