"""The overrides in compose.yaml are valid and consistent."""

import re
from pathlib import Path

import yaml

from nemo_like_aligner.jobs.commands import get_commands
from nemo_like_aligner.serving import TOKEN_VARIABLE

ROOT = Path(__file__).parents[3]


def test_compose_points_the_actor_at_the_critic():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    assert set(services) == {"actor", "critic"}
    for name, service in services.items():
        args = [re.sub(r"\$\{\w+:-(.*)\}", r"\1", arg) for arg in service["entrypoint"] + service["command"]]
        job_config, _ = get_commands()["run_ppo"].load_config(args[args.index("run_ppo") + 1 :])
        assert job_config.side == name
        assert job_config.actor.remote.critic.ip == job_config.actor.critic.server.host == "critic"
        assert job_config.listen_port and service["shm_size"] and "ports" not in service
        assert service["environment"][TOKEN_VARIABLE].startswith(f"${{{TOKEN_VARIABLE}:?")  # no default
