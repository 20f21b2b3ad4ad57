"""A server's models, and the Unix socket on which the PyTriton front end forwards their requests."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingUnixStreamServer
from typing import Any

import numpy as np

from nemo_like_aligner.common import UserError
from nemo_like_aligner.serving.frontend import codec
from nemo_like_aligner.serving.frontend.codec import Arrays, Header

log = logging.getLogger(__name__)
SHUTDOWN_POLL_INTERVAL_S = 0.1
Tensors = Mapping[str, tuple[type, tuple[int, ...]]]  # name -> type and declared shape
Parameters = Mapping[str, Any]  # of a request
Handler = Callable[[Arrays, Parameters], Arrays]  # inputs -> outputs


@dataclass(frozen=True)
class Endpoint:
    name: str
    handle: Handler
    inputs: Tensors
    outputs: Tensors
    batched: bool = False  # if true, all inputs are optional, and shapes omit the batch axis
    in_flight: int = 1  # the limit on concurrent requests, each on a thread

    def get_spec(self) -> Header:
        """For the front end, which declares the model to Triton."""
        spec: Header = {"batched": self.batched, "in_flight": self.in_flight}
        for key, tensors in (("inputs", self.inputs), ("outputs", self.outputs)):
            spec[key] = {name: (codec.get_datatype(np.dtype(dtype)), shape) for name, (dtype, shape) in tensors.items()}
        return spec

    def create_response(self, inputs: Arrays, parameters: Parameters) -> list[bytes | memoryview]:
        try:
            return codec.encode_message({}, self.handle(inputs, parameters))
        except UserError as error:
            log.warning("%s rejected a request: %s", self.name, error)
            return codec.encode_message({"error": str(error)}, {})
        except Exception as error:
            log.exception("%s failed on a request", self.name)
            return codec.encode_message({"error": f"{type(error).__name__}: {error}"}, {})


@contextmanager
def serve_endpoints(endpoints: Sequence[Endpoint], socket_path: Path) -> Iterator[None]:
    """Each connection has a thread. The permissions of `socket_path`'s directory decide who can connect."""
    by_name = {endpoint.name: endpoint for endpoint in endpoints}

    class ConnectionHandler(BaseRequestHandler):
        def handle(self) -> None:
            with suppress(EOFError, OSError), self.request.makefile("rwb") as stream:
                while True:
                    header, inputs = codec.read_message(stream)
                    codec.write_message(stream, by_name[header["model"]].create_response(inputs, header["parameters"]))
                    del inputs  # an idle connection must not hold its last request

    directory_fd = os.open(socket_path.parent, os.O_PATH)
    try:  # a socket address is limited to 107 bytes, which a long TMPDIR exceeds
        server = ThreadingUnixStreamServer(f"/proc/self/fd/{directory_fd}/{socket_path.name}", ConnectionHandler)
    finally:
        os.close(directory_fd)
    server.daemon_threads = True
    with server:
        threading.Thread(target=server.serve_forever, args=(SHUTDOWN_POLL_INTERVAL_S,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
