"""The generation loop of one data-parallel replica. All of its ranks run it in lockstep."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from torch import Tensor

from nemo_like_aligner.common import UserError
from nemo_like_aligner.core.inference import Progress, RequestOutput, Tokens
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.memory import compute_page_bytes
from nemo_like_aligner.engine.model import MicroBatch, Model
from nemo_like_aligner.inference.pipeline_communicator import PipelineCommunicator
from nemo_like_aligner.inference.sampler import create_sampler
from nemo_like_aligner.inference.scheduler import SequenceState
from nemo_like_aligner.inference.virtual_engine import VirtualEngine
from nemo_like_aligner.kernels.cpu import should_reorder_weights
from nemo_like_aligner.kernels.kv_cache import count_pages

MAX_FREE_MEMORY_FRACTION = 0.7  # that the cache may take on a GPU


def check_logprobs(logprobs: Iterable[float]) -> None:
    """Call it with the values of all replicas, so that all ranks raise."""
    if any(map(math.isnan, logprobs)):
        raise UserError("the model's logits are NaN: its weights are corrupt, or training has diverged")


@dataclass(frozen=True)
class CacheConfig:
    virtual_engine_count: int
    max_running: int  # per virtual engine
    page_count: int  # per virtual engine
    reorder_weights: bool

    def can_hold(self, other: "CacheConfig") -> bool:
        batch_size, other_batch_size = (x.virtual_engine_count * x.max_running for x in (self, other))
        return batch_size >= other_batch_size and self.page_count >= other.page_count


class DecodeWeights:
    """With `reorder`, a CPU's kernels hold copies of the weights, and must be dropped when the weights change."""

    def __init__(self, model: Model, reorder: bool) -> None:
        self.reorder, self._linears = reorder, model.list_linears()
        weights = [x.weight for x in self._linears] + ([model.get_output_layer().weight] if model.post_process else [])
        frozen = [weight for weight in weights[::-1] if not weight.requires_grad and weight not in model.fp16_kernels]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # FBGEMM packs a weight on one thread
            model.fp16_kernels.update(zip(frozen, pool.map(model.kernels.create_fp16_linear, frozen), strict=True))
        # Created on this thread, since training could not reuse memory from another thread's heap.
        self._kernels = [model.fp16_kernels.get(x) or model.kernels.create_linear(x, reorder=reorder) for x in weights]
        self.output_kernel = self._kernels[-1]  # valid on the last stage
        if model.graphs:
            addresses = (x.data_ptr() for x in model.parameters())
            model.graphs.set_dependencies((*addresses, *(x.adapters_enabled for x in self._linears)))

    @contextmanager
    def activate(self) -> Iterator[None]:
        try:
            for linear, kernel in zip(self._linears, self._kernels, strict=False):
                linear.kernel = kernel
            yield
        finally:
            for linear in self._linears:
                linear.kernel = None


class ReplicaRunner:
    """Owns the cache's allocation and the weight copies, until another phase or runner of the process needs memory."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._model = engine, engine.model
        self.virtual_engines: list[VirtualEngine] = []  # empty if the cache is released
        self.max_sequence_pages = 1
        self._communicator = PipelineCommunicator(self._model, engine.distributed.host_group)
        self._page_bytes = compute_page_bytes(self._model.spec, engine.options, len(self._model.layer_range))
        self._page_limit = 0
        self._buffer: Tensor | None = None
        self._weights: DecodeWeights | None = None

    @contextmanager
    def acquire_model(self) -> Iterator[None]:
        """Every other method, except `release_cache`, must be called inside this context."""
        self.engine.distributed.set_cache_owner(self.release_cache)
        with self.engine.distributed.track_phase("generation"), self.engine.activate_for_inference():
            if self._model.training:
                self._model.eval()
            yield

    def release_cache(self) -> None:
        self.virtual_engines, self._buffer, self._weights = [], None, None
        torch.cuda.empty_cache()  # a critic in another process may need the memory; on a CPU it does nothing

    def plan_cache(self, lengths: Sequence[int], max_running: int | None, step_count: int) -> CacheConfig:
        """For sequences of up to `lengths` tokens, which decode for up to `step_count` steps."""
        if not self.virtual_engines:
            self._page_limit = self._compute_page_limit()
        max_running = max_running or self._model.kernels.max_running
        page_counts = sorted(map(count_pages, lengths), reverse=True) or [1]
        batch_size, self.max_sequence_pages = min(len(page_counts), max_running), page_counts[0]
        count = max(1, min(self._model.pp_group.size(), batch_size, self._page_limit // page_counts[0]))
        max_running = min(-(-len(page_counts) // count), max_running // count)
        page_count = max(page_counts[0], min(sum(page_counts[:max_running]), self._page_limit // count))
        reorder = should_reorder_weights(self.engine.dtype, step_count, batch_size)
        return CacheConfig(count, max_running, page_count, reorder)

    def reset_cache(self, config: CacheConfig) -> None:
        """Creates empty virtual engines. The allocation is reused unless it must grow."""
        model, self.virtual_engines = self._model, []
        if not self._weights or self._weights.reorder != config.reorder_weights:
            self._weights = None  # frees the old copies first
            self._weights = DecodeWeights(model, config.reorder_weights)
        shape = config.virtual_engine_count, config.page_count * self._page_bytes // self.engine.dtype.itemsize
        if self._buffer is None or len(self._buffer) < math.prod(shape):
            self._buffer = None
            torch.cuda.empty_cache()
            self._buffer = torch.empty(math.prod(shape), dtype=self.engine.dtype, device=model.device)
        buffers = self._buffer[: math.prod(shape)].view(shape)
        self.virtual_engines = [VirtualEngine(model, buffer, config.max_running) for buffer in buffers]

    def enqueue(self, sequences: Sequence[SequenceState]) -> None:
        loads = [len(x.scheduler.waiting) + len(x.scheduler.running) for x in self.virtual_engines]
        for index, sequence in enumerate(sequences):
            # Adjacent sequences stay together, since they may share a prefix.
            default = (loads.index(min(loads)) + index * len(loads) // len(sequences)) % len(loads)
            target = default if sequence.virtual_engine is None else sequence.virtual_engine
            self.virtual_engines[target].scheduler.waiting.append(sequence)

    def run_steps(self, sequences: list[SequenceState], progress: Progress | None = None, once: bool = False) -> None:
        """Runs one step if `once`, otherwise until the enqueued `sequences` finish, without draining the pipeline."""
        assert self._weights
        with self._weights.activate():
            in_flight = {x: self._start_step(x) for x in self.virtual_engines}
            while any(in_flight.values()):
                for virtual_engine, finish_step in in_flight.items():
                    if finish_step:
                        finish_step()
                        in_flight[virtual_engine] = None if once else self._start_step(virtual_engine)
                if progress:
                    progress(sum(sequence.is_finished for sequence in sequences) / len(sequences))
        self._communicator.flush()

    def gather_outputs(self, sequences: list[SequenceState]) -> list[RequestOutput]:
        """Returns the finished sequences of all replicas, ordered by id."""
        outputs = [sequence.to_output(self.engine.step_count) for sequence in sequences if sequence.is_finished]
        if self.engine.options.layout.dp > 1:
            outputs = self.engine.gather_from_replicas(outputs)
        check_logprobs(output.logprobs[-1] for output in outputs)
        return sorted(outputs, key=lambda output: output.request_id)

    def score_candidates(
        self, sequences: list[SequenceState], candidates: Mapping[int, list[Tokens]]
    ) -> list[tuple[int, list[float]]]:
        """Returns each sequence's id with the summed log-probs of its `candidates`, on the last stage."""

        def postprocess(members: list[SequenceState], hidden: Tensor) -> tuple[None, list]:
            rows = [candidate for sequence in members for candidate in candidates[sequence.id]]
            ids = torch.tensor([[token] for row in rows for token in row], device=hidden.device)
            logprobs, _ = self._model.compute_logprobs(hidden, ids, members[0].sampling.logprob_temperature, False)
            sums = (x.sum().item() for x in logprobs.cpu().split(list(map(len, rows))))
            return None, [(sequence.id, [next(sums) for _ in candidates[sequence.id]]) for sequence in members]

        assert self._weights
        results = []
        with self._weights.activate():
            for index, virtual_engine in enumerate(self.virtual_engines):
                members = [sequence for sequence in sequences if sequence.virtual_engine == index]
                suffixes = [[candidate[:-1] for candidate in candidates[x.id]] for x in members]
                results += self._communicator.forward(virtual_engine.prepare_prefill(members, postprocess, suffixes))
        self._communicator.flush()
        return [scores for pack_scores in results for scores in pack_scores]

    def _start_step(self, virtual_engine: VirtualEngine) -> Callable[[], None] | None:
        """Runs this stage for the scheduled sequences, if any. Returns the function that receives their tokens."""
        decode_sequences, prefill_sequences = virtual_engine.scheduler.schedule_step()
        # In a pipeline the first stage needs each token from the last, and runs other virtual engines meanwhile.
        step_count = self._model.kernels.decode_steps_per_sync if self._model.pp_group.size() == 1 else 1
        step_count = min(step_count, max((x.max_length - len(x.tokens) for x in decode_sequences), default=0))
        if not (rows := decode_sequences * step_count + prefill_sequences):
            return None
        micro_batches = []
        if decode_sequences:
            batch = virtual_engine.prepare_decode(decode_sequences, step_count, self.max_sequence_pages)
            sample = self._create_sampling_head(decode_sequences, step_count, batch.append_tokens)
            micro_batches += [MicroBatch(batch.row_count, batch.compute_hidden_states, sample)] * step_count
        if prefill_sequences:
            micro_batches += virtual_engine.prepare_prefill(
                prefill_sequences, lambda members, hidden: self._create_sampling_head(members)(hidden)
            )
        receive_tokens = self._communicator.start_broadcast(self._communicator.forward(micro_batches), (len(rows), 2))

        def finish_step() -> None:
            for sequence, (token, logprob) in zip(rows, receive_tokens().tolist(), strict=True):
                if not sequence.is_finished:  # it may have finished in an earlier step since the last synchronization
                    sequence.append_token(int(token), logprob)

        return finish_step

    def _create_sampling_head(
        self, sequences: list[SequenceState], step_count: int = 1, on_tokens: Callable[[Tensor], Any] = lambda _: None
    ) -> Callable:
        sampler = create_sampler(sequences, self._model.device, step_count)

        def sample_tokens(hidden: Tensor) -> tuple[None, Tensor]:
            assert self._weights
            local_logits = self._weights.output_kernel(hidden[: len(sequences)])
            logits = gather_from_tensor_model_parallel_region(local_logits, self._model.tp_group)
            tokens, logprobs = sampler(logits[:, : self._model.spec.vocab_size].float())
            on_tokens(tokens)
            return None, torch.stack([tokens.float(), logprobs], dim=1)  # fp32 holds ids up to 16 million exactly

        return sample_tokens

    def _compute_page_limit(self) -> int:
        """The result is equal on all ranks of the replica."""
        model = self._model
        free_bytes = model.kernels.get_free_memory(model.device) + (0 if self._buffer is None else self._buffer.nbytes)
        max_bytes = model.hardware.memory if model.options.cache_bytes is None else model.options.cache_bytes
        max_bytes = min(max_bytes, int(MAX_FREE_MEMORY_FRACTION * free_bytes))
        page_limit = torch.tensor(max_bytes // self._page_bytes, device=model.device)
        dist.all_reduce(page_limit, dist.ReduceOp.MIN, group=model.pg_collection.mp)
        return int(page_limit)
