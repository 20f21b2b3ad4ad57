"""`RolloutWorker` and the `Rollout` that it returns, on a real inference engine."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.heads import LogProbsHead
from nemo_like_aligner.core.inference import SamplingParams, StopCriteria
from nemo_like_aligner.core.metrics import Timers
from nemo_like_aligner.core.protocols import Deferred
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.optimizer import OptimizerOptions
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.rewards.sources import RewardResult, WeightedRewards
from nemo_like_aligner.rollout.worker import RolloutWorker
from tests.harness import LAYOUTS, run_on_ranks
from tests.models import BOS, EOS, compute_reference_logprobs, make_tokenizer

PROMPTS = [[BOS, 10, 11], [BOS, 20], [BOS, 30, 31, 32]]
GROUP_SIZE, MAX_NEW_TOKENS = 3, 6
STOP_STRINGS = ["a", "e"]  # frequent enough that some samples stop before MAX_NEW_TOKENS
VALID_ROWS = [0, 2, 7, 8]  # no sample of the second prompt


def create_rewards(valid_rows):
    def score_length(samples):
        return Deferred.from_value(RewardResult(samples.trained_lengths.float()))

    def score_token_sum(samples):
        is_valid = torch.tensor([row in valid_rows for row in range(len(samples))])
        return Deferred.from_value(RewardResult(torch.stack([x.sum() for x in samples.get_rows()]).float(), is_valid))

    return WeightedRewards({"length": (2.0, score_length), "token_sum": (-0.5, score_token_sum)})


def add_hook_columns(samples, timers):
    samples = samples.with_row_columns(row_index=torch.arange(len(samples)))
    return samples.with_trained_columns(negated_tokens=-samples.tokens[samples.loss_mask])


def generate_rollouts(distributed, policy):
    checkpoint = open_checkpoint(str(policy))
    model = Engine(distributed, checkpoint, LAYOUTS["dp2"], OptimizerOptions(lr=1e-2, total_steps=1))
    sampling = SamplingParams(StopCriteria(Tokenizer(checkpoint), STOP_STRINGS), MAX_NEW_TOKENS, context_length=99)
    inference = ColocatedInferenceEngine(model)
    prompts = replace(Batch.from_rows(PROMPTS), records=[{"prompt_index": index} for index in range(3)])

    def generate_rollout(valid_rows):
        worker = RolloutWorker(inference, sampling, create_rewards(valid_rows))
        return worker.generate_rollout(prompts, GROUP_SIZE, (0,), Timers(), add_hook_columns)

    results = {"initial": generate_rollout(range(9)), "filtered": generate_rollout(VALID_ROWS), "error": ""}
    try:
        generate_rollout([])
    except UserError as error:
        results["error"] = str(error)
    model.train_step(results["initial"].batch, LogProbsHead(), lambda outputs, _: {"loss": -outputs["logprobs"].sum()})
    updated = generate_rollout(range(9))
    return results | {"updated": updated, "updated_logprobs": model.forward(updated.batch, LogProbsHead())["logprobs"]}


@pytest.fixture(scope="module")
def results(policy):
    return run_on_ranks(2, generate_rollouts, policy)


def get_responses(rollout):
    rows = zip(rollout.batch.get_rows(), rollout.group_ids.tolist(), strict=True)
    return [row[len(PROMPTS[group_id]) :].tolist() for row, group_id in rows]


def compute_trained_logprobs(policy, batch):
    model = AutoModelForCausalLM.from_pretrained(policy).requires_grad_(False)
    logprobs = torch.cat(
        [compute_reference_logprobs(model, row)[range(len(row) - 1), row[1:]] for row in batch.get_rows()]
    )
    return logprobs[batch.loss_mask[batch.positions > 0]]


def test_the_samples_of_a_prompt_are_adjacent_distinct_and_share_a_group_id(results):
    rollout, group_ids = results["initial"], [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert rollout.group_ids.tolist() == [record["prompt_index"] for record in rollout.batch.records] == group_ids
    assert rollout.get_groups() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert [prompt.tolist() for prompt in rollout.batch.get_prompts()] == [PROMPTS[index] for index in group_ids]
    assert len({tuple(row.tolist()) for row in rollout.batch.get_rows()}) == 9


def test_rewards_are_the_weighted_sum_and_metrics_have_each_source_unweighted(results):
    rollout = results["initial"]
    lengths = torch.tensor([len(response) for response in get_responses(rollout)]).float()
    token_sums = torch.tensor([sum(row.tolist()) for row in rollout.batch.get_rows()]).float()
    assert_close(rollout.rewards, 2 * lengths - 0.5 * token_sums)
    assert_close(rollout.turn_rewards, torch.zeros_like(rollout.logprobs))
    expected = {"rewards": rollout.rewards, "rewards/length": lengths, "rewards/token_sum": token_sums}
    metrics = rollout.compute_metrics()
    assert [metrics[name] for name in expected] == pytest.approx([x.mean().item() for x in expected.values()])


def test_a_sample_is_truncated_if_it_reaches_the_length_limit_without_a_stop(results):
    rollout = results["initial"]
    responses = get_responses(rollout)
    has_stop = [EOS in x or any(stop in make_tokenizer().decode(x) for stop in STOP_STRINGS) for x in responses]
    assert (~rollout.truncated).tolist() == has_stop and 0 < sum(has_stop) < 9
    assert (rollout.batch.trained_lengths[rollout.truncated] == MAX_NEW_TOKENS).all()
    assert rollout.compute_metrics()["fraction_of_samples_properly_ended"] == pytest.approx(sum(has_stop) / 9)


def test_policy_version_and_logprobs_follow_the_optimizer_step(results, policy):
    initial, updated = results["initial"], results["updated"]
    assert (initial.policy_version, updated.policy_version) == (0, 1)
    assert updated.select_rows([1]).policy_version == 1
    assert_close(initial.logprobs, compute_trained_logprobs(policy, initial.batch), atol=1e-4, rtol=0)
    assert_close(updated.logprobs, results["updated_logprobs"], atol=1e-4, rtol=0)
    assert (updated.logprobs - compute_trained_logprobs(policy, updated.batch)).abs().max() > 0.1


def test_hook_columns_stay_aligned_when_invalid_samples_are_dropped(results):
    initial, filtered = results["initial"], results["filtered"]  # generated with the same seed
    assert filtered.batch.per_row["row_index"].tolist() == VALID_ROWS
    assert get_responses(filtered) == [get_responses(initial)[row] for row in VALID_ROWS]
    assert_close(filtered.batch.get_trained("negated_tokens"), -filtered.batch.tokens[filtered.batch.loss_mask])
    assert_close(filtered.rewards, initial.rewards[VALID_ROWS])
    assert_close(filtered.truncated, initial.truncated[VALID_ROWS])
    assert_close(
        filtered.logprobs, initial.logprobs[torch.isin(initial.batch.trained_row_ids, torch.tensor(VALID_ROWS))]
    )
    assert filtered.group_ids.tolist() == [record["prompt_index"] for record in filtered.batch.records] == [0, 0, 2, 2]
    assert filtered.get_groups() == [[0, 1], [2, 3]] and filtered.compute_metrics()["rollout_size"] == 4


def test_a_rollout_without_valid_samples_is_an_error(results):
    assert "every sample is too long for the reward model" in results["error"]
