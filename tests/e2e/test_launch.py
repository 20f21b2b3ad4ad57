"""Starting and stopping jobs: from a checkout, under torchrun and from a wheel."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.serving.triton import is_running
from tests.harness import ROOT, get_layout_overrides, get_script_command, mark_slow_except, read_jsonl, start_script


def get_ppo_overrides(policy, reward_model, prompts, step_count):
    return [
        f"actor.pretrained_checkpoint.restore_from_path={policy}",
        f"critic.pretrained_checkpoint.restore_from_path={reward_model}",
        f"actor.model.data.data_prefix={{train: [{prompts}]}}",
        "actor.model.ppo.num_rollout_samples=4",
        "actor.model.ppo.length_params.max_length=4",
        f"actor.trainer.ppo={{max_steps: {step_count}, max_epochs: {step_count}}}",
    ]


@pytest.mark.parametrize("stop_cause", mark_slow_except(["ctrl-c", "killed rank"], "killed rank"))
def test_run_ppo_stays_on_loopback_and_leaves_nothing_running(stop_cause, policy, reward_model, prompts, tmp_path):
    overrides = [
        *get_ppo_overrides(policy, reward_model, prompts, 10_000),
        *get_layout_overrides("pp3", "actor."),
        *get_layout_overrides("tp2", "critic."),
    ]
    log = tmp_path / "log"
    with start_script("run_ppo", overrides, log, ready="step 2/", start_new_session=True) as launcher:
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        sockets = [x for process in descendants for x in process.net_connections() if x.status == psutil.CONN_LISTEN]
        assert {x.laddr.ip for x in sockets} == {"127.0.0.1"}
        if stop_cause == "ctrl-c":
            os.killpg(launcher.pid, signal.SIGINT)
        else:
            next(process for process in descendants if process.name() == "tritonserver").parent().parent().kill()
        assert launcher.wait(60) == (130 if stop_cause == "ctrl-c" else 1)
    assert not any(map(is_running, psutil.wait_procs(descendants, timeout=40)[1]))
    text = log.read_text()
    assert stop_cause == "ctrl-c" or "rank 0 of serve_ppo_critic was killed by SIGKILL" in text
    for placement in [
        "rank 0 on",
        "cpu: embedding, layers 0-1 ",
        "cpu: layers 2-2 ",
        "cpu: layers 3-3, head",
        "TP rank 1",
    ]:
        assert placement in text


def test_ranks_under_torchrun_match_a_single_rank(policy, tmp_path):
    overrides = [f"pretrained_checkpoint.restore_from_path={policy}", "prompt=the cat", "length_params.max_length=9"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=static"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}", get_script_command("generate")[1]]
    torchrun_result, single_rank_result = (
        subprocess.run(
            command + overrides + get_layout_overrides(layout), capture_output=True, check=True, cwd=tmp_path
        )
        for command, layout in [(torchrun, "pp2"), (get_script_command("generate"), "one")]
    )
    assert b"rank 1 on" in torchrun_result.stderr
    assert all(line.startswith((b"[", b"  ")) for line in single_rank_result.stderr.splitlines()), (
        "a library wrote to stderr"
    )
    assert torchrun_result.stdout == single_rank_result.stdout and torchrun_result.stdout.strip()


@pytest.mark.slow
def test_a_wheel_runs_ppo_outside_the_checkout(policy, reward_model, prompts, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "nemo_experiments", "*.egg-info", "build"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    shutil.rmtree(source)
    assert (site / "nemo_like_aligner/serving/frontend/requirements.txt").exists()

    run_command = partial(subprocess.run, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    code = "import nemo_like_aligner; print(nemo_like_aligner.__file__)"
    assert run_command([sys.executable, "-c", code], capture_output=True, text=True).stdout.startswith(str(site))
    run_command([site / "bin/nemo-like-aligner", "run_ppo", *get_ppo_overrides(policy, reward_model, prompts, 2)])
    log_dir = tmp_path / "nemo_experiments/megatron_gpt_ppo_actor"
    assert len(read_jsonl(log_dir / "metrics.jsonl")) == 2
    assert (log_dir / "checkpoints/hf/model.safetensors").exists()
