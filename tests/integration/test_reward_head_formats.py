"""Reward heads that OpenRLHF and NeMo saved in the Hugging Face format."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.rewards.scorer import create_reward_head
from tests.harness import LAYOUTS, run_on_ranks
from tests.models import compute_reference_rewards, copy_without_weights, edit_json, read_weights
from tests.reference import ADAM, CLOSE, create_sample_batch

EXACT = {"atol": 0, "rtol": 0}


def score_train_and_save(distributed, directory, target):
    engine = Engine(distributed, open_checkpoint(str(directory)), LAYOUTS["tp2_pp2_sp"], ADAM, head_width=1)
    batch, output_head = create_sample_batch(), create_reward_head(engine.checkpoint.pad_id)
    _, before = engine.train_step(batch, output_head, lambda outputs, _: {"loss": outputs["scores"].sum() / 99})
    engine.save(target)
    reopened = Engine(distributed, open_checkpoint(str(target)), engine.options, head_width=1)
    return before["scores"], *(
        x.forward(batch, create_reward_head(x.checkpoint.pad_id))["scores"] for x in (engine, reopened)
    )


@pytest.mark.parametrize(("module", "bias"), [("value_head", 0.0), ("score", 0.0), ("rm_head", 1.5)])
def test_heads_from_other_libraries_are_read_at_the_last_token_and_keep_their_bias(
    module, bias, reward_model, tmp_path
):
    weights, directory = read_weights(reward_model), copy_without_weights(reward_model, tmp_path / "a")
    weights[f"{module}.weight"] = weights.pop("score.weight")
    save_file(weights | ({f"{module}.bias": torch.tensor([bias])} if bias else {}), directory / "model.safetensors")
    edit_json(directory / "config.json", architectures=["RewardModel"], id2label={"0": "a", "1": "b"})
    if module == "score":  # as recent OpenRLHF releases save it
        edit_json(directory / "config.json", value_head_prefix=module)
    before, after, reopened = run_on_ranks(4, score_train_and_save, directory, tmp_path / "b")

    edit_json(shutil.copytree(reward_model, tmp_path / "no pad") / "config.json", pad_token_id=None)
    assert_close(
        before, compute_reference_rewards(tmp_path / "no pad", create_sample_batch().get_rows()) + bias, **CLOSE
    )
    assert_close(reopened, after, **EXACT)
    (saved_bias,) = json.loads((tmp_path / "b/config.json").read_text())["nemo_like_aligner"].get("head_bias", [0.0])
    assert saved_bias == pytest.approx(bias and bias - ADAM.lr, abs=1e-3)
    assert_close(
        after, compute_reference_rewards(tmp_path / "b", create_sample_batch().get_rows()) + saved_bias, **CLOSE
    )
