"""Multi-turn episodes, with discrete actions and free text."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.heads import LogProbsHead, Outputs
from nemo_like_aligner.core.inference import SamplingParams, StopCriteria
from nemo_like_aligner.core.metrics import Metrics, Timers
from nemo_like_aligner.core.protocols import Deferred
from nemo_like_aligner.data.dataset import EmptyDataset
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.optimizer import OptimizerOptions
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.rewards.sources import WeightedRewards
from nemo_like_aligner.rollout.config import EnvironmentConfig
from nemo_like_aligner.rollout.discrete_actions import ACTIONS_KEY, train_step
from nemo_like_aligner.rollout.environments import EnvironmentPool
from nemo_like_aligner.rollout.episodes import EpisodeRunner, sum_turn_rewards
from nemo_like_aligner.rollout.worker import RolloutWorker
from tests.algorithm_setup import create_algorithm, load_job_config
from tests.harness import LAYOUTS, mark_slow_except, run_on_ranks
from tests.models import EOS, compute_reference_logprobs, make_tokenizer

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
CONTEXT_LENGTH, MAX_TURNS = 70, 5


class StepResult(NamedTuple):
    episodes: Batch
    computed_token_count: int  # the model's input tokens during the episodes
    metrics: Metrics
    outputs: Outputs


class ZeroCritic:
    def compute_values(self, batch):
        return Deferred.from_value(torch.zeros(len(batch.tokens)))


def create_model_and_runner(distributed, directory, layout, *, as_chat):
    checkpoint = open_checkpoint(str(directory))
    config = EnvironmentConfig(target="tests.toy_environments:MixedActionEnvironment", max_turns=MAX_TURNS)
    pool = EnvironmentPool(config, distributed.run_on_rank_zero)
    model = Engine(distributed, checkpoint, LAYOUTS[layout], OptimizerOptions(lr=1e-3, total_steps=1))
    return model, EpisodeRunner(pool, Tokenizer(checkpoint), as_chat, add_bos=False)


def run_episodes_and_train(distributed, directory, layout):
    def compute_losses(outputs, micro_batch):
        return {"loss": (micro_batch.get_trained("turn_rewards") * outputs["logprobs"] + outputs["entropy"]).sum()}

    model, runner = create_model_and_runner(distributed, directory, layout, as_chat=False)
    max_running, token_counts = 4 if layout == "one" else 3, []
    sampling = SamplingParams(StopCriteria(runner.tokenizer), 4, CONTEXT_LENGTH, max_running=max_running)
    model.model.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1]))
    prompts = EmptyDataset().get_batch(range(10)).with_row_columns(group_id=torch.arange(10) // 2)
    episodes = runner.run_episodes(ColocatedInferenceEngine(model), prompts, sampling, seed=(7,))
    token_count = sum(token_counts)
    return StepResult(episodes, token_count, *train_step(model, episodes, LogProbsHead(entropy=True), compute_losses))


def compute_reference_outputs(model, batch):
    """Returns the log-prob and the entropy at each trained token, from a full forward pass for each candidate."""
    outputs, masks = [], batch.loss_mask.split(batch.lengths.tolist())
    for tokens, loss_mask, record in zip(batch.get_rows(), masks, batch.records, strict=True):
        actions, row = {action.position: action for action in record[ACTIONS_KEY]}, tokens.tolist()
        for position in loss_mask.nonzero().flatten().tolist():
            if action := actions.get(position):
                index, candidates = action.selected_index, action.candidates
                assert row[position:][: len(candidates[index])] == candidates[index]
                tables = [compute_reference_logprobs(model, row[:position] + x)[position - 1 :] for x in candidates]
                scores = [table[range(len(x)), x].sum() for table, x in zip(tables, candidates, strict=True)]
                logprobs = torch.stack(scores).log_softmax(0)
            else:
                logprobs, index = compute_reference_logprobs(model, row[: position + 1])[-1], row[position]
            outputs.append(torch.stack([logprobs[index], -(logprobs.exp() * logprobs).sum()]))
    return torch.stack(outputs).unbind(1)


@pytest.fixture(scope="module")
def sliding_window_policy(families):
    return families["qwen2"][0]


@pytest.fixture(scope="module")
def single_rank_result(sliding_window_policy):
    return run_on_ranks(1, run_episodes_and_train, sliding_window_policy, "one")


def test_logprobs_and_gradient_norm_match_transformers(single_rank_result, sliding_window_policy):
    episodes, _, metrics, outputs = single_rank_result
    model = AutoModelForCausalLM.from_pretrained(sliding_window_policy)
    logprobs, entropy = compute_reference_outputs(model, episodes)
    assert_close(episodes.get_trained("logprobs"), logprobs.detach(), **TOLERANCE)
    assert_close(outputs, {"logprobs": logprobs.detach(), "entropy": entropy.detach()}, **TOLERANCE)
    (episodes.get_trained("turn_rewards") * logprobs + entropy).sum().backward()
    gradient_norm = torch.cat([x.grad.flatten() for x in model.parameters()]).norm()
    assert metrics["grad_norm"] == pytest.approx(gradient_norm.item(), rel=1e-4)


def test_limits_end_episodes_and_no_turn_recomputes_the_history(single_rank_result):
    episodes = single_rank_result.episodes
    turns, ended = episodes.per_row["turns"], episodes.per_row["ended"]
    assert episodes.lengths.max() <= CONTEXT_LENGTH and turns.max() == MAX_TURNS
    assert ended.any() and (~ended & (turns < MAX_TURNS)).any()
    actions = [action for record in episodes.records for action in record[ACTIONS_KEY]]
    candidate_token_count = sum(len(candidate) - 1 for action in actions for candidate in action.candidates)
    assert 0 < single_rank_result.computed_token_count <= len(episodes.tokens) + candidate_token_count


@pytest.mark.parametrize("layout", mark_slow_except(["dp2", "tp2_pp2_sp"], "dp2"))
def test_episodes_and_gradients_do_not_depend_on_the_layout(layout, single_rank_result, sliding_window_policy):
    actual = run_on_ranks(LAYOUTS[layout].layout.rank_count, run_episodes_and_train, sliding_window_policy, layout)
    assert actual.episodes.tokens.tolist() == single_rank_result.episodes.tokens.tolist()
    assert_close(actual.episodes.per_token, single_rank_result.episodes.per_token, **TOLERANCE)
    assert actual.metrics == pytest.approx(single_rank_result.metrics, rel=1e-4)


def collect_chat_rollout(distributed, directory):
    model, runner = create_model_and_runner(distributed, directory, "one", as_chat=True)
    sampling = SamplingParams(StopCriteria(runner.tokenizer), 4, 200, max_running=4)
    rewards = WeightedRewards({"environment": (1.0, sum_turn_rewards)})
    worker = RolloutWorker(ColocatedInferenceEngine(model), sampling, rewards, runner)
    options = "discount_factor: 0.5, gae_lambda: 1, normalize_advantages: false, initial_policy_kl_penalty: 0"
    config = load_job_config("train_gpt_ppo_actor", "model.global_batch_size=4", f"trainer.ppo={{{options}}}")
    ppo = create_algorithm(config, model, rollout_worker=worker, critic=ZeroCritic())
    prompts = replace(EmptyDataset().get_batch(range(4)), records=[{"prompt": "a stone", "fields": {}}] * 4)
    return ppo.collect_rollout(prompts, (1,), Timers())[0].batch


def test_chat_turns_follow_the_template_and_each_reward_is_discounted_from_its_turn(policy):
    batch = run_on_ranks(1, collect_chat_rollout, policy)
    for episode in batch.split(1):
        text, turn_count = make_tokenizer().decode(episode.tokens), int(episode.per_row["turns"])
        assert text.startswith("<s>[user] a stone</s>[assistant]") and text.count("</s>[user] ") == turn_count - 1
        assert text.count("</s>[assistant]") == turn_count
        rewards, returns = episode.get_trained("turn_rewards"), episode.get_trained("returns")
        assert_close(returns, rewards + 0.5 * torch.cat([returns[1:], torch.zeros(1)]))
        assert episode.per_row["rewards"].item() == pytest.approx(rewards.sum().item())
    assert (batch.get_trained("turn_rewards") > 0).sum() > len(batch)
    tokenizer = Tokenizer(open_checkpoint(str(policy)))
    assert [EOS, *tokenizer.encode_user_turn([5, EOS], "and")] == tokenizer.encode_user_turn([5], "and")
