"""The image's installation step with stub wheels, and its run_health_check check with a real server."""

import os
import re
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distribution

import psutil
import pytest

from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.serving import TOKEN_VARIABLE
from tests.harness import ROOT

NGC_TORCH = "2.11.0a0+eb65b36914.nv26.2"
TORCH_RANGE = re.search(r'"(torch>.*?)"', (ROOT / "setup.py").read_text())[1]
# Runs only Triton, which avoids the time to import torch.
SERVER_SCRIPT = """
import sys, numpy
from nemo_like_aligner.serving.endpoints import Endpoint
from nemo_like_aligner.serving.triton import run_triton
tensors = {"value": (numpy.int64, (1,))}
with run_triton([Endpoint("echo", lambda arrays, _: arrays, tensors, tensors)], "127.0.0.1", int(sys.argv[1])):
    print("serving", flush=True)
    sys.stdin.read()
"""


def create_package_files(name, version, requires=()):
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{name}/__init__.py": f"version = {version!r}",
        f"{info}/METADATA": "\n".join(fields + [f"Requires-Dist: {x}" for x in requires]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


def install_on_stub_base(directory, requires, apex_code=""):
    """The base environment imitates NGC's: a pre-release of torch, Apex, numpy 2.1, and a constraint on protobuf."""
    venv.create(directory / "base", symlinks=True)
    site = next(directory.glob("base/lib/*/site-packages"))
    (site / "pip").symlink_to(distribution("pip").locate_file("pip"))
    base = (
        create_package_files("torch", NGC_TORCH)
        | create_package_files("numpy", "2.1.0")
        | create_package_files("apex", "0.1")
    )
    base |= create_package_files("protobuf", "5")
    for path, text in (base | {"apex/optimizers.py": apex_code}).items():
        (site / path).parent.mkdir(exist_ok=True)
        (site / path).write_text(text)
    index = [("torch", "2.16.0", []), ("numpy", "2.6.0", []), ("protobuf", "7", []), ("app", "1", requires)]
    for name, version, requirements in index:
        with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in create_package_files(name, version, requirements).items():
                wheel.writestr(path, text)
    (directory / "ngc.txt").write_text("protobuf==5")
    environment = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": directory, "PIP_CONSTRAINT": directory / "ngc.txt"}
    command = [directory / "base/bin/python", ROOT / "docker/install.py", ROOT / "constraints.txt", "unused", "app"]
    result = subprocess.run(command, env=environment | {"PIP_CONFIG_FILE": os.devnull}, capture_output=True, text=True)
    return result, {path.stem for path in site.glob("*.dist-info")}


def test_the_install_keeps_a_pre_release_of_torch_and_the_base_numpy(tmp_path):
    result, installed = install_on_stub_base(tmp_path, [TORCH_RANGE, "numpy>=2", "protobuf>=7"])
    assert result.returncode == 0, result.stderr
    assert installed == {f"torch-{NGC_TORCH}", "apex-0.1", "numpy-2.1.0", "protobuf-7", "app-1"}


def test_the_install_fails_rather_than_replace_torch(tmp_path):
    result, installed = install_on_stub_base(tmp_path, ["torch>=2.16", "protobuf>=7"])
    assert result.returncode == 1 and "change BASE_IMAGE" in result.stderr
    assert installed == {f"torch-{NGC_TORCH}", "apex-0.1", "numpy-2.1.0", "protobuf-5"}


def test_the_install_fails_if_it_breaks_apex(tmp_path):
    result, _ = install_on_stub_base(
        tmp_path, ["protobuf>=7"], apex_code="import protobuf; assert protobuf.version == '5'"
    )
    assert result.returncode == 1 and "broke the base image's apex.optimizers" in result.stderr


def run_health_check(process):
    result = subprocess.run([sys.executable, ROOT / "docker/healthcheck.py", str(process.pid)], capture_output=True)
    return result.returncode, result.stderr.decode().strip()


@pytest.mark.parametrize(
    ("args", "status"),
    [(["run_ppo", "side=actor"], 0), (["run_ppo", "side=critic"], 1), (["examples/nlp/gpt/serve_ppo_critic.py"], 1)],
)
def test_only_a_server_is_unhealthy_without_triton(args, status):
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()", *args], stdin=subprocess.PIPE) as job:
        assert run_health_check(job) == (status, "Triton is not running" * status)


def test_a_server_with_a_token_is_healthy_until_its_triton_stops():
    command = [sys.executable, "-c", SERVER_SCRIPT, str(find_free_port()), "serve_reward_model"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {TOKEN_VARIABLE: "secret"}, **pipes) as server:
        assert "serving\n" in server.stdout
        assert run_health_check(server) == (0, "")
        (triton,) = [x for x in psutil.Process(server.pid).children(recursive=True) if x.name() == "tritonserver"]
        triton.terminate()
        assert run_health_check(server)[0] == 1
        server.communicate()  # Triton prints as it stops
