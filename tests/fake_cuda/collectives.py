"""Runs every process group on gloo, and records which groups asked for it. The others count as NCCL groups."""

import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from tests.fake_cuda.dispatch import state


def patch_collectives():
    init_process_group, new_group, wait = dist.init_process_group, dist.new_group, dist.Work.wait

    def create_group(*args, backend=None, **kwargs):
        group = new_group(*args, backend="gloo", **kwargs)
        if backend == "gloo" and isinstance(group, dist.ProcessGroup):
            state.gloo_groups.add(group.group_name)
        return group

    def wait_for_work(*args):
        with _disable_current_modes():  # gloo copies between its internal buffers here
            return wait(*args)

    def get_object_device(group=None):
        return "cpu" if group and group.group_name in state.gloo_groups else "cuda"

    dist.init_process_group = lambda backend, *args: init_process_group("gloo", *args)
    dist.new_group, dist.Work.wait = create_group, wait_for_work
    dist.distributed_c10d._get_object_coll_device = get_object_device
