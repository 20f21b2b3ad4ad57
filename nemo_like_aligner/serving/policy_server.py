"""The policy server: one model, which takes a call as JSON."""

from nemo_like_aligner.serving import POLICY_MODEL
from nemo_like_aligner.serving.config import ServerConfig
from nemo_like_aligner.serving.endpoints import Endpoint, Parameters
from nemo_like_aligner.serving.policy_service import PolicyService
from nemo_like_aligner.serving.policy_wire import CallReader
from nemo_like_aligner.serving.server import ONE_STRING, Server, encode_json
from nemo_like_aligner.serving.wire import Arrays, ModelStatus
from nemo_like_aligner.serving.work_queue import Operation


def create_operations(service: PolicyService) -> dict[str, Operation]:
    return {
        "score": Operation(service.score, is_batchable=True),
        "generate": Operation(service.generate, is_batchable=True),
        "update": Operation.from_request_function(service.update),
        "save": Operation.from_request_function(service.save),
    }


class PolicyServer(Server):
    def __init__(self, config: ServerConfig, service: PolicyService, call_reader: CallReader) -> None:
        super().__init__(service.model.distributed, config, call_reader.reader, create_operations(service))
        self._service, self._call_reader = service, call_reader
        specs = {"request": ONE_STRING}, {"reply": ONE_STRING}
        self._endpoints = [Endpoint(POLICY_MODEL, self._handle_call, *specs, in_flight=config.max_concurrent_requests)]

    def _get_model_status(self) -> ModelStatus:
        return {"step": self._service.model.step_count}

    def _handle_call(self, request: Arrays, _: Parameters) -> Arrays:
        return {"reply": encode_json(self._queue.submit(*self._call_reader.read(request["request"][0])))}
