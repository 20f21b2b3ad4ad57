"""The returns and values that PPO sends to the critic, for a rollout with fixed tokens."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.inference import SamplingParams
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.optimizer import OptimizerOptions
from nemo_like_aligner.jobs.scoring import create_scorer
from nemo_like_aligner.rewards.scorer import Standardization
from nemo_like_aligner.rewards.sources import TokenRewards, WeightedRewards
from nemo_like_aligner.rollout.worker import RolloutWorker
from nemo_like_aligner.training.checkpoint_manager import CheckpointManager
from nemo_like_aligner.training.critic import LocalCritic
from nemo_like_aligner.training.metrics_logger import MetricsLogger
from tests.algorithm_setup import ReplayInferenceEngine, create_algorithm, load_job_config
from tests.harness import LAYOUTS, run_on_ranks
from tests.models import BOS, EOS, compute_reference_rewards

# (prompt, response). The pad id is EOS.
SAMPLES = [
    ([BOS, 10, 11], [12, 13, EOS]),
    ([BOS, 20, EOS, 21, EOS], [22, EOS]),  # EOS inside the prompt
    ([BOS, 30, EOS, 31], [EOS]),  # one token
    ([BOS, 40], [41]),  # one token, truncated at the length limit
]
ROWS = [prompt + response for prompt, response in SAMPLES]
ADAM, STANDARDIZATION = OptimizerOptions(lr=1e-3, total_steps=1), Standardization(mean=1, std=2)


class RecordingCritic(LocalCritic):
    def train_batch(self, batch):
        self.recorded_batch = batch.select(batch.tokens[batch.starts + 1].argsort())  # in the order of SAMPLES
        return super().train_batch(batch)


def create_critic(distributed, checkpoint, directory):
    overrides = [f"exp_manager={{explicit_log_dir: {directory}, create_tensorboard_logger: false}}"]
    config = load_job_config("serve_ppo_critic", *overrides, "model={global_batch_size: 4, loss_clip_val: 0.2}")
    engine = Engine(distributed, checkpoint, LAYOUTS["one"], ADAM, head_width=1)
    manager = CheckpointManager(config.experiment, distributed, identity={})
    logger = MetricsLogger(config.experiment, {}, distributed.run_on_rank_zero)
    return RecordingCritic(config.critic, engine, STANDARDIZATION, manager, logger)


def run_ppo_step(distributed, policy, reward_model, directory):
    checkpoint = open_checkpoint(str(reward_model))
    critic = create_critic(distributed, checkpoint, directory)
    scorer = create_scorer(Engine(distributed, checkpoint, LAYOUTS["one"], head_width=1), STANDARDIZATION)
    rewards = WeightedRewards({"model": (1.0, TokenRewards(scorer, Tokenizer(checkpoint), [[BOS], []], 99))})

    prompts = replace(Batch.from_rows(prompt for prompt, _ in SAMPLES), records=[{"messages": None}] * 4)
    samples = Batch.from_rows(ROWS).with_row_columns(ended=torch.tensor([True, True, True, False]))
    samples = samples.with_token_columns(loss_mask=samples.positions >= prompts.lengths[samples.row_ids])
    actor = Engine(distributed, open_checkpoint(str(policy)), LAYOUTS["one"], ADAM)
    worker = RolloutWorker(ReplayInferenceEngine(actor, samples), SamplingParams(None, 3, 99), rewards)

    options = "discount_factor: 0.5, gae_lambda: 1, normalize_advantages: false, initial_policy_kl_penalty: 0"
    config = load_job_config("train_gpt_ppo_actor", "model.global_batch_size=4", f"trainer.ppo={{{options}}}")
    ppo = create_algorithm(config, actor, rollout_worker=worker, critic=critic)
    return ppo.train_step(1, prompts), critic.recorded_batch


@torch.no_grad()
def test_the_reward_is_credited_to_the_last_response_token(policy, reward_model, tmp_path):
    metrics, batch = run_on_ranks(1, run_ppo_step, policy, reward_model, tmp_path)
    a, b, c, d = ((compute_reference_rewards(reward_model, ROWS)[:, 0] - 1) / 2).tolist()
    returns = torch.tensor([a / 4, a / 2, a, b / 2, b, c, d])  # discount_factor is 0.5
    assert_close(batch.get_trained("returns"), returns, atol=1e-4, rtol=0)

    model = AutoModelForSequenceClassification.from_pretrained(reward_model)
    scores = [model.score(model.model(torch.tensor([row])).last_hidden_state)[0, :, 0] for row in ROWS]
    values = (torch.cat([x[len(prompt) - 1 : -1] for x, (prompt, _) in zip(scores, SAMPLES, strict=True)]) - 1) / 2
    assert_close(batch.get_trained("old_values"), values, atol=1e-4, rtol=0)
    assert metrics["train_optim/loss"] == pytest.approx((values - returns).mean().item(), abs=1e-4)
    assert metrics["train_optim/critic_loss"] == pytest.approx((values - returns).square().mean().item() / 2, abs=1e-4)
