"""The model file of Triton's Python backend, which runs it in one process for each model."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as backend

from .codec import encode_message, read_message, write_message


class TritonPythonModel:
    """Forwards requests to the rank. Many are in flight at once, so that the rank can batch them."""

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        parameters = {name: parameter["string_value"] for name, parameter in config["parameters"].items()}
        self._name, self._socket_path = args["model_name"], parameters["socket_path"]
        self._output_dtypes = {x["name"]: backend.triton_string_to_numpy(x["data_type"]) for x in config["output"]}
        in_flight = int(parameters["in_flight"])
        self._pool, self._semaphore = ThreadPoolExecutor(in_flight), threading.Semaphore(in_flight)
        self._thread_state = threading.local()

    def execute(self, requests: list) -> None:
        for request in requests:
            self._semaphore.acquire()  # further requests stay in Triton's queue, outside shared memory
            future = self._pool.submit(self._send_response, request, request.get_response_sender())
            future.add_done_callback(lambda _: self._semaphore.release())

    def finalize(self) -> None:
        self._pool.shutdown()

    def _send_response(self, request: Any, sender: Any) -> None:
        try:
            response = self._forward_request(request)
        except Exception as error:
            vars(self._thread_state).clear()  # the stream may be in the middle of a message
            response = backend.InferenceResponse(error=backend.TritonError(f"cannot forward the request: {error!r}"))
        sender.send(response, backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _forward_request(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        header = {"model": self._name, "parameters": json.loads(request.parameters())}
        stream = self._get_stream()
        write_message(stream, encode_message(header, inputs))
        header, outputs = read_message(stream)
        if "error" in header:
            return backend.InferenceResponse(error=backend.TritonError(header["error"]))
        names = [name for name in request.requested_output_names() if name in outputs]
        arrays = {name: outputs[name].astype(self._output_dtypes[name], copy=False) for name in names}
        return backend.InferenceResponse([backend.Tensor(name, array) for name, array in arrays.items()])

    def _get_stream(self) -> Any:
        """Each thread has one connection, with one request on it at a time."""
        if not hasattr(self._thread_state, "stream"):
            with socket.socket(socket.AF_UNIX) as connection:  # it stays open until the stream is closed
                connection.connect(self._socket_path)
                self._thread_state.stream = connection.makefile("rwb")
        return self._thread_state.stream
