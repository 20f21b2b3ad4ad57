"""Fault injection: when a process is killed or suspended, its dependents exit promptly and report the cause."""

import os
import signal
import socket
import time
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.serving import TOKEN_VARIABLE
from nemo_like_aligner.serving.http import HttpClient
from nemo_like_aligner.serving.triton import is_running
from tests.harness import ROOT, get_layout_overrides, start_script

REWARDS_FILE, TOKEN = ROOT / "tests/toy_rewards.py", "a-secret-for-this-test"
BLOCKING_REWARD = f"rewards=[{{function: {REWARDS_FILE}:score_after_delay}}]"


@pytest.fixture
def port():
    return find_free_port()


@pytest.fixture
def actor_overrides(policy, prompts, port, tmp_path):
    overrides = [f"pretrained_checkpoint.restore_from_path={policy}", f"model.data.data_prefix.train={prompts}"]
    overrides += ["model.ppo={num_rollout_samples: 2, length_params: {max_length: 2}}", *get_layout_overrides("one")]
    overrides += [f"remote_critic_rm={{timeout_s: 120, critic: {{port: {port}}}}}"]
    return [*overrides, f"exp_manager.exp_dir={tmp_path}"]


@pytest.fixture
def critic_overrides(reward_model, port):
    return [f"pretrained_checkpoint.restore_from_path={reward_model}", f"trainer.ppo.port={port}"]


def wait_for_log_text(text, log, process):
    while text not in log.read_text():
        assert process.poll() is None, log.read_text()
        time.sleep(0.1)


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def find_tritonserver(process):
    return next(x for x in list_descendants(process) if x.name() == "tritonserver")


def assert_exited(descendants, port):
    assert not any(map(is_running, psutil.wait_procs(descendants, timeout=60)[1]))
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.slow
def test_an_actor_waits_for_its_server_ignores_proxies_and_exits_when_a_server_rank_dies(
    actor_overrides, critic_overrides, port, tmp_path
):
    actor_log, critic_log = tmp_path / "actor.log", tmp_path / "critic.log"
    with ExitStack() as stack:
        proxy = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
        env |= {"http_proxy": address, "HTTP_PROXY": address}
        overrides, ready = [*actor_overrides, BLOCKING_REWARD], "waiting for up to 120 s"
        actor = stack.enter_context(start_script("train_gpt_ppo_actor", overrides, actor_log, ready, env=env))
        overrides = [*critic_overrides, *get_layout_overrides("pp2")]
        critic = stack.enter_context(start_script("serve_ppo_critic", overrides, critic_log, env=env))
        wait_for_log_text("thinking", actor_log, actor)  # the reward function blocks for ten minutes
        descendants = list_descendants(critic) + list_descendants(actor)
        rank_0 = find_tritonserver(critic).parent().parent()
        next(process for process in rank_0.parent().children() if process != rank_0).kill()
        assert (actor.wait(60), critic.wait(60)) == (1, 1)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert_exited(descendants, port)
    assert f"the server at 127.0.0.1:{port} has died" in actor_log.read_text()
    assert "rank 1 of serve_ppo_critic was killed by SIGKILL" in critic_log.read_text()


def suspend_server(prompt, response, pid):
    """A reward function that suspends the server's process, and then blocks."""
    psutil.Process(pid).suspend()
    time.sleep(600)


def test_a_critic_with_a_token_detects_other_clients_and_is_then_suspended_and_orphaned(
    actor_overrides, critic_overrides, port, tmp_path, monkeypatch
):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    client, save_request = HttpClient("127.0.0.1", port, 30), {"dummy_var": np.zeros(1, np.int64)}
    overrides = [*critic_overrides, *get_layout_overrides("one")]
    with start_script("serve_ppo_critic", overrides, tmp_path / "critic.log") as critic:
        with monkeypatch.context() as patch:
            patch.setenv(TOKEN_VARIABLE, "an-incorrect-token")
            for model in ("reward_model", "critic_infer", "critic_train", "critic_save", "status"):
                with pytest.raises(UserError, match=f"set {TOKEN_VARIABLE}"):
                    client.infer(model, save_request)
        with pytest.raises(UserError, match="has been restarted"):
            client.infer("critic_save", save_request, "status", start_id="an earlier one")
        rewards = f"rewards=[{{function: {REWARDS_FILE}:send_critic_update, port: {port}}}]"
        with pytest.raises(UserError, match="the critic is at step 2, not 0"):
            cli.run("train_gpt_ppo_actor", [*actor_overrides, rewards])
        cli.run("train_gpt_ppo_actor", [*actor_overrides, "trainer.ppo.max_steps=1"])  # restores the critic to step 0

        tritonserver, start_time = find_tritonserver(critic), time.monotonic()
        rewards = f"rewards=[{{function: {__name__}:suspend_server, pid: {tritonserver.pid}}}]"
        try:
            with pytest.raises(UserError, match="is unresponsive") as error:
                cli.run("train_gpt_ppo_actor", [*actor_overrides, rewards, "remote_critic_rm.timeout_s=5"])
        finally:
            tritonserver.resume()
        assert time.monotonic() < start_time + 90 and TOKEN not in str(error.value)

        descendants = list_descendants(critic)
        critic.kill()
        assert_exited(descendants, port)
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_busy_rank_without_a_launcher_detects_a_dead_peer(policy, prompts, port, tmp_path):
    overrides = [f"pretrained_checkpoint.restore_from_path={policy}", f"model.data.data_prefix.train={prompts}"]
    overrides += ["model.rs={num_rollout_samples: 2, length_params: {max_length: 2}}", *get_layout_overrides("pp2")]
    overrides += [BLOCKING_REWARD]
    env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}

    def start_rank(index, ready):
        rank_env = env | {"RANK": str(index), "LOCAL_RANK": str(index)}
        return start_script("train_gpt_rs_actor", overrides, tmp_path / f"{index}.log", ready, env=rank_env)

    with start_rank(1, "") as rank_1, start_rank(0, "thinking") as rank_0:
        sockets = psutil.Process(rank_0.pid).net_connections()
        assert {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        rank_1.send_signal(signal.SIGKILL)
        assert rank_0.wait(60) == 1
    assert (tmp_path / "0.log").read_text().endswith("rank 1 has died\n")
