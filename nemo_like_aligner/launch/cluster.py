"""This process's rank in a job that torchrun or srun has started, and ports for the job."""

import os
import random
import re
import socket
from contextlib import suppress
from typing import NamedTuple

from nemo_like_aligner.common import UserError

PORTS = range(20000, 32000)  # below Linux's ephemeral ports, one of which gloo could take before it is bound here
PORTS_PER_JOB = 4  # as in examples/slurm/common.sh


class RankInfo(NamedTuple):
    rank: int
    rank_count: int
    local_rank: int
    node_count: int | None  # None if no environment variable has the node count


def get_rank_info() -> RankInfo | None:
    """Returns None if no external launcher has started this process as a rank."""
    env = os.environ
    node_count = int(env.get("GROUP_WORLD_SIZE") or env.get("SLURM_STEP_NUM_NODES", "0")) or None
    if all(name in env for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")):
        return RankInfo(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["LOCAL_RANK"]), node_count)
    if (task_count := int(env.get("SLURM_STEP_NUM_TASKS", "1"))) == 1:
        return None
    port_index = PORTS_PER_JOB * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"]) % PORTS_PER_JOB
    env.setdefault("MASTER_ADDR", "127.0.0.1" if node_count == 1 else get_first_host(env["SLURM_STEP_NODELIST"]))
    env.setdefault("MASTER_PORT", str(PORTS[port_index % len(PORTS)]))
    return RankInfo(int(env["SLURM_PROCID"]), task_count, int(env["SLURM_LOCALID"]), node_count)


def find_free_port() -> int:
    for port in random.SystemRandom().sample(PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise UserError(f"found no free port from {PORTS[0]} to {PORTS[-1]}: set critic.trainer.ppo.port")


def get_first_host(nodelist: str) -> str:
    """gpu[03-05,9],x1 -> gpu03"""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodelist).split(",")[0]
