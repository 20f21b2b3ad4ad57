"""The inference engine on real ranks: the request queue, the lifetime of the cache, and the linear kernels."""

import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.heads import LogProbsHead
from nemo_like_aligner.core.inference import GenerateRequest, SamplingParams, StopCriteria
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from tests.harness import LAYOUTS, ON_GPU, mark_slow_except, run_on_ranks
from tests.reference import ADAM, CLOSE, OUTPUT_HEAD, TEXTS, compute_loss, create_sample_batch


def create_engines(distributed, directory, options=LAYOUTS["one"], optimizer=None):
    """Returns the training engine, its inference engine, and its tokenizer."""
    engine = Engine(distributed, open_checkpoint(str(directory)), options, optimizer)
    return engine, ColocatedInferenceEngine(engine), Tokenizer(engine.checkpoint)


def generate_with_limits(distributed, directory):
    engine, inference, tokenizer = create_engines(distributed, directory)
    prompts = Batch.from_rows(tokenizer.encode(TEXTS))
    sampling = SamplingParams(StopCriteria(tokenizer, ["z", "7", "!"]), max_new_tokens=70, context_length=100)
    batches = [inference.generate(prompts, replace(sampling, max_running=limit), (1,)) for limit in (None, 1, 3)]
    batches.append(inference.generate(prompts, sampling, (2,)))
    engine.set_cache_limit(0)  # the cache then holds only the longest sequence
    return [*batches, inference.generate(prompts, sampling, (1,))]


def test_samples_depend_on_seed_and_row_but_not_on_batching_or_cache_size(policy):
    expected, unbatched, in_threes, other_seed, small_cache = run_on_ranks(1, generate_with_limits, policy)
    for batch in (unbatched, in_threes, small_cache):
        assert expected.tokens.tolist() == batch.tokens.tolist()
    assert expected.tokens.tolist() != other_seed.tokens.tolist()
    assert expected.get_rows()[-1].tolist() != expected.get_rows()[-2].tolist()  # two copies of one prompt
    truncated = ~expected.per_row["ended"]
    assert truncated.any() and not truncated.all()
    assert ((expected.lengths == 100) | (expected.trained_lengths == 70))[truncated].all()


def run_mixed_requests(distributed, directory, options):
    """Adds a request every other step, and interrupts the queue with a forward pass."""
    engine, inference, tokenizer = create_engines(distributed, directory, options)
    default = SamplingParams(StopCriteria(tokenizer), 12, 200)
    variants = [
        replace(default, greedy=True, repetition_penalty=1.3),
        replace(default, stops=StopCriteria(tokenizer, list("aeiou")), min_new_tokens=3, max_new_tokens=30),
        replace(default, temperature=0.7, top_p=0.8),
    ]
    prompts = tokenizer.encode(TEXTS)
    requests = [GenerateRequest(50 - row, x, variants[row % 3], (row, 0)) for row, x in enumerate(prompts)]
    expected = {x.id: inference.generate(Batch.from_rows([x.prompt]), x.sampling, x.seed[:1]) for x in requests}

    outputs = []
    for index, request in enumerate(requests):
        inference.add_request(request)
        outputs += inference.run_step() + inference.run_step()
        if index == 7:
            assert inference.has_pending_requests
            engine.forward(create_sample_batch().select([1]), OUTPUT_HEAD)
    while inference.has_pending_requests:
        outputs += inference.run_step()
    assert inference.run_step() == []
    return expected, distributed.all_gather_objects(outputs)


@pytest.mark.parametrize("layout", mark_slow_except(["one", "dp2", "pp2", "tp2_pp2_sp"], "dp2", "pp2"))
def test_requests_that_share_a_batch_equal_separate_calls(layout, policy):
    options = LAYOUTS[layout]
    expected, (outputs, *other_ranks) = run_on_ranks(options.layout.rank_count, run_mixed_requests, policy, options)
    assert all(x == outputs for x in other_ranks)
    assert sorted(output.request_id for output in outputs) == sorted(expected)
    assert {output.finish_reason for output in outputs} == {"stop", "length"}
    for output in outputs:
        batch = expected[output.request_id]
        assert (output.tokens, output.prompt_length) == (batch.tokens.tolist(), batch.prompt_lengths.item())
        assert (output.finish_reason == "stop", output.policy_version) == (batch.per_row["ended"].item(), 0)
        assert_close(torch.tensor(output.logprobs), batch.get_trained("logprobs"), **CLOSE)


def observe_cache_lifetime(distributed, directory, output_directory):
    engine, inference, tokenizer = create_engines(distributed, directory, optimizer=ADAM)
    reference, snapshot = engine.create_reference_model("reference"), engine.create_snapshot()
    prompts, batch = Batch.from_rows(tokenizer.encode(TEXTS)), create_sample_batch().select([1])
    sampling = SamplingParams(StopCriteria(tokenizer), 48, 200)  # enough steps to reorder the weights
    results = {"initial": inference.generate(prompts, sampling, (1,))}

    def get_allocations():
        return [weakref.ref(x) for x in (inference._runner._buffer, inference._runner._weights)]

    allocations = get_allocations()
    inference.generate(prompts.select([0, 1]), sampling, (2,))
    results["reused"] = [x() is y() for x, y in zip(allocations, get_allocations(), strict=True)]
    short = prompts.select([0]), replace(sampling, max_new_tokens=1), ()
    phases = {
        "forward": lambda: engine.forward(batch, OUTPUT_HEAD),
        "another model": lambda: reference.forward(batch, OUTPUT_HEAD),
        "another cache": lambda: ColocatedInferenceEngine(snapshot).generate(*short),
        "save": lambda: engine.save(output_directory),
    }
    results["retained"] = []
    for name, run_phase in phases.items():
        inference.generate(*short)
        allocations = get_allocations()
        run_phase()
        results["retained"] += [name for allocation in allocations if allocation() is not None]

    limited = prompts.with_row_columns(max_new_tokens=torch.full([len(prompts)], 2))
    inference.generate(limited, sampling, (1,))  # leaves reordered copies of the old weights
    inference.add_request(GenerateRequest(0, prompts.get_rows()[0].tolist(), replace(sampling, greedy=True), ()))
    inference.run_step()
    engine.train_step(batch, OUTPUT_HEAD, compute_loss)
    while not (outputs := inference.run_step()):
        pass
    resumed = Batch.from_rows([outputs[0].tokens])
    resumed = resumed.with_token_columns(loss_mask=resumed.positions > outputs[0].prompt_length)
    results["resumed"] = outputs[0], engine.forward(resumed, LogProbsHead())["logprobs"]
    updated = inference.generate(prompts, sampling, (1,))
    results["updated"] = updated.get_trained("logprobs"), engine.forward(updated, LogProbsHead())["logprobs"]
    results["snapshot"] = ColocatedInferenceEngine(snapshot).generate(prompts, sampling, (1,))

    def run_two_turns(run_between_turns):
        with inference.open_multi_turn_session(2, replace(sampling, max_new_tokens=4), (3,)) as session:
            first = session.generate({key: prompts.get_rows()[key].tolist() for key in (0, 1)})
            run_between_turns()
            session.release(0)
            output = session.generate({1: [*first[1].tokens, 5]})[1]
            return output.tokens, output.logprobs

    return results | {"sessions": [run_two_turns(x) for x in (lambda: None, phases["another model"])]}


@pytest.fixture(scope="module")
def lifetime(policy, tmp_path_factory):
    return run_on_ranks(1, observe_cache_lifetime, policy, tmp_path_factory.mktemp("lifetime") / "saved")


def test_consecutive_calls_reuse_the_cache_and_the_weight_copies(lifetime):
    assert lifetime["reused"] == [True, True]


def test_every_other_phase_of_the_process_frees_them(lifetime):
    assert lifetime["retained"] == []


def test_nothing_cached_is_used_after_an_update(lifetime):
    assert_close(*lifetime["updated"], **CLOSE)
    output, expected = lifetime["resumed"]  # its first token was sampled before the update
    assert output.policy_version == 1
    assert_close(torch.tensor(output.logprobs[1:]), expected, **CLOSE)


def test_a_snapshot_generates_from_its_frozen_weights(lifetime):
    assert_close(lifetime["snapshot"].per_token, lifetime["initial"].per_token, atol=0, rtol=0)


def test_a_session_recomputes_its_histories_if_the_cache_was_released(lifetime):
    assert_close(*lifetime["sessions"], **CLOSE)


def generate_frozen_and_trainable(distributed, directory):
    batches, fp16_flags = [], []
    for optimizer in (ADAM, None):
        engine, inference, tokenizer = create_engines(distributed, directory, optimizer=optimizer)
        sampling = SamplingParams(StopCriteria(tokenizer), 50, 200)
        batches.append(inference.generate(Batch.from_rows(tokenizer.encode(TEXTS)), sampling, (1,)))
        fp16_flags.append(list(map(bool, engine.model.fp16_kernels.values())))
    return batches, engine.forward(batches[1], LogProbsHead()), fp16_flags


@pytest.mark.skipif(ON_GPU, reason="these are CPU kernels")
def test_the_fp16_and_the_reordered_kernels_equal_the_default_kernel(policy, tmp_path):
    shutil.copytree(policy, tmp_path, dirs_exist_ok=True)
    AutoModelForCausalLM.from_pretrained(policy, dtype=torch.bfloat16).save_pretrained(tmp_path)
    (reordered, fp16), expected, fp16_flags = run_on_ranks(1, generate_frozen_and_trainable, tmp_path)
    assert fp16_flags == [[], ["fbgemm" in torch.backends.quantized.supported_engines] * 17]
    assert fp16.tokens.tolist() == reordered.tokens.tolist()
    for batch in (fp16, reordered):
        assert_close(batch.get_trained("logprobs"), expected["logprobs"], **CLOSE)


def list_bmm_batch_sizes(distributed, directory, prompt_length):
    _, inference, tokenizer = create_engines(distributed, directory)
    sampling = SamplingParams(StopCriteria(tokenizer), 1, 200)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        inference.generate(Batch.from_rows([[5] * prompt_length]), sampling, (1,))
    return {event.input_shapes[0][0] for event in profile.events() if event.name == "aten::bmm"}


def test_a_prompt_is_not_multiplied_token_by_token(policy):
    assert 0 < max(run_on_ranks(1, list_bmm_batch_sizes, policy, 50)) < 50


def generate_with_nan_weights(distributed, directory):
    engine, inference, tokenizer = create_engines(distributed, directory, LAYOUTS["pp2"])
    engine.model.list_linears()[-1].weight.data *= torch.nan
    with pytest.raises(UserError) as error:
        inference.generate(Batch.from_rows([[5], [6]]), SamplingParams(StopCriteria(tokenizer), 9, 99), ())
    assert not inference.has_pending_requests
    return distributed.all_gather_objects(str(error.value)[:26])


def test_all_stages_reject_nan_logits(policy):
    assert run_on_ranks(2, generate_with_nan_weights, policy) == ["the model's logits are NaN"] * 2
