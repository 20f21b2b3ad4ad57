"""One model on many ranks. Every rank passes the same global batch, and gets the same result."""

import copy
import logging
import math
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from nemo_like_aligner.checkpoints.checkpoint import Checkpoint
from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import RESUME_DIRECTORY
from nemo_like_aligner.core import Batch, LossFunction, Metrics, OutputHead, Outputs
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.distributed.parallel_config import ModelOptions
from nemo_like_aligner.engine import packing
from nemo_like_aligner.engine.lora import LoraOptions, attach_adapters
from nemo_like_aligner.engine.model import MicroBatch, Model
from nemo_like_aligner.engine.optimizer import Optimizer, OptimizerOptions
from nemo_like_aligner.engine.shards import list_shards
from nemo_like_aligner.engine.storage import ShardStorage, load_weights
from nemo_like_aligner.models.spec import HEAD, TensorKey

log = logging.getLogger(__name__)


class Engine:
    """A policy, or with `head_width` a reward model or critic. Without an optimizer it is frozen."""

    def __init__(
        self,
        distributed: DistributedContext,
        checkpoint: Checkpoint,
        options: ModelOptions,
        optimizer: OptimizerOptions | None = None,
        *,
        lora: LoraOptions | None = None,
        head_width: int = 0,
        new_head: dict[TensorKey, Tensor] | None = None,
        role: str = "model",
    ) -> None:
        """If neither the adapter nor the checkpoint has a head of `head_width`, the head is `new_head`, or zero."""
        distributed.init_model_parallel(options.layout)
        self.distributed, self.checkpoint, self.options, self.head_width = distributed, checkpoint, options, head_width
        self._lora, self._adapters_enabled, self._dp_rank = lora, True, distributed.groups.dp.rank()
        self.dtype = options.dtype
        self._snapshot: list[Tensor] = []  # replaces the trained parameters during inference
        head = {}
        if head_width:
            stored_heads = [lora.adapter.head if lora else {}, checkpoint.head]
            default = new_head or {HEAD: torch.zeros(head_width, checkpoint.spec.hidden_size)}
            head = next((x for x in stored_heads if x and len(x[HEAD]) == head_width), default)
        self._overrides = (lora.adapter.get_tensors() if lora else {}) | head  # not read from the checkpoint

        with self._enter_phase("loading the model"):
            self.model = model = Model(checkpoint.spec, options, head, distributed)
            self._shards = list_shards(model)
            self._trained = [shard for shard in self._shards if not lora or shard.shapes.keys() <= head.keys()]
            if lora:
                adapters = attach_adapters(model, self._shards, lora)
                self._shards, self._trained = self._shards + adapters, self._trained + adapters
            model.requires_grad_(False)
            self._is_output_rank = model.post_process and model.tp_group.rank() == 0  # one in each replica
            self._log_placement(role)
            load_weights(self._shards, checkpoint, self._overrides)
        self._storage = ShardStorage(distributed, self._shards, self._trained)
        self._optimizer: Optimizer | None = None
        if optimizer:
            self.prepare_training(optimizer)

    @property
    def is_trainable(self) -> bool:
        return self._optimizer is not None

    @property
    def step_count(self) -> int:
        return self._optimizer.step_count if self._optimizer else 0

    def prepare_training(self, optimizer: OptimizerOptions) -> None:
        for shard in self._trained:
            shard.parameter.requires_grad_()
            self.model.fp16_kernels.pop(shard.parameter, None)
        with self._enter_phase("loading the model"):
            self._optimizer = Optimizer(self.model, optimizer)

    def optimize_for_inference(self) -> "Engine":
        """Replaces a frozen bf16 model's weights with reordered ones, which a CPU multiplies faster."""
        for linear in self.model.list_linears() if self.dtype == torch.bfloat16 and not self.is_trainable else ():
            if not linear.kernel and (kernel := self.model.kernels.create_reordered_linear(weight := linear.weight)):
                linear.kernel, weight.data = kernel, weight.new_tensor(math.nan).expand_as(weight)
        return self

    def set_cache_limit(self, cache_bytes: int | None) -> None:
        self.distributed.set_cache_owner(None)
        self.options = self.model.options = replace(self.options, cache_bytes=cache_bytes)

    def create_reference_model(self, role: str) -> "Engine":
        """The checkpoint's model, frozen. With LoRA it is this model with adapters disabled, and takes no memory."""
        if not self._lora:
            return Engine(self.distributed, self.checkpoint, self.options, head_width=self.head_width, role=role)
        frozen_engine = copy.copy(self)
        frozen_engine._adapters_enabled = False
        return frozen_engine

    def create_snapshot(self) -> "Engine":
        """This model with its current weights, frozen. Only the trained parameters are copied."""
        frozen_engine = copy.copy(self)
        with self._enter_phase("loading the model"):
            frozen_engine._snapshot = [shard.parameter.data.clone() for shard in self._trained]
        return frozen_engine

    def forward(self, batch: Batch, output_head: OutputHead) -> Outputs:
        with self._enter_phase("a forward pass"), self.activate_for_inference():
            return self._run_batch(batch, output_head, None, train=False)[1]

    def evaluate(self, batch: Batch, output_head: OutputHead, loss: LossFunction) -> Metrics:
        """Returns the terms of `loss`, without an optimizer step."""
        with self._enter_phase("a forward pass"), self.activate_for_inference():
            return self._run_batch(batch, output_head, loss, train=False)[0]

    def train_step(self, batch: Batch, output_head: OutputHead, loss: LossFunction) -> tuple[Metrics, Outputs]:
        """One optimizer step. Returns the terms of `loss` with `grad_norm` and `lr`, and the outputs before it."""
        assert self._optimizer, "a frozen engine cannot train"
        if self._lora and self._lora.dropout:
            # Tensor-parallel ranks must drop the same inputs, and so must a resumed run.
            rng_key = [self._lora.seed, self.step_count, self._dp_rank, self.model.pp_group.rank()]
            torch.manual_seed(int(np.random.SeedSequence(rng_key).generate_state(1)[0]))
        with self._enter_phase("a training step"):
            self._optimizer.begin_step()
            terms, outputs = self._run_batch(batch, output_head, loss, train=True)
            return terms | self._optimizer.finish_step(terms["loss"]), outputs

    def export(self, directory: Path, metadata: Mapping[str, Any] = {}) -> None:
        """Writes a Hugging Face model or a PEFT adapter into an empty directory."""
        self.distributed.set_cache_owner(None)
        if not all(self.distributed.all_gather_objects(all(x.parameter.isfinite().all() for x in self._trained))):
            raise UserError("the weights have overflowed, and are not saved: lower model.optim.lr")
        checkpoint = self.checkpoint.replace(metadata=self.checkpoint.metadata | dict(metadata))
        if self._lora:
            self._storage.save_adapter(directory, checkpoint, self._lora.adapter)
        else:
            self._storage.save_model(directory, checkpoint, self.dtype)

    def save(self, directory: Path, metadata: Mapping[str, Any] = {}) -> None:
        """Writes the export, and the optimizer state that `load` needs."""
        assert self._optimizer
        self.distributed.run_on_rank_zero(lambda: (directory / RESUME_DIRECTORY).mkdir(parents=True, exist_ok=True))
        self.export(directory, metadata)
        self._storage.save_optimizer(directory, self._optimizer)

    def load(self, directory: Path | None) -> None:
        """Resumes from a `save` in any layout. None restores the initial weights."""
        assert self._optimizer
        with self._enter_phase("loading the model"):
            if directory:
                self._storage.load_optimizer(directory, self._optimizer)
            elif self.step_count:
                load_weights(self._trained, self.checkpoint, self._overrides)
                self._optimizer.reset(0)

    def save_snapshot(self, directory: Path) -> None:
        """Adds the snapshot to a directory that `save` has written."""
        self.distributed.set_cache_owner(None)
        self._storage.save_snapshot(directory, self._snapshot)

    def load_snapshot(self, directory: Path) -> None:
        self.distributed.set_cache_owner(None)
        self._storage.load_snapshot(directory, self._snapshot)

    def gather_from_replicas[T](self, results: list[T]) -> list[T]:
        """Concatenates the last-stage `results` of all data-parallel replicas, on every rank."""
        gathered = self.distributed.all_gather_objects(results if self._is_output_rank else [])
        return [result for replica_results in gathered for result in replica_results]

    @contextmanager
    def activate_for_inference(self) -> Iterator[None]:
        """Offloads the optimizer, and applies this engine's snapshot and adapter setting to the shared modules."""

        def swap_snapshot() -> None:
            for index, (shard, value) in enumerate(zip(self._trained, self._snapshot, strict=False)):
                shard.parameter.data, self._snapshot[index] = value, shard.parameter.data

        if self._optimizer:
            self._optimizer.offload_state()
        swap_snapshot()
        try:
            with nullcontext() if self._adapters_enabled else self.model.disable_adapters(self.checkpoint.head):
                yield
        finally:
            swap_snapshot()

    def _enter_phase(self, name: str) -> AbstractContextManager:
        """Frees the process's KV cache: the memory plan assumes that phases alternate, and the weights may change."""
        self.distributed.set_cache_owner(None)
        return self.distributed.track_phase(name)

    def _run_batch(
        self, batch: Batch, output_head: OutputHead, loss: LossFunction | None, *, train: bool
    ) -> tuple[Metrics, Outputs]:
        model, options = self.model, self.options
        output_mask = output_head.get_positions(batch)
        # Attention is causal, so the tokens after a row's last selected position have no effect.
        lengths = batch.get_last_positions(output_mask).clamp(min=0) + 1
        rows = [row[:length].tolist() for row, length in zip(batch.get_rows(), lengths.tolist(), strict=True)]
        max_groups = options.micro_batch_size if train else options.forward_micro_batch_size
        budget = model.get_pack_budget(len(batch.tokens) // options.layout.dp)
        args = rows, batch.get_groups(), options.layout.dp, budget, max_groups
        plan = packing.plan_micro_batches(*args, equalize=options.equalize_micro_batches)[self._dp_rank]
        top_k_columns: list[dict[str, Tensor]] = []
        if fetch := batch.fetch_top_k_columns:  # only the last stage receives them
            top_k_columns = self.distributed.scatter_from_rank_zero(
                plan if model.post_process else [], lambda request: [fetch(batch.select(x)) for x in request if x]
            )

        def create_micro_batch(index: int, row_indices: list[int]) -> MicroBatch:
            if not row_indices:  # a dummy token takes part in the layers' collectives, with a zero gradient
                pack = packing.build_pack([[0]], [0])
                return model.create_micro_batch(pack, torch.tensor([0]), lambda hidden: (hidden.sum() * 0, None))
            pack, micro_batch = packing.build_pack(rows, row_indices), batch.select(row_indices)
            token_indices, packed = batch.get_token_indices(row_indices), Batch.from_rows(pack.token_indices)
            selected = output_mask[token_indices]
            output_indices = packed.tokens[(packed.starts[micro_batch.row_ids] + micro_batch.positions)[selected]]

            def postprocess(hidden: Tensor) -> tuple[Tensor | None, Any]:
                inputs = replace(micro_batch, top_k_columns=top_k_columns[index]) if top_k_columns else micro_batch
                inputs = inputs.to(model.device)
                outputs = output_head(model, hidden, inputs)
                terms = loss(outputs, inputs) if loss else {}
                return terms.get("loss"), (token_indices[selected], _detach_all(outputs), _detach_all(terms))

            return model.create_micro_batch(pack, output_indices, postprocess)

        results = _run_pipeline(model, map(create_micro_batch, range(len(plan)), plan), len(plan), train=train)
        return self._reduce_results([x for x in results if x and self._is_output_rank])

    def _reduce_results(self, results: list[tuple[Tensor, Outputs, Outputs]]) -> tuple[Metrics, Outputs]:
        """The only copy to the host, from each micro-batch's token indices, outputs and terms."""
        local_results = []
        if results:
            indices, outputs, terms = zip(*results, strict=True)
            names = [name for x in terms for name in x]
            values = [value.to(self.model.device, torch.float64).reshape(()) for x in terms for value in x.values()]
            named_values = list(zip(names, torch.stack(values).tolist(), strict=True)) if names else []
            local_results = [(torch.cat(indices), _concatenate_on_host(outputs), named_values)]
        indices, outputs, terms = zip(*self.gather_from_replicas(local_results), strict=True)
        totals: Counter = Counter()
        for name, value in (x for replica_terms in terms for x in replica_terms):
            totals[name] += value  # in fp64 and in micro-batch order, so that it is reproducible
        order = torch.cat(indices).argsort()
        return dict(totals), {name: x[order] for name, x in _concatenate_on_host(outputs).items()}

    def _log_placement(self, role: str) -> None:
        model, distributed, layers = self.model, self.distributed, self.model.layer_range
        parts = ["embedding"] * model.pre_process + [f"layers {layers[0]}-{layers[-1]}"] + ["head"] * model.post_process
        ranks = f"TP rank {model.tp_group.rank()}, DP rank {self._dp_rank}"
        line = f"  rank {distributed.rank} on {socket.gethostname()} {distributed.device}: {', '.join(parts)} ({ranks})"
        source = self.checkpoint.source + " with LoRA" * bool(self._lora)
        dtype, lines = str(self.dtype).removeprefix("torch."), "\n".join(distributed.all_gather_objects(line))
        log.info("%s: %s, %s, %s, %s\n%s", role, source, dtype, self.options.layout, model.backends, lines)


def _run_pipeline(model: Model, micro_batches: Iterator[MicroBatch], count: int, *, train: bool) -> list[Any]:
    """Runs megatron-core's schedule. Returns the results of `postprocess` on the last stage, else an empty list."""

    def run_forward(iterator: Iterator[MicroBatch], _: Model) -> tuple[Tensor, Callable]:
        micro_batch = next(iterator)

        def compute_loss(hidden: Tensor) -> tuple[Tensor | None, int, Any]:
            loss, result = micro_batch.postprocess(hidden)
            return loss, 0, result  # no token count: the loss is already normalized

        return micro_batch.compute_hidden_states(), compute_loss

    if count == 0:
        return []
    if model.training != train:
        model.train(train)
    stage_count = model.pp_group.size()
    with torch.set_grad_enabled(train):
        return get_forward_backward_func(stage_count)(
            forward_step_func=run_forward,
            data_iterator=micro_batches,
            model=model,
            num_microbatches=count,
            seq_length=1,  # unused: the stages exchange their shapes
            micro_batch_size=1,
            forward_only=not train,
            p2p_communicator=P2PCommunicator(model.pp_group, model.config) if stage_count > 1 else None,
            pg_collection=model.pg_collection,
        )


def _detach_all(tensors: Outputs) -> Outputs:
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _concatenate_on_host(outputs: tuple[Outputs, ...]) -> Outputs:
    return {name: torch.cat([x[name] for x in outputs]).cpu() for name in outputs[0]}
