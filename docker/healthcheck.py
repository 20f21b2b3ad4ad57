"""Healthy unless the container runs a server that is not ready. The address is read from Triton's command line."""

import argparse
import sys
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import PurePath

import psutil

SERVER_ARGUMENTS = {"serve_reward_model", "serve_ppo_critic", "serve_policy", "side=critic"}
TIMEOUT_S = 5


def list_command_lines(root: psutil.Process) -> list[list[str]]:
    lines = []
    for process in [root, *root.children(recursive=True)]:
        try:
            lines.append(process.cmdline())
        except psutil.NoSuchProcess:
            continue
    return [line for line in lines if line]


def parse_triton_address(line: list[str]) -> tuple[str, int]:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--http-address")
    parser.add_argument("--http-port", type=int)
    flags = parser.parse_known_args(line[1:])[0]
    return flags.http_address, flags.http_port


def get_health_error(root: psutil.Process) -> str | None:
    lines = list_command_lines(root)
    if not SERVER_ARGUMENTS & {PurePath(arg).name.removesuffix(".py") for line in lines for arg in line}:
        return None
    addresses = [parse_triton_address(line) for line in lines if PurePath(line[0]).name == "tritonserver"]
    for host, port in addresses:
        try:
            with closing(HTTPConnection(host, port, timeout=TIMEOUT_S)) as connection:  # it ignores http_proxy
                connection.request("GET", "/v2/health/ready")
                if (status := connection.getresponse().status) != 200:
                    return f"{host}:{port} is not ready: HTTP {status}"
        except (OSError, HTTPException) as error:
            return f"{host}:{port} does not respond: {error}"
    return None if addresses else "Triton is not running"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pid", type=int, help="the container's first process")
    sys.exit(get_health_error(psutil.Process(parser.parse_args().pid)))
