"""Makes tensor attributes, factories and transfers follow the storage's device tag."""

import functools

import torch
from torch import Tensor

from tests.fake_cuda.dispatch import (
    DEVICE,
    HOST,
    UNKNOWN,
    TensorBase,
    check_not_capturing,
    get_device_tag,
    set_device_tag,
    state,
    synchronize,
)

DATA_FACTORIES = ("tensor", "as_tensor")
SHAPE_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "randperm", "eye")
LIKE_FACTORIES = ("empty_like", "zeros_like", "ones_like", "full_like")


def patch_tensors():
    with torch.device("cpu"):  # its first use lists the factories, and must list the real ones
        torch.empty(0)
    Tensor.device = property(_get_device)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.to, Tensor.type = _convert_tensor, _get_type
    Tensor.cpu = lambda tensor: _convert_tensor(tensor, "cpu")
    Tensor.cuda = lambda tensor, *args, **kwargs: _convert_tensor(tensor, "cuda")
    Tensor.pin_memory = _pin_memory
    Tensor.numpy, Tensor.tolist = _convert_to_numpy, _convert_to_list
    Tensor.new_tensor = _wrap_factory(TensorBase.new_tensor, inherits_device=True)
    for name in (*DATA_FACTORIES, *SHAPE_FACTORIES, *LIKE_FACTORIES):
        setattr(torch, name, _wrap_factory(getattr(torch, name), name in ("as_tensor", *LIKE_FACTORIES)))
    reduce_tensor = Tensor.__reduce_ex__

    def reduce_host_tensor(tensor, protocol):
        assert not tensor.is_cuda, "a pickled CUDA tensor would be loaded on the sender's GPU"
        return reduce_tensor(tensor, protocol)

    Tensor.__reduce_ex__ = reduce_host_tensor


def _get_device(tensor):
    if not tensor.is_meta and get_device_tag(tensor) == DEVICE:
        return torch.device(DEVICE)
    return TensorBase.device.__get__(tensor)


def _get_type(tensor, *args):
    result = TensorBase.type(tensor, *args)
    return result.replace("torch.", "torch.cuda.") if not args and tensor.is_cuda else result


def _parse_device(device):
    return DEVICE if isinstance(device, int) or str(device).startswith("cuda") else HOST


def _pin_memory(tensor):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    TensorBase.untyped_storage(pinned).pinned = True
    return pinned


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, tag, is_asynchronous):
        (check_not_capturing if is_asynchronous else synchronize)("a copy between host and device")
        state.counts[f"bytes_to_{tag}"] += tensor.nbytes
        ctx.source_tag = get_device_tag(tensor)
        return set_device_tag(tensor.clone(), tag)

    @staticmethod
    def backward(ctx, gradient):
        return set_device_tag(gradient.clone(), ctx.source_tag), None, None


def _convert_tensor(tensor, *args, device=None, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and not isinstance(args[0], torch.dtype):
        device, *args = args
    if str(device) == "meta" or tensor.is_meta:
        return TensorBase.to(tensor, device, *args, **kwargs)
    converted = TensorBase.to(tensor, "cpu", *args, **kwargs)
    if device is None or _parse_device(device) == get_device_tag(tensor):
        return converted
    is_pageable = not converted.is_cuda and not hasattr(TensorBase.untyped_storage(converted), "pinned")
    return Transfer.apply(converted, _parse_device(device), kwargs.get("non_blocking", False) and not is_pageable)


def _convert_to_numpy(tensor, **kwargs):
    if tensor.is_cuda:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return TensorBase.numpy(tensor, **kwargs)


def _convert_to_list(tensor):
    if tensor.is_cuda:
        synchronize("tolist")
    return TensorBase.tolist(tensor)


def _wrap_factory(factory, inherits_device):
    @functools.wraps(factory)
    def create_tensor(*args, device=None, pin_memory=False, **kwargs):
        if str(device) == "meta":
            return factory(*args, device=device, **kwargs)
        inherited = device is None and inherits_device and args and isinstance(args[0], Tensor)
        tag = get_device_tag(args[0]) if inherited else _parse_device(device)
        if factory.__name__ in (*DATA_FACTORIES, "new_tensor"):
            if isinstance(args[-1], Tensor):
                return _convert_tensor(factory(*args, **kwargs), HOST if tag == UNKNOWN else tag)
            if tag == DEVICE:
                synchronize("a copy from pageable memory")
        tensor = factory(*args, **kwargs)
        return tensor if tensor.is_meta else set_device_tag(tensor, tag)

    return create_tensor
