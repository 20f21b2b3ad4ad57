"""Finding and creating the Python environment of the PyTriton front end."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_like_aligner import UserError
from nemo_like_aligner.serving import environment
from nemo_like_aligner.serving.environment import PYTHON_VARIABLE, prepare_frontend_python


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Also disables the package indexes."""
    for name in (PYTHON_VARIABLE, "PIP_FIND_LINKS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"XDG_CACHE_HOME": tmp_path / "cache", "PIP_NO_INDEX": 1, "PIP_CONFIG_FILE": os.devnull}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(environment, "CONDA_CHANNEL", (tmp_path / "missing_channel").as_uri())
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def frontend_python():
    return prepare_frontend_python()


def test_concurrent_starts_create_the_environment_once(frontend_python, empty_cache, monkeypatch):
    def link_environment(directory):
        calls.append(directory)
        if len(calls) == 1:
            (directory / "bin").mkdir(parents=True)
            raise KeyboardInterrupt
        time.sleep(0.3)
        directory.mkdir()  # fails if the interrupted attempt's files remain
        for path in frontend_python.parents[1].iterdir():
            if path.name != "installed":
                (directory / path.name).symlink_to(path)

    calls = []
    monkeypatch.setattr(environment, "create_environment", link_environment)
    with pytest.raises(KeyboardInterrupt):
        prepare_frontend_python()
    with ThreadPoolExecutor(4) as pool:
        pythons = {future.result() for future in [pool.submit(prepare_frontend_python) for _ in range(4)]}
    assert len(calls) == 2 and pythons == {calls[0] / "bin/python"} and calls[0].is_relative_to(empty_cache)

    (calls[0] / "bin").unlink()  # as on a host that lacks the base interpreter
    with pytest.raises(UserError, match=f"Delete {calls[0]} to have it created again"):
        prepare_frontend_python()
    assert len(calls) == 2 and (calls[0] / "lib").exists()


def test_the_requirements_pin_every_dependency(frontend_python):
    command = [sys.executable, "-m", "pip", "--python", frontend_python, "check"]
    subprocess.run(command, env=environment.get_isolated_environ(), check=True)  # pip checks PYTHONPATH's packages too
    assert all("==" in line for line in environment.REQUIREMENTS_PATH.read_text().splitlines()[1:])


def test_the_variable_selects_an_environment_and_is_named_in_errors(frontend_python, empty_cache, monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, str(frontend_python))
    assert prepare_frontend_python() == frontend_python
    for python, cause in [("/missing/python", "No such file"), (frontend_python.resolve(), "no nvidia-pytriton")]:
        monkeypatch.setenv(PYTHON_VARIABLE, str(python))
        with pytest.raises(UserError, match=f"{PYTHON_VARIABLE}={python} cannot run PyTriton: .*{cause}"):
            prepare_frontend_python()
    assert not empty_cache.exists()


@pytest.mark.parametrize("has_python", [True, False])
def test_a_failed_installation_reports_the_manual_steps(has_python, frontend_python, empty_cache, monkeypatch):
    monkeypatch.setattr(environment, "_find_installed_python", lambda: frontend_python if has_python else None)
    cause = "No matching distribution" if has_python else "no Python 3.11 or 3.12 is on PATH"
    for _ in range(2):  # a failed installation is not marked as installed
        with pytest.raises(UserError, match=f"(?s)cannot create.*{cause}.*requirements.txt.*{PYTHON_VARIABLE}"):
            prepare_frontend_python()
