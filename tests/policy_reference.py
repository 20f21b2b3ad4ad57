"""A fixed sequence of `Policy` calls, and its expected results from transformers."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedModel

from tests.models import compute_reference_logprobs, make_sentences, make_tokenizer

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
CONTEXTS = [*make_sentences(4, seed=5, max_word_count=40), "the cat", "the cat"]
CANDIDATES = [[" cat", " dog ran", " dog ran over", " cat"], [" é!"], *([" good", " bad stone"] for _ in range(4))]
ACTIONS, ADVANTAGES = [2, 0, 1, 0, 1, 0], [1.0, 1.0, -2.0, 0.5, 1.0, -1.0]
LOGPROB_OFFSETS = [0.0, 0.0, 0.1, -0.5, -0.1, 0.5]  # of the old log-probs, so that some ratios are clipped
OPTIMIZER_OVERRIDES = ["model.optim={lr: 1e-2, eps: 1e-2}", "trainer.policy.gradient_clip_val=0"]


class ExpectedResults(NamedTuple):
    initial_scores: list[torch.Tensor]
    loss: float
    updated_model: PreTrainedModel


def compute_reference_scores(model, contexts=CONTEXTS, candidates=CANDIDATES):
    def score_candidate(context, candidate):
        tokenizer = make_tokenizer()
        ids = tokenizer(candidate, add_special_tokens=False).input_ids if isinstance(candidate, str) else candidate
        row = tokenizer(context).input_ids + ids
        return compute_reference_logprobs(model, row)[-len(ids) :][range(len(ids)), ids].sum()

    pairs = zip(contexts, candidates, strict=True)
    return [torch.stack([score_candidate(context, x) for x in items]) for context, items in pairs]


def compute_action_logprobs(scores):
    return torch.stack([x.log_softmax(0)[action] for x, action in zip(scores, ACTIONS, strict=True)])


def compute_old_logprobs(scores):
    return (compute_action_logprobs(scores).detach() + torch.tensor(LOGPROB_OFFSETS)).clamp(max=0)


def compute_expected_results(model_directory):
    """Takes one Adam step on the clipped policy loss."""
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    scores, advantages = compute_reference_scores(model), torch.tensor(ADVANTAGES)
    ratio = (compute_action_logprobs(scores) - compute_old_logprobs(scores)).exp()
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    loss.backward()
    torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.98), eps=1e-2).step()
    return ExpectedResults([x.detach() for x in scores], loss.item(), model.requires_grad_(False))


def run_policy_calls(agent, save_directory):
    initial_scores = agent.score(CONTEXTS, CANDIDATES)
    metrics = agent.update(CONTEXTS, CANDIDATES, np.array(ACTIONS), ADVANTAGES, compute_old_logprobs(initial_scores))
    samples = agent.generate(CONTEXTS[:2], max_new_tokens=5, num_samples=2, seed=3)
    return initial_scores, metrics, agent.score(CONTEXTS, CANDIDATES), samples, agent.save(save_directory)


def check_policy_results(results, expected, save_directory):
    (initial_scores, metrics, updated_scores, samples, saved_path), model = results, expected.updated_model
    assert_close(initial_scores, expected.initial_scores, **TOLERANCE)
    assert metrics["loss"] == pytest.approx(expected.loss, abs=1e-4) and 0 < metrics["clip_fraction"] < 1
    assert_close(updated_scores, compute_reference_scores(model), atol=1e-3, rtol=0)
    responses = [[sample["tokens"] for sample in group] for group in samples]
    response_logprobs = [torch.tensor([sum(sample["logprobs"]) for sample in group]) for group in samples]
    assert_close(response_logprobs, compute_reference_scores(model, CONTEXTS[:2], responses), atol=1e-3, rtol=0)
    assert responses[0][0] != responses[0][1] and saved_path == str(save_directory)
    assert_close(AutoModelForCausalLM.from_pretrained(save_directory).state_dict(), model.state_dict(), **TOLERANCE)
