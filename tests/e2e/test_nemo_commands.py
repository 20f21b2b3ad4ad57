"""Command lines of NeMo-Aligner's users, on tiny .nemo models."""

import shlex
import tarfile

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nemo_like_aligner import cli
from nemo_like_aligner.launch.cluster import find_free_port
from tests.harness import read_jsonl, run_conversion, start_script
from tests.models import compute_reference_rewards, make_model
from tests.stock_client import call_model

CRITIC = """trainer.num_nodes=1 trainer.devices=4 ++model.tensor_model_parallel_size=4
++model.pipeline_model_parallel_size=1 ++model.virtual_pipeline_model_parallel_size=1
exp_manager.create_wandb_logger=False exp_manager.explicit_log_dir=critic trainer.ppo.inference_micro_batch_size=1
trainer.ppo.port=5567 ++pretrained_checkpoint.restore_from_path=rm.nemo ++model.megatron_amp_O2=True
++model.activations_checkpoint_granularity=null ++trainer.ppo.combine_rm_and_critic_server=True
++model.offload_adam_states=True ++model.global_batch_size=2 ++model.forward_mbs=1 ++model.micro_batch_size=1
trainer.precision=bf16 ++model.mcore_gpt=True"""
ACTOR = """"++model.data.data_prefix={train: [a.jsonl], validation: [b.jsonl], test: [b.jsonl]}"
++model.data.data_impl=jsonl pretrained_checkpoint.restore_from_path=chat.nemo trainer.num_nodes=1 trainer.devices=4
++model.pipeline_model_parallel_size=1 ++model.tensor_model_parallel_size=4
++model.ppo.combine_rm_and_critic_server=True ++model.ppo.offload_adam_states=True ++model.megatron_amp_O2=True
++trainer.ppo.normalize_advantages=True ++model.mcore_gpt=True exp_manager.create_wandb_logger=False
exp_manager.wandb_logger_kwargs.name=a exp_manager.wandb_logger_kwargs.project=p exp_manager.explicit_log_dir=actor
++model.ppo.entropy_bonus=0.0 remote_critic_rm.critic.port=5567 remote_critic_rm.pad_to_length=2048"""
SERVER = """rm_model_file=unpacked_nemo trainer.num_nodes=1 trainer.devices=8
++model.tensor_model_parallel_size=8 ++model.pipeline_model_parallel_size=1 inference.inference_micro_batch_size=2
inference.port=1424"""
EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 2}


def test_the_critic_and_actor_commands_run(prompts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, label_count in (("rm", 1), ("chat", 0)):
        run_conversion(make_model(tmp_path / name, labels=label_count, **EIGHT_HEADS), f"{name}.nemo")
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).symlink_to(prompts)
    port = str(find_free_port())
    sizes = ["model.ppo={num_rollout_samples: 4, length_params: {max_length: 3}}", "trainer.ppo.max_steps=1"]
    with start_script("serve_ppo_critic", shlex.split(CRITIC.replace("5567", port)), tmp_path / "log"):
        cli.run("train_gpt_ppo_actor", [*shlex.split(ACTOR.replace("5567", port)), *sizes])
    assert (len(read_jsonl("actor/metrics.jsonl")), len(read_jsonl("critic/metrics.jsonl"))) == (1, 2)
    assert (tmp_path / "actor/checkpoints/megatron_gpt_ppo_actor.nemo").exists()
    (unused_line,) = (line for line in (tmp_path / "log").read_text().splitlines() if "no effect" in line)
    assert "model.mcore_gpt" in unused_line and "inference_micro_batch_size" in unused_line
    assert "forward_mbs" not in unused_line


@pytest.mark.slow
def test_the_reward_server_command_runs(tmp_path):
    model = make_model(tmp_path / "rm", labels=1, **EIGHT_HEADS)
    port, rows = str(find_free_port()), [[0, 5, 6], [0, 9, 7]]
    with tarfile.open(run_conversion(model, tmp_path / "rm.nemo")) as archive:
        archive.extractall(tmp_path / "unpacked_nemo", filter="data")
    overrides = [*shlex.split(SERVER.replace("1424", port)), "trainer.precision=32"]
    with start_script("serve_reward_model", overrides, tmp_path / "log"):
        inputs = {"tokens": np.array(rows), "sequence_lengths": np.full((2, 1), 3)}
        rewards = call_model(f"127.0.0.1:{port}", "reward_model", inputs)["rewards"]
    assert_close(torch.tensor(rewards), compute_reference_rewards(model, rows), atol=1e-4, rtol=0)
