"""CPU and CUDA kernels behind one interface. `get_kernels` is the only function that selects between them."""

import functools
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from nemo_like_aligner.kernels.cpu import CpuKernels
from nemo_like_aligner.kernels.cuda import CudaKernels
from nemo_like_aligner.kernels.interface import Kernels


@functools.cache
def get_kernels(device_type: str) -> Kernels:
    return CudaKernels() if device_type == "cuda" else CpuKernels()


def fuse[Function: Callable](function: Function) -> Function:
    """Decorates element-wise code, which the device of its first argument may compile into one kernel."""

    def call_fused(first: Tensor, *others: Any) -> Any:
        return get_kernels(first.device.type).compile(function)(first, *others)

    return cast(Function, functools.update_wrapper(call_fused, function))
