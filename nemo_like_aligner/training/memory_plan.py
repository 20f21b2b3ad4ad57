"""Checks whether a job fits in memory, and otherwise finds overrides with which it does."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nemo_like_aligner.distributed.parallel_config import ModelOptions, ParallelConfig
from nemo_like_aligner.engine.memory import GIB, Device, Footprint, Workload, estimate_footprint
from nemo_like_aligner.models.spec import TensorKey

# Python, PyTorch and their libraries: per job, and per rank. On a GPU: CUDA, NCCL and cuBLAS.
RUNTIME_BYTES = {"cpu": (1.05 * GIB, 0.1 * GIB), "cuda": (0, 1.5 * GIB)}
MAX_CACHE_FRACTION = 0.7  # of the memory that the job does not otherwise need
MAX_RANK_COUNT = 1024
GPUS_PER_NODE = 8
LORA_RANK = 32
FOOTPRINT_PARTS = "weights", "frozen_copies", "gradients", "optimizer", "activations"
type Variant = tuple[Role, list[str]]  # a changed role, and the overrides that select it


@dataclass(frozen=True)
class Role:
    name: str
    work: Workload
    prefix: str = ""  # of its config keys
    has_separate_ranks: bool = True  # false for a critic in the actor's processes


@dataclass(frozen=True)
class Plan:
    """For models that share devices. Only the first generates. A node's CPU ranks may share one memory."""

    roles: Sequence[Role]
    device: Device
    node_count: int
    shares_memory: bool

    @property
    def fits(self) -> bool:
        return self._compute_peak(0) <= self.device.memory

    @property
    def cache_bytes(self) -> int:
        """Per rank of the first role: the most that it can use, limited by MAX_CACHE_FRACTION."""
        low, high = 0, max(x.max_cache for x in self._list_stages(self.roles[0]))
        max_peak = self._compute_peak(0) + MAX_CACHE_FRACTION * (self.device.memory - self._compute_peak(0))
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self._compute_peak(middle) <= max_peak else (low, middle - 1)
        return low

    @property
    def peak(self) -> int:
        return self._compute_peak(self.cache_bytes)

    def resolve_offload(self) -> "Plan":
        """Offloading takes seconds in every step, so it is selected only if the job or its cache needs the memory."""
        first, *others = self.roles
        if first.work.offload_optimizer is not None:
            return self
        works = (replace(first.work, offload_optimizer=offload) for offload in (False, self.device.kind == "cuda"))
        resident, offloaded = (replace(self, roles=[replace(first, work=work), *others]) for work in works)
        return resident if resident.fits and resident.cache_bytes >= offloaded.cache_bytes else offloaded

    def apply(self, options: ModelOptions) -> ModelOptions:
        """Returns the first role's `options` with the settings that the plan decides or assumes."""
        plan = self.resolve_offload()
        work = plan.roles[0].work
        options = replace(options, prefix_tokens=work.options.prefix_tokens)
        return replace(options, cache_bytes=plan.cache_bytes, offload_optimizer=bool(work.offload_optimizer))

    def describe(self) -> str:
        lines, cache_bytes = [], self.cache_bytes
        for role in self.roles:
            largest = max(self._list_stages(role), key=lambda x: x.resident + x.get_transient(0))
            sizes = {name.replace("_", " "): getattr(largest, name) for name in FOOTPRINT_PARTS}
            sizes["KV cache"] = largest.clamp_cache(cache_bytes)
            breakdown = ", ".join(f"{name} {size / GIB:.1f}" for name, size in sizes.items() if size)
            setting = f"{role.work.options.layout}, examples of up to {role.work.example_tokens} tokens"
            setting += ", optimizer offloaded while generating" * bool(role.work.offload_optimizer)
            lines.append(f"  {role.name} ({setting}), GiB per rank: {breakdown}")
        status = "fits" if self.fits else "does not fit"
        scope = "for a node's ranks together" if self.shares_memory else "on the device with the highest usage"
        return "\n".join([f"{status}: {self.peak / GIB:.2f} of {self.device.memory / GIB:.1f} GiB {scope}", *lines])

    def get_hint(self) -> str:
        """Lists the smallest change of each kind that fits: another layout, LoRA, and more GPUs."""
        rank_count, prefix = self.roles[0].work.options.layout.rank_count, self.roles[0].prefix
        factors = [2**n for n in range(1, 11) if rank_count * 2**n <= MAX_RANK_COUNT and self.device.kind == "cuda"]
        trains_all_weights = any(role.work.is_trainable and not role.work.adapter_sizes for role in self.roles)
        searches = [([1], False), ([1] * trains_all_weights, True), (factors, False)]
        proposals = (next((keys for plan, keys in self._iterate_variants(*x) if plan.fits), None) for x in searches)
        if lines := [f"  {' '.join(keys)}" for keys in proposals if keys]:
            if prefix and any("trainer.num_nodes" in line for line in lines):
                lines += ["run_ppo uses one node. For more GPUs, run serve_ppo_critic and train_gpt_ppo_actor instead."]
            lines = ["Each of these lines fits:", *lines, f"A lower {prefix}model.encoder_seq_length also helps."]
        else:
            lines = ["No layout fits, even with LoRA: lower model.encoder_seq_length, or add memory."]
        return "\n".join([*lines, "To override the detected memory size, set plan.device_memory_gib."])

    def _list_stages(self, role: Role) -> list[Footprint]:
        return [estimate_footprint(role.work, self.device, stage) for stage in range(role.work.options.layout.pp)]

    def _compute_peak(self, cache_bytes: int) -> int:
        """Roles with separate ranks run concurrently; those in one process alternate."""
        job_bytes, rank_bytes = RUNTIME_BYTES[self.device.kind]
        total = job_bytes if self.shares_memory else 0  # the CPU ranks of all roles are forked from one process
        for roles in [[role] for role in self.roles] if self.roles[-1].has_separate_ranks else [self.roles]:
            by_stage = [
                rank_bytes + sum(x.resident for x in stage) + max(x.get_transient(cache_bytes) for x in stage)
                for stage in zip(*map(self._list_stages, roles), strict=True)
            ]
            local_rank_count = roles[0].work.options.layout.rank_count / self.node_count
            total += sum(by_stage) / len(by_stage) * local_rank_count if self.shares_memory else max(by_stage)
        return int(total)

    def _iterate_variants(self, rank_factors: Sequence[int], lora: bool) -> Iterator[tuple["Plan", list[str]]]:
        for factor, recompute in itertools.product(rank_factors, (False, True)):
            choices = [self._list_layouts(role, factor) for role in self.roles if role.has_separate_ranks]
            for layouts in sorted(itertools.product(*choices), key=lambda x: sum(y.tp * y.pp for y in x)):
                pairs = zip(self.roles, itertools.cycle(layouts))
                variants = (_create_variant(*pair, self.node_count, recompute, lora) for pair in pairs)
                roles, keys = zip(*variants, strict=True)
                yield replace(self, roles=roles), list(itertools.chain(*keys))

    def _list_layouts(self, role: Role, rank_factor: int) -> list[ParallelConfig]:
        """Prefers tensor parallelism, within one node."""
        rank_count = role.work.options.layout.rank_count * rank_factor
        sizes = [size for size in range(rank_count, 0, -1) if rank_count % size == 0]
        node_size = _get_node_size(role.work.options.layout.rank_count // self.node_count, rank_count)
        layouts = (ParallelConfig(rank_count, tp, pp) for tp in sizes if node_size % tp == 0 for pp in sizes)
        return [layout for layout in layouts if not layout.get_validation_error(role.work.model)]


def _get_node_size(current_size: int, rank_count: int) -> int:
    return max(size for size in range(1, max(current_size, GPUS_PER_NODE) + 1) if rank_count % size == 0)


def _create_variant(role: Role, layout: ParallelConfig, node_count: int, recompute: bool, lora: bool) -> Variant:
    work, model, old_layout = role.work, role.work.model, role.work.options.layout
    options = replace(work.options, layout=layout)
    keys = []
    if role.has_separate_ranks and layout.rank_count != old_layout.rank_count:
        node_size = _get_node_size(old_layout.rank_count // node_count, layout.rank_count)
        keys += [f"trainer.num_nodes={layout.rank_count // node_size}", f"trainer.devices={node_size}"]
    if role.has_separate_ranks and layout != old_layout:
        keys += [f"model.tensor_model_parallel_size={layout.tp}", f"model.pipeline_model_parallel_size={layout.pp}"]
    if recompute and work.is_trainable:
        options = replace(options, recompute_method="uniform", recompute_layer_count=1)
        keys += ["model.activations_checkpoint_granularity=full"]
        if work.options.recompute_method == "block" or work.options.recompute_layer_count:
            keys += ["model.activations_checkpoint_method=uniform", "model.activations_checkpoint_num_layers=1"]
    if lora and work.is_trainable and not work.adapter_sizes:
        size = LORA_RANK * (model.hidden_size + (model.head_count + 2 * model.kv_group_count) * model.head_size)
        work = replace(work, adapter_sizes={TensorKey("q", x): size for x in range(model.layer_count)}, frozen_copies=0)
        keys += ["model.peft.peft_scheme=lora"]
    return replace(role, work=replace(work, options=options)), [role.prefix + key for key in keys]
