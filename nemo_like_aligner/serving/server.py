"""The base class of the servers: the work queue, the status model and graceful shutdown."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from nemo_like_aligner.common import UserError
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.serving import STATUS_MODEL
from nemo_like_aligner.serving.config import ServerConfig
from nemo_like_aligner.serving.endpoints import Endpoint, Handler, Parameters
from nemo_like_aligner.serving.triton import run_triton
from nemo_like_aligner.serving.wire import Arrays, ModelStatus, RequestReader
from nemo_like_aligner.serving.work_queue import Operations, WorkQueue

ONE_INTEGER, ONE_STRING = (np.int64, (1,)), (bytes, (1,))
SHUTDOWN_IDLE_S = 6  # a connected trainer polls the status at a shorter interval


class Server(ABC):
    """Handlers run in threads on rank 0, and validate a request before any other rank receives it."""

    _endpoints: list[Endpoint]  # set by the subclass; excludes the status model

    def __init__(
        self, distributed: DistributedContext, config: ServerConfig, reader: RequestReader, operations: Operations
    ) -> None:
        self._distributed, self._config, self._reader = distributed, config, reader
        self._start_id, self._last_request_time = uuid.uuid4().hex, time.monotonic()
        self._queue = WorkQueue(distributed, operations, config.max_queue_delay_microseconds / 1e6)

    @abstractmethod
    def _get_model_status(self) -> ModelStatus: ...

    def serve(self) -> None:
        if self._distributed.rank:
            return self._queue.process_requests()
        status = Endpoint(STATUS_MODEL, self._handle_status, {"vocabulary_size": ONE_INTEGER}, {"status": ONE_STRING})
        endpoints = [replace(x, handle=partial(self._handle_request, x.handle)) for x in [*self._endpoints, status]]
        with run_triton(endpoints, self._config.host, self._config.port) as check_alive:
            self._queue.process_requests(partial(self._should_stop, check_alive))

    def _should_stop(self, check_alive: Callable[[], None]) -> bool:
        """A shutdown waits until no client is connected, so that an actor can finish its step and save."""
        check_alive()
        is_idle = time.monotonic() >= self._last_request_time + SHUTDOWN_IDLE_S
        return is_idle and self._distributed.supervisor.is_shutdown_requested()

    def _handle_request(self, handle: Handler, request: Arrays, parameters: Parameters) -> Arrays:
        self._last_request_time = time.monotonic()
        if parameters.get("start_id", self._start_id) != self._start_id:
            raise UserError("this server has been restarted since the client connected: restart the client too")
        return handle(request, parameters)

    def _handle_status(self, request: Arrays, _: Parameters) -> Arrays:
        """Bypasses the queue, so that it responds while the engine is busy."""
        status = self._reader.get_status(int(request["vocabulary_size"][0]))
        status["start_id"], status["models"] = self._start_id, [*(x.name for x in self._endpoints), STATUS_MODEL]
        return {"status": encode_json({**status, **self._get_model_status()})}


def encode_json(value: object) -> np.ndarray:
    return np.array([json.dumps(value).encode()], object)
