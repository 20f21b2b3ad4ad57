"""The queue between the request handlers and the engine. It batches requests of any sequence length."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from nemo_like_aligner.common import OutOfMemoryError, UserError
from nemo_like_aligner.core import Batch
from nemo_like_aligner.distributed.context import DistributedContext

IDLE_CHECK_INTERVAL_S = 1.0
# Limits on the wait for the last batch's clients to send again: a fraction of that batch's duration, and absolute.
REFILL_FRACTION, MAX_REFILL_S = 0.2, 0.1


@dataclass(frozen=True)
class Operation:
    run: Callable[[list], Sequence]  # called on every rank: requests -> responses
    is_batchable: bool = False  # it has no side effects, and takes several requests at once

    @classmethod
    def from_request_function(cls, function: Callable[[Any], Any]) -> Self:
        return cls(lambda requests: list(map(function, requests)))

    @classmethod
    def from_batch_function(cls, function: Callable[[Batch], Tensor], *, per_token: bool = False) -> Self:
        """`function` returns one entry for each row, or with `per_token` for each token."""

        def run_merged(batches: list[Batch]) -> Sequence[Tensor]:
            result = function(Batch.from_rows(row for batch in batches for row in batch.get_rows()))
            return result.split([len(batch.tokens if per_token else batch) for batch in batches])

        return cls(run_merged, is_batchable=True)


Operations = Mapping[str, Operation]


@dataclass(frozen=True)
class _Request:
    operation: str
    payload: Any
    exclusive: bool
    response: Future = field(default_factory=Future)


class WorkQueue:
    """Triton's batcher merges only equal shapes, and fails the entire batch if one request is invalid."""

    def __init__(self, distributed: DistributedContext, operations: Operations, delay_s: float) -> None:
        self._distributed, self._operations, self._delay_s = distributed, operations, delay_s
        self._pending: deque[_Request] = deque()
        self._running: list[_Request] = []
        self._condition, self._is_closed = threading.Condition(), False
        self._client_count, self._refill_deadline = 0, 0.0  # requests in flight when the last batch ended

    def submit(self, operation: str, payload: object, *, exclusive: bool = False) -> Any:
        """Blocks a handler thread on rank 0. `exclusive` disables merging, since rounding depends on the batch."""
        request = _Request(operation, payload, exclusive)
        with self._condition:
            if self._is_closed:
                raise UserError("the server is stopping")
            self._pending.append(request)
            self._condition.notify()
        return request.response.result()

    def process_requests(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Called by every rank's main thread. Rank 0 polls `should_stop` while the queue is empty."""
        try:
            while work := self._distributed.run_on_rank_zero(lambda: self._dequeue_batch(should_stop)):
                name, payloads = work
                operation, start_time = self._operations[name], time.monotonic()
                try:
                    results = operation.run(payloads)
                except (UserError, OutOfMemoryError) as error:
                    # All ranks raise a UserError together, but an OutOfMemoryError occurs on one.
                    is_recoverable = self._distributed.size == 1 and operation.is_batchable
                    if isinstance(error, OutOfMemoryError) and not is_recoverable:
                        raise
                    for request in self._running:
                        request.response.set_exception(UserError(str(error)))
                    continue
                self._client_count, now = len(self._running) + len(self._pending), time.monotonic()
                self._refill_deadline = now + min(REFILL_FRACTION * (now - start_time), MAX_REFILL_S)
                for request, result in zip(self._running, results, strict=False):
                    request.response.set_result(result)
        finally:
            with self._condition:
                self._is_closed = True
            for request in [*self._running, *self._pending]:
                if not request.response.done():
                    request.response.set_exception(UserError("the server is stopping"))

    def _dequeue_batch(self, should_stop: Callable[[], bool]) -> tuple[str, list] | None:
        pending = self._pending
        with self._condition:
            while not self._condition.wait_for(lambda: pending, IDLE_CHECK_INTERVAL_S):
                if should_stop():
                    return None
            self._running = [first := pending.popleft()]
        if not first.exclusive and self._operations[first.operation].is_batchable:
            time.sleep(self._delay_s)
            with self._condition:
                # Without this wait, busy clients split into two alternating groups, which halves the batch size.
                timeout_s = self._refill_deadline - time.monotonic()
                self._condition.wait_for(lambda: len(pending) + 1 >= self._client_count, timeout_s)
                while pending and pending[0].operation == first.operation and not pending[0].exclusive:
                    self._running.append(pending.popleft())
        return first.operation, [request.payload for request in self._running]
