"""The request queue and multi-turn sessions, on the weights of a training engine."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from nemo_like_aligner.core import Batch, SamplingParams
from nemo_like_aligner.core.inference import GenerateRequest, MultiTurnSession, Progress, RequestOutput, Seed, Tokens
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.packing import partition_groups
from nemo_like_aligner.inference.runner import CacheConfig, ReplicaRunner, check_logprobs
from nemo_like_aligner.inference.scheduler import SequenceState


class ColocatedInferenceEngine:
    """An `InferenceEngine`. Any other phase in the process releases its cache; pending requests are then recomputed."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._runner = engine, ReplicaRunner(engine)
        self._new_requests: dict[int, GenerateRequest] = {}  # not yet assigned to a replica
        self._replicas: dict[int, int] = {}  # by the id of each assigned request
        self._local_sequences: list[SequenceState] = []
        self._config = CacheConfig(0, 0, 0, False)
        self._has_session = False

    @property
    def policy_version(self) -> int:
        return self._engine.step_count

    @property
    def has_pending_requests(self) -> bool:
        return bool(self._new_requests or self._replicas)

    def add_request(self, request: GenerateRequest) -> None:
        assert not self._has_session, "close the multi-turn session first"
        assert request.id not in self._new_requests and request.id not in self._replicas, f"duplicate id {request.id}"
        self._new_requests[request.id] = request

    def run_step(self) -> list[RequestOutput]:
        return self._run_queue(progress=None, once=True) if self.has_pending_requests else []

    def generate(self, prompts: Batch, sampling: SamplingParams, seed: Seed, progress: Progress | None = None) -> Batch:
        assert not (self.has_pending_requests or self._has_session), "finish the pending requests or the session first"
        offsets = prompts.per_row.get("seed_offset", torch.arange(len(prompts))).tolist()
        limits = prompts.per_row.get("max_new_tokens", torch.full([len(prompts)], sampling.max_new_tokens)).tolist()
        by_limit = {x: replace(sampling, max_new_tokens=min(x, sampling.max_new_tokens)) for x in set(limits)}
        self._new_requests = {
            row: GenerateRequest(row, tokens.tolist(), by_limit[limits[row]], (*seed, offsets[row]))
            for row, tokens in enumerate(prompts.get_rows())
        }
        outputs = self._run_queue(progress, sampling.max_new_tokens)

        batch = replace(Batch.from_rows(output.tokens for output in outputs), records=prompts.records)
        batch = batch.with_token_columns(loss_mask=batch.positions >= prompts.lengths[batch.row_ids])
        batch = batch.with_trained_columns(logprobs=torch.tensor([x for output in outputs for x in output.logprobs]))
        ended = torch.tensor([output.finish_reason == "stop" for output in outputs])
        return batch.with_row_columns(**prompts.per_row | {"ended": ended})

    @contextmanager
    def open_multi_turn_session(self, count: int, sampling: SamplingParams, seed: Seed) -> Iterator[MultiTurnSession]:
        assert not (self.has_pending_requests or self._has_session), "finish the pending requests or the session first"
        self._has_session = True
        try:
            yield ColocatedMultiTurnSession(self._runner, count, sampling, seed)
        finally:
            self._has_session, self._runner.virtual_engines = False, []

    def _run_queue(self, progress: Progress | None, step_count: int = 0, once: bool = False) -> list[RequestOutput]:
        """Runs one step if `once`, otherwise until the queue is empty. Replicas communicate only at the end."""
        replicas, self._replicas = self._replicas, {}  # an error leaves the queue empty
        try:
            with self._runner.acquire_model():
                self._enqueue_sequences(self._assign_new_requests(replicas), step_count)
                if self._local_sequences:
                    self._runner.run_steps(self._local_sequences, progress, once)
            outputs = self._runner.gather_outputs(self._local_sequences)
            for output in outputs:
                del replicas[output.request_id]
            self._replicas = replicas
            return outputs
        finally:
            self._new_requests = {}
            self._local_sequences = [x for x in self._local_sequences if x.id in self._replicas]
            if not self._local_sequences:
                self._runner.virtual_engines = []

    def _assign_new_requests(self, replicas: dict[int, int]) -> list[SequenceState]:
        """Adds the new requests to `replicas`, and returns those of this replica."""
        requests, group = list(self._new_requests.values()), self._engine.distributed.groups.dp
        if replicas:
            for request in requests:
                replicas[request.id] = _find_least_used(group.size(), replicas.values())
        else:
            prompts, groups = [x.prompt for x in requests], [[index] for index in range(len(requests))]
            for replica, partition in enumerate(partition_groups(prompts, groups, group.size())):
                replicas.update((requests[index].id, replica) for (index,) in partition)
        local_ids = (x for x, replica in replicas.items() if x in self._new_requests and replica == group.rank())
        return [SequenceState(self._new_requests[request_id]) for request_id in local_ids]

    def _enqueue_sequences(self, new_sequences: list[SequenceState], step_count: int) -> None:
        """Restarts all sequences from their tokens if the cache was released, or must grow."""
        runner, current = self._runner, self._config
        self._local_sequences = sequences = self._local_sequences + new_sequences
        if not sequences or (runner.virtual_engines and not new_sequences):
            return
        lengths = [sequence.max_length for sequence in sequences]
        max_running = min((x.sampling.max_running for x in sequences if x.sampling.max_running), default=None)
        step_count = step_count or max(x.sampling.max_new_tokens for x in sequences)
        config = runner.plan_cache(lengths, max_running, step_count)
        if runner.virtual_engines:
            if current.can_hold(config):
                runner.enqueue(new_sequences)
                return
            config = runner.plan_cache(2 * lengths, max_running, step_count)  # doubling keeps restarts rare
        for sequence in sequences:
            sequence.pages, sequence.cached_length = [], 0
        self._config = config
        runner.reset_cache(config)
        runner.enqueue(sequences)


class ColocatedMultiTurnSession:
    """A `MultiTurnSession`. If another phase releases the cache, the next turn prefills the full histories."""

    def __init__(self, runner: ReplicaRunner, count: int, sampling: SamplingParams, seed: Seed) -> None:
        self._runner, self._sampling, self._seed = runner, sampling, seed
        self._dp_group = runner.engine.distributed.groups.dp
        self._replicas: dict[int, int] = {}  # by key
        self._local_sequences: dict[int, SequenceState] = {}
        lengths = [sampling.context_length] * -(-count // self._dp_group.size())
        with runner.acquire_model():
            self._config = config = runner.plan_cache(lengths, sampling.max_running, sampling.max_new_tokens)
        capacity = config.virtual_engine_count * min(config.max_running, config.page_count // runner.max_sequence_pages)
        self.capacity: int = self._dp_group.size() * min(runner.engine.gather_from_replicas([capacity]))

    def generate(self, histories: Mapping[int, Tokens]) -> dict[int, RequestOutput]:
        with self._runner.acquire_model():
            sequences = self._update_sequences(histories)
            self._runner.enqueue(sequences)
            self._runner.run_steps(sequences)
        return {output.request_id: output for output in self._runner.gather_outputs(sequences)}

    def score(self, histories: Mapping[int, Tokens], candidates: Mapping[int, list[Tokens]]) -> dict[int, list[float]]:
        with self._runner.acquire_model():
            local_scores = self._runner.score_candidates(self._update_sequences(histories), candidates)
        scores = dict(self._runner.engine.gather_from_replicas(local_scores))
        check_logprobs(map(sum, scores.values()))
        return scores

    def release(self, key: int) -> None:
        del self._replicas[key]
        if (sequence := self._local_sequences.pop(key, None)) and self._runner.virtual_engines:
            self._runner.virtual_engines[sequence.virtual_engine or 0].scheduler.free_pages(sequence)

    def _update_sequences(self, histories: Mapping[int, Tokens]) -> list[SequenceState]:
        """Returns this replica's sequences for `histories`."""
        if not self._runner.virtual_engines:
            self._runner.reset_cache(self._config)
            self._local_sequences.clear()
        for key, tokens in histories.items():
            request = GenerateRequest(key, tokens, self._sampling, (*self._seed, key))
            if key not in self._replicas:
                self._replicas[key] = _find_least_used(self._dp_group.size(), self._replicas.values())
            if self._replicas[key] == self._dp_group.rank():
                sequence = SequenceState(request, retain_cache=True)
                if previous := self._local_sequences.get(key):
                    sequence.virtual_engine, sequence.pages = previous.virtual_engine, previous.pages
                    sequence.cached_length = previous.cached_length
                else:
                    assignments = (x.virtual_engine for x in self._local_sequences.values())
                    sequence.virtual_engine = _find_least_used(self._config.virtual_engine_count, assignments)
                self._local_sequences[key] = sequence
        assert len(self._replicas) <= self.capacity
        return [self._local_sequences[key] for key in histories if key in self._local_sequences]


def _find_least_used(count: int, assignments: Iterable[int | None]) -> int:
    return min(range(count), key=Counter(assignments).__getitem__)
