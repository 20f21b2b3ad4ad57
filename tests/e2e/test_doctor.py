"""The `doctor` command on a broken installation."""

import shutil
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.serving.environment import PYTHON_VARIABLE
from tests.integration.test_doctor_checks import parse_results

NODE_CHECKS = ["versions", "devices", "shared memory", "PyTriton"]


def test_a_missing_pytriton_fails_the_command_and_skips_no_other_check(capsys, monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, sys.executable)  # this environment has no PyTriton
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**26, total=2**26))  # Docker's default
    with pytest.raises(UserError, match=r"failed: PyTriton$"):
        cli.run("doctor", ["--accelerator", "cpu"])
    results = parse_results(capsys.readouterr().out)
    assert list(results) == NODE_CHECKS  # the ranks print their results; only a skipped rank check would be here
    assert [status for status, _ in results.values()] == ["ok", "ok", "warning", "FAILED"]
    assert f"torch {metadata.version('torch')}" in results["versions"][1]
    assert "--shm-size" in results["shared memory"][1]
    assert f"{PYTHON_VARIABLE}={sys.executable} cannot run PyTriton" in results["PyTriton"][1]
