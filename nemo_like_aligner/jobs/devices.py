"""Assigns devices to the ranks of a job."""

from collections.abc import Sequence

from nemo_like_aligner.common import UserError
from nemo_like_aligner.jobs.config import ModelJobConfig
from nemo_like_aligner.launch import cluster
from nemo_like_aligner.launch.processes import get_gpu_count
from nemo_like_aligner.launch.rank import Job


def create_job(name: str, config: ModelJobConfig, gpus: Sequence[int] | None = None) -> Job:
    """By default it runs on all GPUs, or on as many CPU processes as the layout needs."""
    trainer, node_count = config.trainer, config.trainer.num_nodes
    gpus = range(get_gpu_count(trainer.accelerator)) if gpus is None else gpus
    count = trainer.devices or len(gpus) or config.model.model_parallel_size
    if rank_info := cluster.get_rank_info():
        node_count = rank_info.node_count or node_count
        if trainer.devices and trainer.devices * node_count != rank_info.rank_count:
            cause = f"trainer.devices={trainer.devices}, but the job has {rank_info.rank_count} ranks on {node_count}"
            raise UserError(f"{cause} node(s): start one for each device, with --ntasks-per-node or --nproc-per-node")
        count = len(gpus) or -(-rank_info.rank_count // node_count)  # the local rank selects a GPU
    elif gpus and count > len(gpus):
        raise UserError(f"trainer.devices={count}, but there are {len(gpus)} GPUs")
    devices = [f"cuda:{gpu}" for gpu in gpus[:count]] if gpus else ["cpu"] * count
    function, config = f"{__package__}.{config.FUNCTION}", config.replace_values({"trainer.num_nodes": node_count})
    return Job(name, function, config, devices, node_count, collective_timeout_s=trainer.collective_timeout_s)


def divide_gpus(total: int, actor: tuple[int | None, int], critic: tuple[int | None, int]) -> tuple[range, range]:
    """Each role is (requested devices, TP x PP). By default the critic gets up to half, and the actor the rest."""
    (actor_count, actor_unit), (critic_count, critic_unit) = actor, critic
    if total == 1 and (actor_count or actor_unit) == (critic_count or critic_unit) == 1:
        return range(1), range(1)
    if critic_count is None:
        available = total - actor_count if actor_count else min(total // 2, total - actor_unit)
        critic_count = max(1, available // critic_unit) * critic_unit
    if actor_count is None:
        actor_count = max(1, (total - critic_count) // actor_unit) * actor_unit
    if actor_count + critic_count > total:
        hint = "lower their TP, PP or trainer.devices, or share the GPUs with actor.remote_critic_rm.in_process=true"
        raise UserError(f"the actor needs {actor_count} GPUs and the critic {critic_count}, of {total}: {hint}")
    return range(actor_count), range(actor_count, actor_count + critic_count)
