"""The checks that run in one process on each node."""

import os
import platform
import shutil
import signal
import time
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from nemo_like_aligner.serving.environment import prepare_frontend_python
from nemo_like_aligner.tools.doctor.results import FAILED, OK, WARNING, CheckResult

PROJECT, HOST, GIB = "nemo-like-aligner", "127.0.0.1", 2**30
REPORTED_PACKAGES = (PROJECT, "torch", "megatron-core", "transformers", "numpy", "transformer-engine", "apex")
MIN_SHARED_MEMORY = GIB  # for NCCL's buffers, and about three times Triton's largest request


def get_installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def check_versions() -> CheckResult:
    errors = []
    for requirement in map(Requirement, metadata.requires(PROJECT) or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            if not (version := get_installed_version(requirement.name)):
                errors.append(f"{requirement.name} is missing")
            elif not requirement.specifier.contains(version, prereleases=True):
                errors.append(f"{requirement.name} is {version}, not {requirement.specifier}")
    versions = [f"{name} {version}" for name in REPORTED_PACKAGES if (version := get_installed_version(name))]
    summary = ", ".join([f"Python {platform.python_version()}", *versions])
    if errors:
        return CheckResult(FAILED, f"{'; '.join(errors)}. Run `pip install .` in a clone. Installed: {summary}")
    return CheckResult(OK, summary)


def check_devices(devices: Sequence[str], accelerator: str) -> CheckResult:
    import torch

    from nemo_like_aligner.engine.memory import describe_device

    memory = {device: f"{describe_device(torch.device(device)).memory / GIB:.0f} GiB" for device in {"cpu", *devices}}
    host, cuda_version = f"{len(os.sched_getaffinity(0))} CPU cores with {memory['cpu']}", torch.version.cuda
    if "cpu" not in devices:
        gpu_counts = Counter(f"{torch.cuda.get_device_name(device)} with {memory[device]}" for device in devices)
        summary = ", ".join(f"{count} x {name}" for name, count in gpu_counts.items())
        return CheckResult(OK, f"{summary}, CUDA {cuda_version}; {host}")
    if accelerator != "cpu" and Path("/dev/nvidiactl").exists():
        driver_hint = f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {cuda_version}"
        hint = driver_hint if cuda_version else "Install a CUDA build of torch"
        return CheckResult(WARNING, f"{host}; there is an NVIDIA driver, but PyTorch detects no GPU. {hint}.")
    return CheckResult(OK, f"{host}; no GPU is used")


def check_shared_memory() -> CheckResult:
    usage = shutil.disk_usage("/dev/shm")
    text = f"{usage.free / GIB:.2f} of {usage.total / GIB:.2f} GiB free in /dev/shm"
    if usage.free < MIN_SHARED_MEMORY:
        hint = "Pass --shm-size=8g to `docker run`, or set `shm_size: 8g` in a Compose service."
        return CheckResult(WARNING, f"{text}; Triton and NCCL may need {MIN_SHARED_MEMORY // GIB} GiB. {hint}")
    return CheckResult(OK, text)


def check_pytriton(port: int, timeout_s: float) -> CheckResult:
    import numpy as np

    from nemo_like_aligner.serving import endpoints, http, triton

    tensors: endpoints.Tensors = {"values": (np.int64, (-1,))}
    endpoint = endpoints.Endpoint("square", lambda inputs, _: {"values": inputs["values"] ** 2}, tensors, tensors)
    request, client = {"values": np.arange(1000)}, http.HttpClient(HOST, port, timeout_s)
    python, previous_handler = prepare_frontend_python(), signal.getsignal(signal.SIGTERM)
    try:
        with triton.run_triton([endpoint], HOST, port):
            client.await_server(lambda: client.infer("square", request, "values"))
            start_time = time.monotonic()
            (squares,), elapsed_s = client.infer("square", request, "values"), time.monotonic() - start_time
    finally:
        signal.signal(signal.SIGTERM, previous_handler)  # run_triton does not restore it, and the launcher needs it
    if not np.array_equal(squares, request["values"] ** 2):
        return CheckResult(FAILED, f"the response is incorrect. Reinstall the environment of {python}.")
    return CheckResult(OK, f"a round trip on {HOST} takes {1000 * elapsed_s:.1f} ms, with {python}")
