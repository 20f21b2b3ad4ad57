"""Three hosts that share only the working directory: each has a separate network, TMPDIR and /dev/shm."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.serving import TOKEN_VARIABLE
from tests.harness import get_script_command, read_metrics

MOUNT_PRIVATE_TMPFS = 'mount -t tmpfs none /dev/shm && mount -t tmpfs none "$TMPDIR" && exec "$@"'


def run_ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    """Host n is 10.0.0.n, on a bridge in the first namespace."""
    names = [f"aligner-{os.getpid()}-{index}" for index in (1, 2, 3)]
    with ExitStack() as stack:
        for index, name in enumerate(names, 1):
            run_ip(f"netns add {name}")
            stack.callback(run_ip, f"netns delete {name}")
            if index == 1:
                run_ip(f"-n {name} link add eth0 type bridge")
            else:
                run_ip(f"-n {name} link add eth0 type veth peer name port{index} netns {names[0]}")
                run_ip(f"-n {names[0]} link set port{index} master eth0 up")
            run_ip(f"-n {name} address add 10.0.0.{index}/24 dev eth0")
            for link in ("eth0", "lo"):
                run_ip(f"-n {name} link set {link} up")
        yield names


def test_two_torchrun_nodes_train_against_a_server_on_a_third(hosts, policy, reward_model, prompts, tmp_path_factory):
    local_run, multi_host_run, temporary_directory = (
        tmp_path_factory.mktemp(name) for name in ("local", "multi", "tmp")
    )
    overrides = [
        f"actor.pretrained_checkpoint.restore_from_path={policy}",
        f"critic.pretrained_checkpoint.restore_from_path={reward_model}",
        f"actor.model.data.data_prefix={{train: [{prompts}]}}",
        "actor.model.ppo={num_rollout_samples: 4, length_params: {max_length: 4}}",
        "actor.trainer={precision: 32, ppo: {max_steps: 3}}",
        "critic.trainer.precision=32",
    ]
    cli.run("run_ppo", [*overrides, f"actor.exp_manager.explicit_log_dir={local_run}"])
    overrides += [f"actor.exp_manager.explicit_log_dir={multi_host_run}", "actor.model.pipeline_model_parallel_size=2"]
    overrides += ["critic.trainer.ppo.host=10.0.0.3", "actor.remote_critic_rm.critic.ip=10.0.0.3"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.0.0.1"]
    commands = [
        [*torchrun, f"--node-rank={node}", get_script_command("run_ppo")[1], *overrides, "side=actor"]
        for node in (0, 1)
    ]
    commands += [[*get_script_command("run_ppo"), *overrides, "side=critic"]]
    env = os.environ | {TOKEN_VARIABLE: "a-secret-for-this-test", "TMPDIR": str(temporary_directory)}
    with ExitStack() as stack:
        processes = []
        for host, command in zip(hosts, commands, strict=True):
            namespace_command = ["ip", "netns", "exec", host, "sh", "-c", MOUNT_PRIVATE_TMPFS, "sh", *command]
            processes.append(stack.enter_context(subprocess.Popen(namespace_command, env=env, cwd=multi_host_run)))
            stack.callback(processes[-1].terminate)
        assert [process.wait(240) for process in processes[:2]] == [0, 0]
    for role in (".", "critic"):
        expected = [pytest.approx(row, abs=1e-4) for row in read_metrics(local_run / role)]
        assert read_metrics(multi_host_run / role) == expected
