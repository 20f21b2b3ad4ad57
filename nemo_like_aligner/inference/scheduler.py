"""Continuous batching: which sequences run, and which cache pages they hold. Pure Python."""

import hashlib
import heapq
import math
from collections import Counter, deque

from nemo_like_aligner.core.inference import FinishReason, GenerateRequest, RequestOutput
from nemo_like_aligner.engine.packing import get_common_prefix_length
from nemo_like_aligner.kernels.kv_cache import PAGE_TOKENS, count_pages


class SequenceState:
    def __init__(self, request: GenerateRequest, *, retain_cache: bool = False) -> None:
        """With `retain_cache`, it keeps its pages when it finishes, for the next turn."""
        self.id, self.sampling, self.retain_cache = request.id, request.sampling, retain_cache
        self.tokens = list(request.prompt)  # the prompt, then the response
        self.prompt_length, self.max_length = len(request.prompt), request.max_length
        digest = hashlib.blake2b(" ".join(map(str, request.seed)).encode(), digest_size=8).digest()
        self.rng_key = int.from_bytes(digest, signed=True)
        self.logprobs: list[float] = []
        self.is_stopped = False  # by the stop criteria, not by length
        self.pages: list[int] = []
        self.virtual_engine: int | None = None  # fixed if `retain_cache`
        self.cached_length = 0  # tokens whose keys and values are in `pages`
        self.shared_prefix_length = 0  # leading tokens whose pages another sequence fills

    @property
    def is_finished(self) -> bool:
        return self.is_stopped or len(self.tokens) == self.max_length

    @property
    def unallocated_page_count(self) -> int:
        return count_pages(self.max_length) - len(self.pages)

    def get_slot(self, position: int) -> int:
        return self.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS

    def append_token(self, token: int, logprob: float) -> None:
        self.cached_length = len(self.tokens)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        may_stop, stops = len(self.logprobs) >= self.sampling.min_new_tokens, self.sampling.stops
        self.is_stopped = math.isnan(logprob) or (may_stop and stops.is_met(self.tokens[self.prompt_length :]))

    def to_output(self, policy_version: int) -> RequestOutput:
        reason: FinishReason = "stop" if self.is_stopped else "length"
        return RequestOutput(self.id, self.tokens, self.prompt_length, self.logprobs, reason, policy_version)


class Scheduler:
    """Admits a sequence only if its maximum length fits, so that none is ever evicted."""

    def __init__(self, page_count: int, max_running: int) -> None:
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self.touched_page_count = 0  # no page with this index or a higher one has been allocated
        self._free_pages = list(range(page_count))  # a min-heap, which keeps the used part of the cache dense
        self._extra_references = Counter[int]()  # by page
        self._max_running = max_running

    def schedule_step(self) -> tuple[list[SequenceState], list[SequenceState]]:
        """Returns the sequences to decode, and those to prefill. Each has pages for all its tokens."""
        for sequence in self.running:
            if sequence.is_finished and not sequence.retain_cache:
                self.free_pages(sequence)
        decode_sequences = [sequence for sequence in self.running if not sequence.is_finished]
        for sequence in decode_sequences:
            self.allocate_pages(sequence)

        self.running = running = list(decode_sequences)
        unreserved_count = len(self._free_pages) - sum(sequence.unallocated_page_count for sequence in running)
        while self.waiting and len(running) < self._max_running:
            sequence = self.waiting[0]
            shared_pages = _find_shared_pages(running[-1], sequence) if running and not sequence.pages else []
            unreserved_count -= sequence.unallocated_page_count - len(shared_pages)
            if unreserved_count < 0:
                break
            self._extra_references.update(shared_pages)
            sequence.pages += shared_pages
            sequence.shared_prefix_length = len(shared_pages) * PAGE_TOKENS
            self.allocate_pages(sequence)
            running.append(self.waiting.popleft())
        return decode_sequences, running[len(decode_sequences) :]

    def allocate_pages(self, sequence: SequenceState, lookahead: int = 0) -> None:
        while len(sequence.pages) < count_pages(min(len(sequence.tokens) + lookahead, sequence.max_length)):
            sequence.pages.append(heapq.heappop(self._free_pages))
            self.touched_page_count = max(self.touched_page_count, sequence.pages[-1] + 1)

    def free_pages(self, sequence: SequenceState) -> None:
        while sequence.pages:
            if self._extra_references[page := sequence.pages.pop()]:
                self._extra_references[page] -= 1
            else:
                heapq.heappush(self._free_pages, page)


def _find_shared_pages(source: SequenceState, sequence: SequenceState) -> list[int]:
    """Full pages of both prompts, which are never written again. `sequence` always stores its last prompt token."""
    common_length = get_common_prefix_length(source.tokens, sequence.tokens)
    return source.pages[: min(common_length, source.prompt_length, sequence.prompt_length - 1) // PAGE_TOKENS]
