"""Training commands that start from a .nemo and save one."""

import pytest
import torch
from torch.testing import assert_close

from nemo_like_aligner import cli
from tests import nemo_files
from tests.harness import get_layout_overrides, mark_slow_except, read_jsonl, run_on_ranks
from tests.models import make_sentences, write_texts
from tests.nemo_files import describe, pack, read_tensors

ROW = torch.arange(5, 290, 9)
EXACT = {"atol": 0, "rtol": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = describe(tmp_path_factory.mktemp("stock"))
    run_on_ranks(2, nemo_files.save_stock_model, directory, ROW)
    return pack(directory, tmp_path_factory.mktemp("base") / "base.nemo")


@pytest.mark.parametrize("scheme", mark_slow_except(["none", "lora"], "none"))
def test_chained_commands_write_and_read_nemo_files(scheme, base, prompts, tmp_path):
    pairs = write_texts(tmp_path / "pairs.jsonl", make_sentences(16, 1))
    common_overrides = [f"model.peft.peft_scheme={scheme}", "model.global_batch_size=4", "model.optim.lr=1e-2"]
    reward = [f"pretrained_checkpoint.restore_from_path={base}", f"model.data.data_prefix={{train: [{pairs}]}}"]
    cli.run(
        "train_reward_model",
        [*reward, *common_overrides, f"exp_manager.explicit_log_dir={tmp_path}/rm", *get_layout_overrides("tp2")],
    )
    reward_model = tmp_path / "rm/checkpoints/megatron_gpt.nemo"
    assert_close(read_tensors(reward_model), read_tensors(reward_model.parent / "hf"), **EXACT)

    overrides = [f"pretrained_checkpoint.restore_from_path={base}", f"model.data.data_prefix={{train: [{prompts}]}}"]
    overrides += [f"critic.pretrained_checkpoint.restore_from_path={reward_model}", f"critic.{common_overrides[0]}"]
    overrides += ["remote_critic_rm.in_process=true", f"exp_manager.explicit_log_dir={tmp_path}/ppo"]
    overrides += ["model.ppo={num_rollout_samples: 4, length_params: {max_length: 5}}", "trainer.ppo.max_steps=2"]
    cli.run("train_gpt_ppo_actor", [*overrides, *common_overrides, "trainer.precision=32"])
    first_kl, second_kl = (row["train_rollouts/init_policy_kl"] for row in read_jsonl(tmp_path / "ppo/metrics.jsonl"))
    assert first_kl < 1e-5 < second_kl
    actor = tmp_path / "ppo/checkpoints/megatron_gpt_ppo_actor.nemo"
    assert_close(read_tensors(actor), read_tensors(actor.parent / "hf"), **EXACT)
