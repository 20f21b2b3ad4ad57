"""PyTriton's clients, which have no build for this Python, called in the front end's environment."""

import atexit
import functools
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

if __name__ == "__main__":  # the front end's Python is too old to import the package
    sys.path.append(str(Path(__file__).parents[1] / "nemo_like_aligner/serving"))
    from frontend.codec import encode_message, read_message, write_message
else:
    from nemo_like_aligner.serving.environment import prepare_frontend_python
    from nemo_like_aligner.serving.frontend.codec import encode_message, read_message, write_message

START_LOCK = threading.Lock()


class StockClientError(Exception):
    """The message starts with the name of PyTriton's exception class."""


def call_model(address, model, inputs, *, batched=True, parameters=None, token=None, futures=False):
    """Through ModelClient, or with `futures` through FuturesModelClient, which NeMo-Aligner's clients use."""
    with START_LOCK:
        socket_path = start_worker()
    header = {"address": address, "model": model, "batched": batched, "parameters": parameters, "token": token}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path)
        with connection.makefile("rwb") as stream:
            write_message(stream, encode_message(header | {"futures": futures}, inputs))
            header, outputs = read_message(stream)
    if "error" in header:
        raise StockClientError(header["error"])
    return outputs


@functools.cache
def start_worker():
    """Returns the worker's socket path. The worker exits when its stdin closes."""
    command = [prepare_frontend_python(), "-E", "-m", "tests.stock_client"]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])
    atexit.register(worker.communicate)
    return worker.stdout.readline().decode().strip()


def run_worker():
    from pytriton.client import FuturesModelClient, ModelClient

    def run_inference(header, inputs):
        options = {} if header["futures"] else {"access_token": header["token"]}
        client_class = FuturesModelClient if header["futures"] else ModelClient
        with client_class(header["address"], header["model"], init_timeout_s=60, **options) as client:
            infer = client.infer_batch if header["batched"] else client.infer_sample
            result = infer(**inputs, parameters=header["parameters"])
            return result.result() if header["futures"] else result

    def handle_connection(connection):
        with connection, connection.makefile("rwb") as stream:
            try:
                response = encode_message({}, run_inference(*read_message(stream)))
            except Exception as error:
                response = encode_message({"error": f"{type(error).__name__}: {error}"}, {})
            write_message(stream, response)

    def accept_connections(listener):
        while True:
            threading.Thread(target=handle_connection, args=(listener.accept()[0],), daemon=True).start()

    with tempfile.TemporaryDirectory() as directory:
        listener = socket.create_server(f"{directory}/socket", family=socket.AF_UNIX)
        threading.Thread(target=accept_connections, args=(listener,), daemon=True).start()
        print(listener.getsockname(), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    run_worker()
