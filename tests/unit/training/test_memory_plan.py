"""The memory plan, computed from a model's config without ranks."""

import json
import re

import pytest
import torch

from nemo_like_aligner import cli
from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.distributed.parallel_config import ModelOptions, ParallelConfig
from nemo_like_aligner.engine.memory import GIB, Device, Workload
from nemo_like_aligner.jobs.commands import get_commands
from nemo_like_aligner.training.memory_plan import Plan, Role

LLAMA_2_13B = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40, "num_attention_heads": 40}
PLAN_FOR_80_GIB = ["plan.only=true", "plan.device_memory_gib=80"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A checkpoint directory with only config.json."""
    directory = tmp_path_factory.mktemp("llama")
    config = {"model_type": "llama", "max_position_embeddings": 4096, **LLAMA_2_13B}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize("command", ["serve_ppo_critic", "train_gpt_ppo_actor"])
def test_13b_on_four_gpus_is_rejected_and_every_proposal_fits(command, llama, capsys):
    overrides = [*PLAN_FOR_80_GIB, f"pretrained_checkpoint.restore_from_path={llama}", "trainer.devices=4"]
    with pytest.raises(UserError, match=r"does not fit(.|\n)*gradients 4[78]\.") as error:
        cli.run(command, overrides)
    proposals = [line.split() for line in str(error.value).splitlines() if re.match(r"  \S+=", line)]
    assert len(proposals) == 3 and "model.tensor_model_parallel_size=4" in proposals[0]
    for proposal in proposals:
        cli.run(command, [*overrides, *proposal])
        assert capsys.readouterr().out.startswith("The job fits")


@pytest.mark.parametrize("command", [name for name in get_commands() if name != "convert_checkpoint"])
def test_every_command_plans_without_weights(command, llama, capsys):
    key = "rm_model_file" if command == "serve_reward_model" else "pretrained_checkpoint.restore_from_path"
    prefixes = ["actor.", "critic."] if command == "run_ppo" else [""]
    overrides = [f"{key}={llama}", "model.tensor_model_parallel_size=8"]
    cli.run(command, [*PLAN_FOR_80_GIB, *(prefix + x for prefix in prefixes for x in overrides)])
    assert len(re.findall(r"TP 8 x PP 1 x DP 1.* weights 3\.0", capsys.readouterr().out)) == len(prefixes)


def test_an_in_process_critic_is_planned_with_the_actor(llama):
    overrides = [f"{prefix}pretrained_checkpoint.restore_from_path={llama}" for prefix in ("", "critic.")]
    overrides += [*PLAN_FOR_80_GIB, "model.tensor_model_parallel_size=4"]
    cli.run("train_gpt_ppo_actor", overrides)
    with pytest.raises(UserError, match=r"critic\.model\.peft\.peft_scheme=lora"):
        cli.run("train_gpt_ppo_actor", [*overrides, "remote_critic_rm.in_process=true"])


def test_run_ppo_plans_the_critic_for_the_sequence_length_of_the_actor(llama, capsys):
    overrides = [f"{role}.pretrained_checkpoint.restore_from_path={llama}" for role in ("actor", "critic")]
    overrides += ["plan.only=true", "plan.device_memory_gib=999", "actor.model.encoder_seq_length=256"]
    cli.run("run_ppo", overrides)
    assert re.search(r"critic \(.*up to 258 tokens", capsys.readouterr().out)


def test_the_kv_cache_uses_the_remaining_memory(llama):
    options = ModelOptions(ParallelConfig(1), torch.bfloat16)
    workload = Workload(open_checkpoint(str(llama)).spec, options, 4096, 4096, sample_count=16)
    small, large = (Plan([Role("a", workload)], Device("cuda", gib * GIB), 1, False) for gib in (40, 140))
    sample_bytes = 2 * 40 * 5120 * 2 * 4096  # keys and values, layers, width, bytes, tokens
    assert large.cache_bytes == 16 * sample_bytes
    assert 2 * sample_bytes < small.cache_bytes < 4 * sample_bytes and small.peak < 40 * GIB


@pytest.mark.parametrize(
    ("gib", "offload", "expected"),
    [(999, "null", False), (80, "null", True), (999, "true", True), (80, "false", False)],
)
def test_the_default_offloads_the_optimizer_only_if_the_cache_needs_its_memory(gib, offload, expected, llama, capsys):
    """With TP 8, the KV cache of 256 samples of 4,096 tokens takes 100 GiB per rank."""
    overrides = [f"pretrained_checkpoint.restore_from_path={llama}", "model.tensor_model_parallel_size=8"]
    overrides += ["plan.only=true", f"plan.device_memory_gib={gib}", f"model.ppo.offload_adam_states={offload}"]
    cli.run("train_gpt_ppo_actor", overrides)
    assert ("optimizer offloaded" in capsys.readouterr().out) == expected
