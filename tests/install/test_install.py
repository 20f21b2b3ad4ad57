"""A new user's installation: no constraints file, an empty cache, and no other Python. It downloads several GB."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from nemo_like_aligner.serving.environment import PYTHON_VARIABLE
from tests.e2e.test_launch import get_ppo_overrides
from tests.harness import ROOT, read_jsonl


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_run_ppo_works_outside_the_checkout(source, policy, reward_model, prompts, tmp_path):
    """Installs the committed HEAD."""
    requirement, bin_directory = f"git+{ROOT.as_uri()}", tmp_path / "environment/bin"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", requirement], cwd=tmp_path, check=True)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(bin_directory.parent, with_pip=True, symlinks=True)
    subprocess.run([bin_directory / "pip", "install", "-q", requirement], check=True)

    (bin_directory / "bash").symlink_to(shutil.which("bash"))  # Triton starts its backend through it
    variables = {"PATH": str(bin_directory), "XDG_CACHE_HOME": str(tmp_path / "cache"), PYTHON_VARIABLE: ""}
    command = ["nemo-like-aligner", "run_ppo", *get_ppo_overrides(policy, reward_model, prompts, 2)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables | {"PYTHONPATH": ""}, check=True)
    assert len(read_jsonl(tmp_path / "nemo_experiments/megatron_gpt_ppo_actor/metrics.jsonl")) == 2
    assert any(tmp_path.glob("cache/nemo_like_aligner/pytriton-*/base/conda-meta/python-3.12*"))
    shutil.rmtree(bin_directory.parent)
