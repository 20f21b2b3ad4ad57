"""Every patch of megatron-core and PyTorch. Importing this module does not import megatron-core."""

import functools
import io
import logging
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Patch = tuple[Any, str, Any]  # owner, attribute name, replacement
# The modules of megatron.core that call CUDA on our code paths.
CUDA_CALLERS = """distributed.distributed_data_parallel distributed.param_and_grad_buffer optimizer.clip_grads
    optimizer.distrib_optimizer optimizer.optimizer parallel_state pipeline_parallel.p2p_communication
    pipeline_parallel.schedules tensor_parallel.layers tensor_parallel.mappings tensor_parallel.random
    tensor_parallel.utils utils"""
# On a CPU, the model sets `wgrad_gemm_accum_fp32`: Apex's kernel that adds directly into the gradient buffer.
apex_substitute = SimpleNamespace()


def hide_cuda_extensions() -> None:
    """Must precede megatron-core's import. Without a driver, these imports raise errors that it does not catch."""
    if not torch.cuda.device_count():
        for name in ("transformer_engine", "apex"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # its import warns that there is no GPU


def _load_from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)


def restore_tensor_unpickling() -> None:
    """megatron-core's import replaces this hook with a weights_only load, with which PyTorch 2.16 unpickles no tensor.

    Ranks exchange pickled tensors; no file is loaded through the hook. Pickles refer to it by PyTorch's name.
    """
    _load_from_bytes.__module__, torch.storage._load_from_bytes = "torch.storage", _load_from_bytes


def redirect_megatron_to_cpu() -> AbstractContextManager:
    """Changes only megatron-core's modules, so that user code sees an unmodified PyTorch, in every thread."""
    return _apply_patches(_list_cpu_patches())


def report_cuda_types(parameters: Iterable[Tensor]) -> AbstractContextManager:
    """The constructor of the distributed optimizer compares `parameter.type()` with CUDA type names."""
    names = {torch.float32: "torch.cuda.FloatTensor", torch.bfloat16: "torch.cuda.BFloat16Tensor"}
    return _apply_patches([(x, "type", functools.partial(names.get, x.dtype)) for x in parameters])


def use_pytorch_optimizer() -> AbstractContextManager:
    """megatron-core selects its Adam and gradient norm at import, for any device, and has no option for them."""
    optimizer, clip_grads, utils = map(_resolve, ("optimizer", "optimizer.clip_grads", "utils"))
    applier = clip_grads, "multi_tensor_applier", utils.local_multi_tensor_applier
    norm = clip_grads, "l2_norm_impl", utils.local_multi_tensor_l2_norm
    return _apply_patches([(optimizer, "USING_PYTORCH_OPTIMIZER", True), applier, norm])


def skip_buffer_synchronization(ddp: Any) -> None:
    """With DP 1, DDP would copy both buffers onto themselves, under gloo through a temporary of the same size."""
    ddp.finish_grad_sync = ddp._start_bucket_group_param_sync = _do_nothing


@functools.cache
def _list_cpu_patches() -> list[Patch]:
    def get_rng_state(*args: Any, **kwargs: Any) -> Tensor:
        return torch.get_rng_state()

    cuda = _create_proxy(
        torch.cuda,
        current_device=lambda: "cpu",
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=get_rng_state,
        **dict.fromkeys(["synchronize", "empty_cache", "current_stream"], _do_nothing),
    )
    proxy = _create_proxy(torch, cuda=cuda, zeros=_wrap_factory(torch.zeros), tensor=_wrap_factory(torch.tensor))
    layers, random = _resolve("tensor_parallel.layers"), _resolve("tensor_parallel.random")
    language_module = _resolve("models.common.language_module.language_module").LanguageModule
    return [
        *((_resolve(name), "torch", proxy) for name in CUDA_CALLERS.split()),
        (random, "_get_cuda_rng_state", get_rng_state),
        (random, "_set_cuda_rng_state", lambda state, *args, **kwargs: torch.set_rng_state(state)),
        # Skips a `.cuda()` and an all-reduce of the initial tied embedding, which both stages load from the checkpoint.
        (language_module, "_is_in_embd_group", lambda self: False),
        (layers, "_grad_accum_fusion_available", True),
        (layers, "fused_weight_gradient_mlp_cuda", apex_substitute),
        (_resolve("distributed.param_and_grad_buffer"), "dist_reduce_scatter_func", _reduce_scatter_in_place),
        # If Transformer Engine is importable, megatron-core's native modules call its CUDA helpers too.
        (layers, "HAVE_TE", False),
        (_resolve("transformer.transformer_block"), "get_cpu_offload_context", None),
    ]


@contextmanager
def _apply_patches(patches: Iterable[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, replacement)
        yield


@functools.cache
def _resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"megatron.core.{name}:")


def _create_proxy(module: ModuleType, **overrides: Any) -> ModuleType:
    proxy = ModuleType(module.__name__)
    vars(proxy).update(vars(module) | overrides, __getattr__=functools.partial(getattr, module))
    return proxy


def _wrap_factory(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, device=None, **kwargs: factory(*args, device="cpu" if device == "cuda" else device, **kwargs)


def _reduce_scatter_in_place(shard: Tensor, buffer: Tensor, *, op: Any, group: Any, async_op: bool) -> None:
    """gloo's reduce-scatter also sums the full `buffer`, but in a copy. `shard` is a view of `buffer`."""
    group.allreduce(buffer, op).wait()  # dist.all_reduce would be deferred by the coalescing manager, and copy too


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
