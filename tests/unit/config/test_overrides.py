"""Overrides and config files become frozen, typed configs, or raise a UserError that names the cause."""

import hydra
import pydantic
import pytest
import yaml
from omegaconf import OmegaConf

from nemo_like_aligner import UserError, cli
from nemo_like_aligner.common.config import nest_values
from nemo_like_aligner.jobs.commands import get_commands

COMMANDS = get_commands()


def load_values(command, overrides):
    return COMMANDS[command].load_config(overrides)[0].get_values()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("++actor.model.ppo.ratio_esp=0.1", "nearest is actor.model.ppo.ratio_eps"),
        ("actor.model.global_batch_size=0", "actor.model.global_batch_size=0 is invalid: .* greater than 0"),
        ("actor.model.global_batch_size=true", "=True is invalid: .* valid integer"),
        ("actor.model.global_batch_size=null", "=None is invalid"),
        ("actor.model.optim.lr=nan", "finite number"),
        ("actor.model.ppo.sampling_params.temperature=0", "use_greedy"),
        ("critic.trainer.precision=16", "critic.trainer.precision=16 is invalid: .* 'auto', 'bf16'"),
        ("actor.trainer.ppo.use_absolute_kl=maybe", "valid boolean"),
        ("++actor.model.peft.peft_scheme=ptuning", "'none', 'lora'"),
        ("actor.model.context_parallel_size=2", "not supported"),
        ("actor.model.seed=${nowhere}", "nowhere"),
        ("++actor.model.activations_checkpoint_granularty=full", "nearest is actor.model.activations_checkpoint_gran"),
        ("++actor.modle.trt_llm.enable=true", "unknown key"),
        ("++actor.model.data.train_ds.drop_last=false", "not supported"),
        ("actor.trainer.devices={}", "valid integer"),
        ("actor.remote_critic_rm.critic.ip=http://127.0.0.1", "no http://"),
        ("critic.model={forward_mbs: 1, forward_micro_batch_size: 4}", "alias of .*: set only one"),
        ("actor.model.optim=3", "actor.model.optim"),
        # Hydra's own entry point exits the process for these.
        ("actor.model.seed=[1", r"seed=\[1"),
        ("actor.model.seed=1,2", "seed=1,2"),
        ("actor.model.seed", "actor.model.seed"),
        ("~nowhere", "nowhere"),
        ("--config-name=nowhere", "nowhere"),
        ("--config-path", "expected one argument"),
        ("--nowhere", "unknown flag"),
        ("--multirun", "not supported"),
    ],
)
def test_an_invalid_override_raises(override, message):
    with pytest.raises(UserError, match=message):
        cli.run("run_ppo", [override])


def test_critic_keys_that_the_actor_does_not_read_are_listed():
    keys, command = ["critic.model.optim.lr=0.1", "critic.trainer.devices=8"], COMMANDS["train_gpt_ppo_actor"]
    assert len(command.load_config(keys)[1]) == 2
    assert command.load_config([*keys, "remote_critic_rm.in_process=true"])[1] == ["critic.trainer.devices"]


def test_keys_for_nemo_internals_are_accepted_and_listed():
    keys = ["++model.mcore_gpt=True", "remote_critic_rm.pad_to_length=2048", "exp_manager.create_wandb_logger=False"]
    config, unused_keys = COMMANDS["train_gpt_ppo_actor"].load_config([*keys, "+model.seed=7"])
    assert sorted(unused_keys) == ["model.mcore_gpt", "remote_critic_rm.pad_to_length"]
    assert config.model.seed == 7


@pytest.mark.parametrize(("text", "expected"), [("'a, b'", "a, b"), ('"a" or "b"', '"a" or "b"'), ("12", "12")])
def test_one_pair_of_quotes_around_a_prompt_is_removed(text, expected):
    assert load_values("generate", [f"prompt={text}"])["prompt"] == expected


def test_a_config_file_overrides_the_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "user.yaml").write_text("model:\n  global_batch_size: 3\ntrainer:\n  rm:\n    val_check_interval: 7\n")
    values = load_values("train_reward_model", ["--config-path", ".", "--config-name=user", "model.seed=5"])
    assert [values[key] for key in ("model.global_batch_size", "model.seed", "trainer.rm.save_interval")] == [3, 5, 7]
    assert [path.name for path in tmp_path.iterdir()] == ["user.yaml"]


@pytest.mark.parametrize("content", ["model: [1", "- 1\n- 2", "model: 3"])
def test_a_malformed_config_file_raises(content, tmp_path):
    (tmp_path / "gpt_sft.yaml").write_text(content)
    with pytest.raises(UserError):
        load_values("train_gpt_sft", [f"--config-path={tmp_path}"])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_saved_config_loads_to_the_same_values(name, tmp_path):
    values = load_values(name, [])
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(nest_values(values)))
    config, unused_keys = COMMANDS[name].load_config([f"--config-path={tmp_path}", "--config-name=config"])
    assert (config.get_values(), unused_keys) == (values, [])
    assert values.keys() == COMMANDS[name].schema.options.keys()


def test_a_config_is_frozen():
    config, _ = COMMANDS["train_gpt_sft"].load_config([])
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.optimizer.lr = 1.0
    assert config.replace_values({"model.optim.lr": 1.0}).optimizer.lr == 1.0
    assert config.optimizer.lr == 3e-5


def test_the_hydra_state_of_the_caller_is_preserved(tmp_path):
    (tmp_path / "caller.yaml").write_text("size: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert load_values("generate", ["num_samples=${multiply:2,3}"])["num_samples"] == 6
        assert hydra.compose("caller", ["size=2"]).size == 2
    assert not OmegaConf.has_resolver("multiply")


def test_help_lists_each_key_with_its_default_and_description(capsys):
    cli.run("train_gpt_grpo", ["--help"])
    assert "\ntrainer.grpo.num_rollouts_per_prompt=8\n    Samples of each prompt" in capsys.readouterr().out


def test_cfg_with_resolve_prints_the_resolved_config(capsys):
    cli.run("train_gpt_sft", ["--cfg", "job", "--resolve", "model.global_batch_size=5"])
    assert yaml.safe_load(capsys.readouterr().out)["model"]["data"]["train_ds"]["global_batch_size"] == 5


@pytest.mark.parametrize(
    ("command", "override"),
    [("train_gpt_sft", "model.global_batch_size=8"), ("run_ppo", "plan.only=true"), ("generate", "prompt=a, ${b}")],
)
def test_the_output_of_cfg_is_a_config_file_whose_keys_follow_overrides(command, override, capsys, tmp_path):
    cli.run(command, ["--cfg", "job"])
    (tmp_path / "saved.yaml").write_text(capsys.readouterr().out)
    flags = ["--config-path", str(tmp_path), "--config-name", "saved"]
    assert load_values(command, [*flags, override]) == load_values(command, [override])


def test_a_config_file_can_inherit_the_defaults_but_a_missing_file_raises(tmp_path):
    (tmp_path / "child.yaml").write_text("defaults: [gpt_dpo, _self_]\nmodel: {seed: 7}")
    flags = ["--config-path", str(tmp_path), "--config-name"]
    assert load_values("train_gpt_dpo", [*flags, "child"]) == load_values("train_gpt_dpo", ["model.seed=7"])
    for name in ("gpt_dpo", "gpt_dpo.yaml", "other"):
        with pytest.raises(UserError, match="Cannot find primary config"):
            load_values("train_gpt_dpo", [*flags, name])


def test_an_error_about_several_keys_names_their_section():
    with pytest.raises(UserError, match=r"^critic\.model: micro_batch_size=128 must not exceed global_batch_size=64"):
        load_values("run_ppo", ["critic.model.micro_batch_size=128"])
