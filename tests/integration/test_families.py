"""Every family against transformers, on one rank and at TP 2 x PP 2."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.inference import SamplingParams, StopCriteria
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.rewards.scorer import create_reward_head
from tests.harness import LAYOUTS, mark_slow_except, run_on_ranks
from tests.models import FAMILIES, compute_reference_rewards, make_model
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

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "qwen2 with some layers windowed, and YaRN": ("qwen2", {"max_window_layers": 3, "rope_parameters": YARN}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True, "tie_word_embeddings": False}),
    "nemotron with biases": ("nemotron", {"attention_bias": True, "mlp_bias": True}),
    "gpt2 with exact GELU": ("gpt2", {"activation_function": "gelu", "tie_word_embeddings": False}),
}
NAMES = [*FAMILIES, *VARIANTS]


def run_all_models(distributed, options, models, output_directory):
    batch, results = create_sample_batch(), {}
    for name, (policy, reward_model) in models.items():
        scorer = Engine(distributed, open_checkpoint(str(reward_model)), options, head_width=1)
        engine = Engine(distributed, open_checkpoint(str(policy)), options, ADAM)
        greedy = SamplingParams(StopCriteria(Tokenizer(engine.checkpoint)), 12, 256, greedy=True)
        results[name] = {
            "rewards": scorer.forward(batch, create_reward_head(scorer.checkpoint.pad_id))["scores"],
            "outputs": engine.forward(batch, OUTPUT_HEAD),
            "samples": ColocatedInferenceEngine(engine).generate(batch.select([0, 1, 3]), greedy, (0,)),
            "metrics": [engine.train_step(x, OUTPUT_HEAD, compute_loss)[0] for x in create_training_batches()],
        }
        engine.save(output_directory / name)
    return results


@pytest.fixture(scope="module", params=mark_slow_except(["one", "tp2_pp2_sp"], "one"))
def runs(request, families, tmp_path_factory):
    options, output_directory = LAYOUTS[request.param], tmp_path_factory.mktemp("families")
    models = families | {
        name: [
            make_model(output_directory / f"{name} {labels}", family, labels=labels, **overrides) for labels in (0, 1)
        ]
        for name, (family, overrides) in VARIANTS.items()
    }
    results = run_on_ranks(options.layout.rank_count, run_all_models, options, models, output_directory)
    return models, results, output_directory


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_logprobs_rewards_and_greedy_samples(name, runs):
    (policy, reward_model), actual, batch = runs[0][name], runs[1][name], create_sample_batch()
    model = AutoModelForCausalLM.from_pretrained(policy)
    assert_close(actual["outputs"], compute_reference_outputs(model, batch), **CLOSE)
    assert_close(actual["rewards"], compute_reference_rewards(reward_model, batch.get_rows()), **CLOSE)
    for prompt, row in zip(batch.select([0, 1, 3]).get_rows(), actual["samples"].get_rows(), strict=True):
        expected = model.generate(prompt[None], attention_mask=torch.ones(1, len(prompt)), max_new_tokens=12)
        assert row.tolist() == expected[0].tolist()


@pytest.mark.parametrize("name", NAMES)
def test_two_steps_and_the_export(name, runs):
    expected, metrics = train_reference_model(AutoModelForCausalLM.from_pretrained(runs[0][name][0]))
    assert_close(runs[1][name]["metrics"], metrics, atol=1e-5, rtol=1e-4)
    exported, report = AutoModelForCausalLM.from_pretrained(runs[2] / name, output_loading_info=True)
    assert not any(report.values())
    assert_close(exported.state_dict(), expected.state_dict(), **CLOSE)
