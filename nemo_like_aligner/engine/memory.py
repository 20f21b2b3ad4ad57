"""The memory of a rank's device, and an estimate of the bytes that a model takes on it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from nemo_like_aligner.checkpoints.tensor_files import SHARD_BYTES
from nemo_like_aligner.distributed.parallel_config import ModelOptions
from nemo_like_aligner.engine.packing import PackBudget
from nemo_like_aligner.kernels import get_kernels
from nemo_like_aligner.kernels.cpu import should_reorder_weights
from nemo_like_aligner.kernels.kv_cache import PAGE_TOKENS, count_pages
from nemo_like_aligner.kernels.tiled_attention import MAX_SAVED_KEYS
from nemo_like_aligner.models.spec import ATTENTION, MLP, VOCABULARY_PARTS, ModelSpec, TensorKey

GIB = 2**30
CPU_ACTIVATION_BYTES = 0.55 * GIB
GPU_ACTIVATION_FRACTION = 0.15
MIN_PACK_TOKENS = 512  # smaller matmuls are inefficient
MAX_PACK_TOKENS = 16384
ALLOCATOR_OVERHEAD = 1.1  # reserved bytes per allocated byte of activations


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu" or "cuda"
    memory: int


@dataclass(frozen=True)
class Workload:
    model: ModelSpec
    options: ModelOptions
    example_tokens: int  # in the largest group of rows that must be in one micro-batch
    batch_tokens: int  # in one call
    has_output_layer: bool = True
    is_trainable: bool = False
    adapter_sizes: dict[TensorKey, int] = field(default_factory=dict)  # the element counts of LoRA's tensors
    frozen_copies: int = 0
    sample_count: int = 0  # generated in one call, with up to `example_tokens` each
    new_tokens: int = 0  # per sample
    max_running: int | None = None
    stored_in_16_bits: bool = False
    offload_optimizer: bool | None = False  # None: the plan decides


@dataclass(frozen=True)
class Footprint:
    weights: int
    frozen_copies: int
    gradients: int
    optimizer: int
    activations: int
    saving: int
    generation: int  # excludes the cache; negative if offloading frees more
    min_cache: int  # for one sample
    max_cache: int  # for the largest decode batch

    @property
    def resident(self) -> int:
        return self.weights + self.frozen_copies + self.gradients + self.optimizer

    def clamp_cache(self, cache_bytes: int) -> int:
        return min(max(cache_bytes, self.min_cache), self.max_cache)

    def get_transient(self, cache_bytes: int) -> int:
        """The phases alternate: see `DistributedContext.set_cache_owner`."""
        return max(self.activations, self.saving, self.generation + self.clamp_cache(cache_bytes))


def compute_pack_budget(model: ModelSpec, options: ModelOptions, device: Device, token_count: int) -> PackBudget:
    """A micro-batch fits the activation budget, and is small enough that `token_count` fills every pipeline stage."""
    layout = options.layout
    # The first stage holds one micro-batch for every stage, so a token costs the activations of all layers.
    per_layer = 4 * model.hidden_size + 3 * (model.ffn_size + model.head_count * model.head_size) // layout.tp
    # Rounded down to 4 GiB, so that GPUs of one type agree: all ranks must plan the same packs.
    budget = CPU_ACTIVATION_BYTES if device.kind == "cpu" else GPU_ACTIVATION_FRACTION * (device.memory >> 32 << 32)
    pipeline_limit = MAX_PACK_TOKENS if layout.pp == 1 else token_count // (2 * layout.pp)
    memory_limit = int(budget / (model.layer_count * per_layer * options.dtype.itemsize))
    max_tokens = max(MIN_PACK_TOKENS, min(memory_limit, pipeline_limit, MAX_PACK_TOKENS))
    shared_token_cost = 2 * model.kv_group_count * model.head_size // layout.tp / per_layer
    return PackBudget(max_tokens, options.prefix_tokens, shared_token_cost)


def compute_page_bytes(model: ModelSpec, options: ModelOptions, layer_count: int) -> int:
    group_count = model.kv_group_count // options.layout.tp
    return 2 * layer_count * group_count * PAGE_TOKENS * model.head_size * options.dtype.itemsize


def estimate_footprint(work: Workload, device: Device, stage: int) -> Footprint:
    model, layout, itemsize = work.model, work.options.layout, work.options.dtype.itemsize
    layers, on_cpu = layout.get_stage_layers(model.layer_count)[stage], device.kind == "cpu"
    counts, is_last = _count_parameters(work, stage), stage == layout.pp - 1
    adapter_count = sum(size for key, size in work.adapter_sizes.items() if key.layer in layers) // layout.tp
    tunable_count = adapter_count if work.adapter_sizes else counts.total()
    trained_count = tunable_count * work.is_trainable
    gradients = 4 * trained_count
    optimizer = (8 if itemsize == 4 else 12) * trained_count // layout.dp  # fp32 weights need no master copy

    running = min(-(-work.sample_count // layout.dp), work.max_running or get_kernels(device.kind).max_running)
    min_cache = count_pages(work.example_tokens) * compute_page_bytes(model, work.options, len(layers)) * (running > 0)
    generation = _estimate_activations(work, device, stage, train=False) + 16 * running * model.vocab_size * is_last
    linear_count = counts["layers"] + model.vocab_size * model.hidden_size // layout.tp * is_last
    is_frozen = bool(work.adapter_sizes) or not work.is_trainable
    fp16_copy = 2 * linear_count * (on_cpu and itemsize == 4 and running > 0 and is_frozen and work.stored_in_16_bits)
    if on_cpu and not fp16_copy:  # see `DecodeWeights`
        generation += itemsize * linear_count * should_reorder_weights(work.options.dtype, work.new_tokens, running)
    elif not on_cpu and work.offload_optimizer:
        generation -= gradients + optimizer
    has_vocabulary = stage == 0 or (is_last and work.has_output_layer and not model.tied_embeddings)
    max_rows = 0 if work.adapter_sizes else max(model.vocab_size * has_vocabulary, 2 * model.ffn_size)
    saving = 4 * max_rows * model.hidden_size * min(layout.tp, 2)  # the largest tensor, in fp32
    saving += on_cpu * min(SHARD_BYTES, 12 * trained_count // layout.dp)
    return Footprint(
        weights=itemsize * (counts.total() + adapter_count),
        frozen_copies=itemsize * work.frozen_copies * tunable_count + fp16_copy,
        gradients=gradients,
        optimizer=optimizer,
        activations=_estimate_activations(work, device, stage, train=work.is_trainable),
        saving=saving * work.is_trainable,
        generation=generation * (running > 0),
        min_cache=min_cache,
        max_cache=min_cache * running,
    )


def _count_parameters(work: Workload, stage: int) -> Counter[str]:
    model, layout = work.model, work.options.layout
    is_first, is_last = stage == 0, stage == layout.pp - 1
    layers, counts = layout.get_stage_layers(model.layer_count)[stage], Counter[str]()
    for key, shape in model.get_shapes(with_output=False).items():
        is_local = key.layer in layers if key.layer is not None else is_last if key.part == "final_norm" else is_first
        shard_count = layout.tp if key.part in (*ATTENTION, *MLP, *VOCABULARY_PARTS) else 1
        counts["other" if key.layer is None else "layers"] += is_local * math.prod(shape) // shard_count
    if is_last and work.has_output_layer and not (is_first and model.tied_embeddings):
        counts["other"] += model.vocab_size * model.hidden_size // layout.tp
    return counts


def _estimate_activations(work: Workload, device: Device, stage: int, *, train: bool) -> int:
    model, options, layout, kernels = work.model, work.options, work.options.layout, get_kernels(device.kind)
    total = max(work.batch_tokens // layout.dp, work.example_tokens)
    max_examples = (options.micro_batch_size if train else options.forward_micro_batch_size) or total
    max_tokens = compute_pack_budget(model, options, device, total).max_tokens + options.prefix_tokens
    token_count = max(min(max_tokens, total, max_examples * work.example_tokens), work.example_tokens)

    hidden = model.hidden_size // (layout.tp if options.sequence_parallel else 1)
    ffn, queries = model.ffn_size // layout.tp, model.head_count * model.head_size // layout.tp
    keys = model.kv_group_count * model.head_size // layout.tp
    # Elements that a layer saves for the backward pass. A frozen weight's input is saved only if it has an adapter.
    inputs = {"q": hidden, "o": queries, "up": hidden, "down": ffn}
    fused_parts = {"gate": "up", "k": "q", "v": "q"}
    adapted = {fused_parts.get(key.part, key.part) for key in work.adapter_sizes} or inputs.keys()
    saved = 2 * hidden + 2 * queries + 3 * keys + (queries + keys) * model.qk_norm
    saved += (2 if model.activation == "swiglu" else 1) * ffn + sum(inputs[part] for part in adapted & inputs.keys())
    temporary = 4 * ffn
    if device.kind == "cpu" or options.dtype.itemsize == 4:  # tiled attention, which saves a row's first tiles
        head_count, tile_size = model.head_count // layout.tp, kernels.tile_query_count
        saved_keys = min(work.example_tokens, MAX_SAVED_KEYS)
        saved += head_count * saved_keys * min(saved_keys, (saved_keys + tile_size) // 2) // work.example_tokens
        temporary = max(temporary, (2 + train) * head_count * tile_size * work.example_tokens // token_count)
    per_token = 4 * model.hidden_size + temporary  # in one layer
    if train:
        layer_count = len(layout.get_stage_layers(model.layer_count)[stage])
        chunk = options.recompute_layer_count or (1 if options.recompute_method == "uniform" else layer_count)
        stored, recomputed = {
            None: (layer_count * saved, 0),
            "uniform": (layer_count // chunk * hidden, chunk * saved),
            "block": (min(chunk, layer_count) * hidden + max(layer_count - chunk, 0) * saved, saved),
        }[options.recompute_method]
        per_token += stored * min(layout.pp - stage, -(-total // token_count)) + recomputed
    logit_count = token_count * model.vocab_size // layout.tp
    logits = 12 * min(max(kernels.block_logit_count, 256 * token_count), logit_count)
    logits += min(kernels.saved_logit_bytes, options.dtype.itemsize * logit_count) * train
    logits *= work.has_output_layer and stage == layout.pp - 1
    return int(ALLOCATOR_OVERHEAD * token_count * per_token * options.dtype.itemsize) + logits


def describe_device(device: torch.device) -> Device:
    """For a CPU, the total memory that its ranks share. Free memory would make the plan irreproducible."""
    if device.type == "cuda":
        return Device("cuda", torch.cuda.get_device_properties(device).total_memory)
    return Device("cpu", min([psutil.virtual_memory().total, *_read_container_limits()]))


def get_default_dtype(device_kind: str) -> torch.dtype:
    return torch.bfloat16 if get_kernels(device_kind).supports_bf16() else torch.float32


def _read_container_limits() -> list[int]:
    """Docker and SLURM set them on this process's control group, or on an ancestor."""
    limits, groups = [], Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, group = line.split(":", 2)
        root, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        for directory in (Path(group), *Path(group).parents) if controllers in ("", "memory") else ():
            path = Path("/sys/fs/cgroup", root, directory.relative_to("/"), name)
            if path.exists() and (limit := path.read_text().strip()).isdigit():
                limits.append(int(limit))
    return limits
