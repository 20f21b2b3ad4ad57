"""Tags each storage with a device, checks every operator's operands, and records operators for graph replay."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten, TensorBase = torch.ops.aten, torch._C.TensorBase
# UNKNOWN: C++ created it with another tensor's options, which the fake cannot see. Its first use decides.
HOST, DEVICE, UNKNOWN = "cpu", "cuda:0", "unknown"
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNCHRONIZING_OPS = {
    *(aten._local_scalar_dense, aten.equal),
    *(aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive),  # the host needs the result's size
}
state = SimpleNamespace(captured_steps=None, gloo_groups=set(), counts=Counter())


def get_device_tag(tensor):
    return getattr(TensorBase.untyped_storage(tensor), "device_tag", HOST)


def set_device_tag(tensor, tag):
    TensorBase.untyped_storage(tensor).device_tag = tag
    return tensor


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_meta]


def detach_tensors(tree):
    """A graph holds addresses, so it must not see a later `tensor.data = ...`."""
    return tree_map_only(Tensor, TensorBase.detach, tree)


def check_not_capturing(operation):
    if state.captured_steps is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {operation}")


def synchronize(operation="synchronize"):
    check_not_capturing(operation)
    state.counts["synchronizations"] += 1


class StrictMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = list_tensors((args, kwargs))
        tags = _check_devices(op, args, inputs)
        if op.namespace == "c10d" and inputs and "barrier" not in str(op):
            _check_collective(op, args, inputs)
        if DEVICE in tags:
            if any(tensor.numel() and not TensorBase.untyped_storage(tensor).nbytes() for tensor in inputs):
                raise RuntimeError(f"illegal memory access: {op} on a freed storage")
            if _is_synchronizing(op, args, tags):
                synchronize(op)
        result = op(*args, **kwargs)
        _tag_outputs(list_tensors(result), inputs, tags)
        if state.captured_steps is not None and not op.is_view:
            state.captured_steps.append(_create_replay_step(op, *detach_tensors((args, kwargs, result))))
        return result


def _check_devices(op, args, inputs):
    """Returns the tags of the operands that must agree. CUDA accepts host scalars, and host indices."""
    operands = [tensor for tensor in inputs if tensor.ndim or get_device_tag(tensor) == DEVICE]
    if op.overloadpacket in INDEXING_OPS and get_device_tag(args[0]) == DEVICE:
        operands = [args[0], *(values for values in args[2:3] if values.ndim)]
    if op._schema.is_mutable and isinstance(args[0], Tensor):
        operands.append(args[0])
    tags = set(map(get_device_tag, operands)) - {UNKNOWN}
    if len(tags) > 1 and op.overloadpacket not in (aten.copy_, aten.set_):
        raise RuntimeError(f"Expected all tensors to be on the same device: {op} got {[*map(get_device_tag, inputs)]}")
    return tags


def _check_collective(op, args, inputs):
    group = next(dist.ProcessGroup.unbox(arg) for arg in args if isinstance(arg, torch.ScriptObject))
    tags = set(map(get_device_tag, inputs))
    if group.group_name not in state.gloo_groups:
        state.counts["nccl_calls"] += 1
        if HOST in tags:
            raise RuntimeError(f"No backend type associated with device type cpu: {op}")
    elif DEVICE in tags and op.overloadpacket.__name__ in ("send", "recv_"):
        raise RuntimeError(f"gloo cannot send or receive a CUDA tensor: {op}")


def _is_synchronizing(op, args, tags):
    if op.overloadpacket in INDEXING_OPS:
        return any(index.dtype == torch.bool or get_device_tag(index) == HOST for index in list_tensors(args[1]))
    return op.overloadpacket in SYNCHRONIZING_OPS or len(tags) > 1


def _tag_outputs(outputs, inputs, tags):
    if tags:
        tag = DEVICE if DEVICE in tags else HOST
    else:
        tag = HOST if set(map(get_device_tag, inputs)) == {HOST} else UNKNOWN
    for output in outputs:
        is_alias = any(TensorBase.untyped_storage(output) is TensorBase.untyped_storage(tensor) for tensor in inputs)
        if not is_alias or (tags and get_device_tag(output) == UNKNOWN):
            set_device_tag(output, tag)


def _create_replay_step(op, args, kwargs, captured_result):
    def replay_op():
        result = op(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.ScriptObject):
                dist.Work.unbox(leaf).wait()
        for target, source in zip(list_tensors(captured_result), list_tensors(result), strict=True):
            if target.data_ptr() != source.data_ptr():
                target.copy_(source)

    return replay_op


class FakeGraph:
    def replay(self):
        state.counts["graph_replays"] += 1
        with _disable_current_modes(), torch.no_grad():
            for step in self.steps:
                step()


@contextmanager
def capture_graph(graph, *args, **kwargs):
    graph.steps = state.captured_steps = []
    try:
        yield
    finally:
        state.captured_steps = None
