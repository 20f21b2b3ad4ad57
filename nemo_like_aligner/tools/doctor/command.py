"""`nemo-like-aligner doctor`: runs the node checks, then the rank checks."""

import argparse
import logging
import socket
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from nemo_like_aligner.common import UserError
from nemo_like_aligner.launch import cluster, processes
from nemo_like_aligner.launch.rank import Job
from nemo_like_aligner.serving import environment
from nemo_like_aligner.tools import parse_positive_integer
from nemo_like_aligner.tools.doctor import node, results
from nemo_like_aligner.tools.doctor.results import CheckReport, CheckResult

CPU_RANK_COUNT = 2
DEVICE_HINT = "Check the output of nvidia-smi; `docker run` needs --gpus all, and srun needs --gpus-per-node."


def main(description: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("doctor", description=description)
    add_flag = parser.add_argument
    add_flag("--accelerator", choices=["auto", "gpu", "cpu"], default="auto", help="default: a GPU if there is one")
    add_flag("--devices", type=parse_positive_integer, help=f"rank count; default: all GPUs, or {CPU_RANK_COUNT}")
    add_flag("--no-transformer-engine", action="store_true", help="as with model.transformer_engine=false")
    add_flag("--timeout", type=parse_positive_integer, default=60, help="seconds to wait for a peer; default: 60")
    args = parser.parse_args(arguments)

    logging.getLogger("nemo_like_aligner").setLevel(logging.ERROR)
    environment.log.setLevel(logging.INFO)  # it logs the installation of PyTriton
    with tempfile.TemporaryDirectory(prefix="doctor-") as directory, warnings.catch_warnings(action="ignore"):
        report, rank_info = CheckReport(Path(directory)), cluster.get_rank_info()
        if not rank_info or rank_info.local_rank == 0:
            _run_node_checks(args, report, f"{socket.gethostname()}: " if rank_info else "")
        if "devices" not in report.list_failed_checks():
            _launch_rank_checks(args, report)
        for name in report.list_pending_checks():
            skipped = CheckResult(results.SKIPPED, "it depends on a failed check")
            report.add_result(name, skipped, verbose=not rank_info or rank_info.rank == 0)
        if failed := report.list_failed_checks():
            raise UserError(f"these checks failed: {', '.join(failed)}")


def _run_node_checks(args: argparse.Namespace, report: CheckReport, prefix: str) -> None:
    for name, check, hint in [
        ("versions", node.check_versions, results.REINSTALL_HINT),
        ("devices", lambda: node.check_devices(_select_devices(args), args.accelerator), DEVICE_HINT),
        ("shared memory", node.check_shared_memory, "Triton and NCCL need a tmpfs at /dev/shm."),
        ("PyTriton", lambda: node.check_pytriton(cluster.find_free_port(), args.timeout), "Only the servers need it."),
    ]:
        status, text = results.run_check(check, hint)
        report.add_result(name, CheckResult(status, prefix + text))


def _launch_rank_checks(args: argparse.Namespace, report: CheckReport) -> None:
    function, config = f"{__package__}.ranks:run_rank_checks", (not args.no_transformer_engine, report)
    try:
        job = Job("doctor", function, config, _select_devices(args), collective_timeout_s=args.timeout)
        processes.launch_jobs([job])
    except Exception as error:
        failure = CheckResult(results.FAILED, results.format_failure(error, "The ranks have exited."))
        report.add_result(next(iter(report.list_pending_checks()), "ranks"), failure)


def _select_devices(args: argparse.Namespace) -> list[str]:
    gpu_count = processes.get_gpu_count("cpu" if args.accelerator == "cpu" else "auto")
    if not gpu_count and args.accelerator == "gpu":
        raise UserError("--accelerator is gpu, but PyTorch detects no GPU")
    if not gpu_count:
        return ["cpu"] * (args.devices or CPU_RANK_COUNT)
    if (args.devices or 0) > gpu_count:
        raise UserError(f"--devices is {args.devices}, but there are {gpu_count} GPUs")
    return [f"cuda:{index}" for index in range(args.devices or gpu_count)]
