"""Tests that need a GPU: flash attention, CUDA graphs and memory. `make test-gpu` runs them with the other tests."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.heads import LogProbsHead
from nemo_like_aligner.core.inference import SamplingParams, StopCriteria
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.engine import memory
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from tests.harness import LAYOUTS, ON_GPU, run_on_ranks
from tests.models import VOCAB, compute_reference_logprobs, make_model, make_sentences
from tests.reference import ADAM, OUTPUT_HEAD, compute_loss, create_training_batches

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU: make test-gpu")
BF16 = replace(LAYOUTS["one"], dtype=torch.bfloat16)


def generate_samples(engine, prompt_count=11):
    tokenizer = Tokenizer(engine.checkpoint)
    prompts = Batch.from_rows(tokenizer.encode(make_sentences(prompt_count, seed=5, max_word_count=50)))
    prompts = prompts.with_row_columns(
        max_new_tokens=5 + 7 * torch.arange(prompt_count)
    )  # covers every batch size bucket
    sampling = SamplingParams(StopCriteria(tokenizer), 80, 200, min_new_tokens=80)
    return ColocatedInferenceEngine(engine).generate(prompts, sampling, (1,))


def generate_around_update(distributed, directory, options):
    engine = Engine(distributed, open_checkpoint(str(directory)), options, replace(ADAM, offload=True))
    before = generate_samples(engine)
    engine.train_step(create_training_batches()[0], OUTPUT_HEAD, compute_loss)
    return [(x.tokens, x.get_trained("logprobs")) for x in (before, generate_samples(engine))]


@pytest.mark.parametrize("layout", ["one", "tp2", "pp2"])
def test_graphed_decoding_equals_eager_before_and_after_an_update(layout, policy):
    graphed, eager = (
        run_on_ranks(
            LAYOUTS[layout].layout.rank_count,
            generate_around_update,
            policy,
            replace(LAYOUTS[layout], cuda_graphs=enabled),
        )
        for enabled in (True, False)
    )
    assert_close(graphed, eager, atol=1e-5, rtol=0)
    assert graphed[0][0].tolist() != graphed[1][0].tolist()


def generate_and_recompute_logprobs(distributed, directory):
    engine = Engine(distributed, open_checkpoint(str(directory)), BF16)
    batch = generate_samples(engine)
    return batch, engine.forward(batch, LogProbsHead())["logprobs"]


@torch.no_grad()
def compute_cache_errors(model, row, start):
    row, cache, cached = row.to(model.device), None, []
    for end in range(start, len(row)):
        output = model(row[None, end - 1 if cached else 0 : end], past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        cached.append(output.logits[0, -1].float().log_softmax(0)[row[end]])
    full = model(row[None]).logits[0, start - 1 : -1].float().log_softmax(1).gather(1, row[start:, None])[:, 0]
    return (torch.stack(cached) - full).abs().cpu()


def measure_transformers_error(distributed, directory, batch):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).to(distributed.device)
    rows = zip(batch.get_rows(), batch.prompt_lengths.tolist(), strict=True)
    return torch.cat([compute_cache_errors(model, *row) for row in rows]).mean()


@pytest.fixture(scope="module")
def large_policy(tmp_path_factory):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 8}
    return make_model(
        tmp_path_factory.mktemp("large_policy"), **sizes, initializer_range=0.03, max_position_embeddings=4096
    )


def test_the_sampler_is_at_most_twice_as_far_from_the_trainer_as_in_transformers(large_policy):
    batch, recomputed = run_on_ranks(1, generate_and_recompute_logprobs, large_policy)
    reference_error = run_on_ranks(1, measure_transformers_error, large_policy, batch)
    assert (batch.get_trained("logprobs") - recomputed).abs().mean() <= 2 * reference_error


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gpt2"])
def test_flash_attention_and_the_cache_in_bf16_approximate_transformers(family, families):
    batch, recomputed = run_on_ranks(1, generate_and_recompute_logprobs, families[family][0])
    model = AutoModelForCausalLM.from_pretrained(families[family][0])
    tables = torch.cat([compute_reference_logprobs(model, row) for row in batch.get_rows()])
    tables = tables[batch.loss_mask[batch.positions > 0]]
    expected = tables.gather(1, batch.tokens[batch.loss_mask][:, None])[:, 0]
    assert max((x - expected).abs().mean() for x in (recomputed, batch.get_trained("logprobs"))) < 0.05


def measure_planned_and_peak_memory(distributed, directory, options):
    checkpoint, batch = open_checkpoint(str(directory)), Batch.from_rows(torch.randint(VOCAB, (16, 2048)))
    batch = batch.with_token_columns(loss_mask=batch.positions > 0)
    engine = Engine(distributed, checkpoint, options, ADAM)
    for _ in range(2):  # the first step allocates Adam's moments
        torch.cuda.reset_peak_memory_stats()
        engine.train_step(batch, OUTPUT_HEAD, compute_loss)
    workload = memory.Workload(checkpoint.spec, options, 2048, len(batch.tokens), is_trainable=True)
    plan = memory.estimate_footprint(workload, memory.describe_device(distributed.device), 0)
    return plan.resident + plan.activations, torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("recompute", [None, "uniform"])
def test_the_memory_plan_is_within_15_percent_of_the_peak(recompute, large_policy):
    planned, peak = run_on_ranks(
        1, measure_planned_and_peak_memory, large_policy, replace(BF16, recompute_method=recompute)
    )
    assert planned == pytest.approx(peak, rel=0.15)
