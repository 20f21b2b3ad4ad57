"""The checks that run before a server loads its weights."""

import shutil

import pytest

from nemo_like_aligner import UserError, cli
from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.serving import TOKEN_VARIABLE
from nemo_like_aligner.serving.environment import PYTHON_VARIABLE
from tests.harness import get_layout_overrides, read_jsonl
from tests.models import edit_json


def test_only_jobs_with_a_server_need_pytriton_and_they_fail_before_weights_load(
    policy, reward_model, prompts, tmp_path, monkeypatch
):
    monkeypatch.setenv(PYTHON_VARIABLE, "/missing/python")
    monkeypatch.chdir(tmp_path)
    restore, port = "pretrained_checkpoint.restore_from_path", find_free_port()
    ppo_overrides = [f"actor.{restore}={policy}", f"critic.{restore}={reward_model}", "actor.trainer.ppo.max_steps=1"]
    ppo_overrides += [f"actor.model.data.data_prefix.train={prompts}", "actor.exp_manager.explicit_log_dir=ppo"]
    ppo_overrides += ["actor.model.ppo={num_rollout_samples: 2, length_params: {max_length: 2}}"]
    cli.run(
        "run_ppo", [*ppo_overrides, *get_layout_overrides("one", "actor."), "actor.remote_critic_rm.in_process=true"]
    )
    assert len(read_jsonl("ppo/metrics.jsonl")) == 1

    # Loading these weights would raise another error.
    policy, reward_model = (shutil.copytree(model, tmp_path / model.name) for model in (policy, reward_model))
    for model in (policy, reward_model):
        edit_json(model / "config.json", intermediate_size=40)
    for command, overrides in {
        "serve_reward_model": [f"rm_model_file={reward_model}", f"inference.port={port}"],
        "serve_ppo_critic": [f"{restore}={reward_model}", f"trainer.ppo.port={port}"],
        "serve_policy": [f"{restore}={policy}", f"inference.port={port}"],
    }.items():
        with pytest.raises(UserError, match="cannot run PyTriton"):
            cli.run(command, overrides)
    monkeypatch.setattr("nemo_like_aligner.jobs.commands.launch_jobs", pytest.fail)  # no rank starts
    with pytest.raises(UserError, match="cannot run PyTriton"):
        cli.run("run_ppo", ppo_overrides)


@pytest.mark.parametrize("name", ["org/name", 123])
def test_a_model_name_that_triton_cannot_load_is_a_config_error(name):
    with pytest.raises(UserError, match=r"inference\.model_name.*letters, digits"):
        cli.run("serve_reward_model", ["rm_model_file=unused", f"inference.model_name={name}"])


def test_a_non_loopback_address_requires_a_token(reward_model, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with pytest.raises(UserError, match=f"set {TOKEN_VARIABLE}"):
        cli.run("serve_reward_model", [f"rm_model_file={reward_model}", "inference.host=0.0.0.0"])
