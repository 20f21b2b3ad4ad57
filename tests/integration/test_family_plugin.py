"""One file outside the package adds a model family, with transformers as the reference."""

import importlib

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_like_aligner.checkpoints.convert import convert_checkpoint
from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.engine.engine import Engine
from tests.harness import LAYOUTS, run_on_ranks
from tests.models import make_adapter, make_model
from tests.reference import (
    ADAM,
    CLOSE,
    OUTPUT_HEAD,
    compute_loss,
    compute_reference_outputs,
    create_sample_batch,
    create_training_batches,
    train_reference_model,
)


def train_and_export(distributed, directory):
    """Only the ranks import the plugin, so that it is not registered for other tests."""
    with pytest.raises(UserError, match=r"model_type=arcee is not one of gpt2, llama, .*plugin"):
        open_checkpoint(str(directory / "model"))
    importlib.import_module("tests.plugins.arcee")
    checkpoint = open_checkpoint(str(directory / "model"))
    with pytest.raises(UserError, match=r"cannot be written as a \.nemo: model_type=arcee is not supported"):
        convert_checkpoint(checkpoint, directory / "model.nemo", merge=True)
    adapted = open_checkpoint(str(directory / "adapter"))
    distributed.run_on_rank_zero(lambda: convert_checkpoint(adapted, directory / "exported_adapter", merge=False))
    distributed.run_on_rank_zero(lambda: convert_checkpoint(adapted, directory / "merged", merge=True))

    engine = Engine(distributed, checkpoint, LAYOUTS["tp2_pp2_sp"], ADAM)
    outputs = engine.forward(create_sample_batch(), OUTPUT_HEAD)
    for batch in create_training_batches():
        engine.train_step(batch, OUTPUT_HEAD, compute_loss)
    engine.save(directory / "export")
    return outputs


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("arcee")
    make_adapter(directory / "adapter", make_model(directory / "model", "arcee", mlp_bias=True))
    torch.save(run_on_ranks(4, train_and_export, directory), directory / "outputs.pt")
    return directory


@torch.no_grad()
def test_logprobs_equal_transformers(directory):
    expected = compute_reference_outputs(
        AutoModelForCausalLM.from_pretrained(directory / "model"), create_sample_batch()
    )
    assert_close(torch.load(directory / "outputs.pt"), expected, **CLOSE)


def test_the_export_loads_in_transformers_with_the_trained_weights(directory):
    expected, _ = train_reference_model(AutoModelForCausalLM.from_pretrained(directory / "model"))
    exported, loading_info = AutoModelForCausalLM.from_pretrained(directory / "export", output_loading_info=True)
    assert exported.config.architectures == ["ArceeForCausalLM"] and not any(loading_info.values())
    assert_close(exported.state_dict(), expected.state_dict(), **CLOSE)


@torch.no_grad()
def test_a_peft_adapter_is_exported_and_merged(directory):
    batch = create_sample_batch().select([1])
    expected = compute_reference_outputs(AutoPeftModelForCausalLM.from_pretrained(directory / "adapter"), batch)
    for model_class, name in [(AutoPeftModelForCausalLM, "exported_adapter"), (AutoModelForCausalLM, "merged")]:
        assert_close(compute_reference_outputs(model_class.from_pretrained(directory / name), batch), expected, **CLOSE)
