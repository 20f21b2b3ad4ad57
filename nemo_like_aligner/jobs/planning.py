"""The memory plan of a job: checked before its weights load, or printed with plan.only."""

import logging
from dataclasses import dataclass, replace

import torch

from nemo_like_aligner.common import UserError
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.distributed.parallel_config import ParallelConfig
from nemo_like_aligner.engine import memory
from nemo_like_aligner.engine.memory import GIB, Device, Workload
from nemo_like_aligner.jobs.config import DEFAULT_CONTEXT_CAP, ActorCriticJobConfig, ModelJobConfig, RunPPOConfig
from nemo_like_aligner.jobs.model_setup import ModelSetup, prepare_model
from nemo_like_aligner.jobs.run_ppo import link_roles
from nemo_like_aligner.launch.processes import get_gpu_count
from nemo_like_aligner.training.memory_plan import Plan, Role

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataLengths:
    max_example_tokens: int
    mean_example_tokens: float
    shared_prefix_tokens: int = 0  # the longest prefix that several samples have in common


def check_memory_plan(
    setup: ModelSetup, distributed: DistributedContext, lengths: DataLengths | None = None
) -> ModelSetup:
    """Raise if the job does not fit. Otherwise add the plan's decisions, such as the KV cache size, to the options."""
    setup = replace(setup, options=replace(setup.options, prefix_tokens=lengths.shared_prefix_tokens if lengths else 0))

    def create_checked_plan() -> Plan:
        plan = _create_plan(setup, memory.describe_device(distributed.device), lengths)
        _require_fit(plan)
        log.info("the memory plan %s", plan.describe())
        return plan

    return replace(setup, options=distributed.run_on_rank_zero(lambda: create_checked_plan().apply(setup.options)))


def fit_context_length(setup: ModelSetup, distributed: DistributedContext) -> ModelSetup:
    """Halve the checkpoint's context length until the plan fits, so that no accepted request runs out of memory."""

    def apply_cap(cap: int) -> ModelSetup:
        return replace(setup, config=setup.config.model_copy(update={"context_cap": cap}))

    def find_cap() -> int:
        cap, device = setup.checkpoint.spec.max_positions, memory.describe_device(distributed.device)
        while cap > DEFAULT_CONTEXT_CAP and not _create_plan(apply_cap(cap), device, None).fits:
            cap //= 2
        return max(cap, DEFAULT_CONTEXT_CAP)

    return apply_cap(setup.config.context_cap or distributed.run_on_rank_zero(find_cap))


def print_plan(config: ModelJobConfig | RunPPOConfig) -> None:
    """Needs no ranks, data or weights, and with plan.device_memory_gib no GPU."""
    if isinstance(config, RunPPOConfig):
        actor, _ = link_roles(config)
        roles: list[ModelJobConfig] = [actor] if _includes_critic(actor) else [actor, actor.critic]
    else:
        roles = [config]
    plans = []
    for role in roles:
        if role.plan.device_memory_gib and role.trainer.accelerator != "cpu":
            device = Device("cuda", 0)
        else:
            device_name = "cuda:0" if get_gpu_count(role.trainer.accelerator) else "cpu"
            device = memory.describe_device(torch.device(device_name))
        plans.append(_create_plan(_prepare_without_ranks(role, device), device, None))
        if plans[-1].fits:
            print(f"The job {plans[-1].describe()}")
    _require_fit(*plans)


def _require_fit(*plans: Plan) -> None:
    if failures := [f"the job {plan.describe()}\n{plan.get_hint()}" for plan in plans if not plan.fits]:
        raise UserError("\n".join(failures))


def _includes_critic(config: ActorCriticJobConfig) -> bool:
    return config.remote.in_process or config.shares_critic_memory


def _create_plan(setup: ModelSetup, device: Device, lengths: DataLengths | None) -> Plan:
    config = setup.config
    roles = [Role(setup.requirements.role, _create_workload(setup, lengths), config.key_prefix)]
    if isinstance(config, ActorCriticJobConfig) and _includes_critic(config):
        layout = setup.options.layout if config.remote.in_process else None
        critic = _prepare_without_ranks(config.critic, device, layout)
        roles.append(Role("critic", _create_workload(critic, lengths), "critic.", not layout))
    if gib := config.plan.device_memory_gib:
        device = replace(device, memory=int(gib * GIB))
    return Plan(roles, device, config.trainer.num_nodes, device.kind == "cpu" and not gib).resolve_offload()


def _prepare_without_ranks(config: ModelJobConfig, device: Device, layout: ParallelConfig | None = None) -> ModelSetup:
    gpu_count = torch.cuda.device_count() if device.kind == "cuda" and not config.plan.device_memory_gib else 0
    node_count = config.trainer.num_nodes
    ranks_per_node = config.trainer.devices or gpu_count or -(-config.model.model_parallel_size // node_count)
    return prepare_model(config, node_count * ranks_per_node, device.kind, layout)


def _create_workload(setup: ModelSetup, lengths: DataLengths | None) -> Workload:
    """Without `lengths`, every row has the maximum length."""
    required, lora, generation = setup.requirements, setup.lora, setup.requirements.generation
    context_length = setup.get_context_length(required.max_row_tokens)
    lengths = lengths or DataLengths(tokens := context_length * required.rows_per_example, tokens)
    return Workload(
        setup.checkpoint.spec,
        setup.options,
        example_tokens=lengths.max_example_tokens,
        batch_tokens=int(required.batch_size * lengths.mean_example_tokens),
        has_output_layer=not required.has_value_head,
        is_trainable=required.is_trainable,
        adapter_sizes={key: tensor.numel() for key, tensor in lora.adapter.get_tensors().items()} if lora else {},
        frozen_copies=required.uses_snapshot + (required.uses_reference and not lora),
        sample_count=required.sample_count,
        new_tokens=(generation and generation.max_length) or context_length,
        stored_in_16_bits="16" in str(setup.checkpoint.config.dtype),
        max_running=generation.max_running if generation else None,
        offload_optimizer=required.offload_optimizer,
    )
