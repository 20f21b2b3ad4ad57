"""A real PyTriton front end: forwarding requests, concurrency and process lifetime."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from nemo_like_aligner import HttpClient, UserError
from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.serving.endpoints import Endpoint
from nemo_like_aligner.serving.triton import is_running, run_triton
from tests.harness import mark_slow_except, run_on_ranks
from tests.stock_client import call_model

SERVER_SCRIPT = """
import sys, time, numpy
from nemo_like_aligner.serving.endpoints import Endpoint
from nemo_like_aligner.serving.triton import run_triton
tensors = {"values": (numpy.int64, (-1,))}
endpoints = [Endpoint("reverse", lambda inputs, _: {"values": inputs["values"][::-1]}, tensors, tensors)]
endpoints += [Endpoint("broken", lambda inputs, _: 1 / 0, tensors, tensors)]
endpoints += [Endpoint("partial", lambda inputs, _: inputs, tensors, tensors | {"other": tensors["values"]})]
with run_triton(endpoints[: int(sys.argv[2])], "127.0.0.1", int(sys.argv[1])) as check_alive:
    print("serving", flush=True)
    while True:
        check_alive()
        time.sleep(0.1)
"""


@pytest.fixture
def server(request, tmp_path):
    """The parameter is the endpoint count. TMPDIR is too long for a socket address, and PYTHONPATH has numpy 2."""
    (temporary_directory := tmp_path / ("long name " * 12)).mkdir()
    variables = {"TMPDIR": str(temporary_directory), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SERVER_SCRIPT, str(port := find_free_port()), str(request.param)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        try:
            assert process.stdout.readline() == "serving\n", process.stderr.read()
            yield process, port
        finally:
            process.terminate()


@pytest.mark.parametrize("server", [3], indirect=True)
def test_large_tensors_round_trip_and_a_handler_error_fails_one_request(server):
    client, values = HttpClient("127.0.0.1", server[1]), np.arange(2**22)
    for _ in range(2):
        np.testing.assert_array_equal(client.infer("reverse", {"values": values}, "values")[0], values[::-1])
        with pytest.raises(UserError, match=r"^broken at \S+ ZeroDivisionError: division by zero$"):
            client.infer("broken", {"values": values[:1]}, "values")
    assert client.infer("reverse", {"values": values[:0]}, "values")[0].shape == (0,)
    with pytest.raises(UserError, match=r"returned \['values'\], but not \['other'\]"):
        client.infer("partial", {"values": values[:1]}, "values", "other")


@pytest.mark.parametrize(
    "killed_process", mark_slow_except(["rank", "front end", "tritonserver", "backend"], "rank", "tritonserver")
)
@pytest.mark.parametrize("server", [1], indirect=True)
def test_if_one_process_is_killed_the_others_exit(killed_process, server):
    process, port = server
    rank = psutil.Process(process.pid)
    (frontend,), descendants = rank.children(), rank.children(recursive=True)
    (tritonserver,) = frontend.children()
    processes = {
        "rank": rank,
        "front end": frontend,
        "tritonserver": tritonserver,
        "backend": tritonserver.children()[0],
    }
    processes[killed_process].kill()
    assert process.wait(60) != 0
    assert killed_process == "rank" or "Triton has died" in process.stderr.read()
    assert not any(map(is_running, psutil.wait_procs(descendants, timeout=20)[1]))
    socket.create_server(("127.0.0.1", port)).close()
    assert killed_process in ("tritonserver", "backend") or not list(Path("/dev/shm").glob(f"pytrtion{frontend.pid}-*"))


def send_concurrent_requests(distributed, port, in_flight):
    def echo_request(request, _):
        barrier.wait(30)
        return request

    def send_request(value):
        return call_model(f"127.0.0.1:{port}", "echo", {"value": np.array([value])}, batched=False)["value"].item()

    barrier, tensors = threading.Barrier(in_flight), {"value": (np.int64, (1,))}
    signal.signal(signal.SIGUSR1, lambda *_: None)
    endpoint = Endpoint("echo", echo_request, tensors, tensors, in_flight=in_flight)
    with run_triton([endpoint], "127.0.0.1", port), ThreadPoolExecutor(2 * in_flight) as pool:
        children = psutil.Process().children(recursive=True)
        for child in children:
            child.send_signal(signal.SIGUSR1)  # as SLURM does
        return len(children), list(pool.map(send_request, range(2 * in_flight)))


def test_three_processes_hold_many_requests_in_flight_and_survive_sigusr1():
    assert run_on_ranks(1, send_concurrent_requests, find_free_port(), 12) == (3, list(range(24)))
