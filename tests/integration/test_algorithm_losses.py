"""Each algorithm's loss and gradient norm, against its formula on a transformers model."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from nemo_like_aligner.algorithms.preference import compute_row_logprobs
from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.inference import SamplingParams
from nemo_like_aligner.core.protocols import CheckpointInfo, Deferred
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.optimizer import OptimizerOptions
from nemo_like_aligner.kernels import get_kernels
from nemo_like_aligner.rewards.sources import RewardResult, WeightedRewards
from nemo_like_aligner.rollout.worker import RolloutWorker
from tests.algorithm_setup import ReplayInferenceEngine, create_algorithm, load_job_config
from tests.harness import LAYOUTS, mark_slow_except, run_on_ranks
from tests.models import compute_reference_logprobs, make_model

# Two prompts with three answers each. The preference pairs are rows 0 and 1, 2 and 3, and 4 and 5.
PROMPTS = [[0, 10, 11]] * 3 + [[0, 20]] * 3
ANSWERS = [[12, 13, 1], [14, 1], [15, 16, 17, 18], [21, 1], [22, 23, 24, 1], [290, 26, 1]]
LENGTHS = torch.tensor([len(answer) for answer in ANSWERS])
REWARDS, ENDED = torch.tensor([1.0, 0.0, 3.0, 0.5, 2.0, -1.0]), torch.tensor([True, True, False, True, True, True])
DESIRABLE = REWARDS > 0.7
LABELS = torch.tensor([[1.0, -100], [2, 0], [-100, -100], [4, 3], [0, -100], [1, 1]])
TEACHER_IDS = (torch.arange(18)[:, None] * 7 + torch.tensor([0, 140, 170])) % 301
TEACHER_LOGITS = -torch.arange(54.0).view(18, 3).sin().abs()
ZERO_LR = OptimizerOptions(lr=0, total_steps=1, max_gradient_norm=0)  # so that all cases can share one model

ONE_UPDATE = "model.global_batch_size=6"
REINFORCE = [
    "train_gpt_reinforce_actor",
    ONE_UPDATE,
    "trainer.reinforce={num_rollouts_per_prompt: 3, initial_policy_kl_penalty: 0.3, use_absolute_kl: false}",
]
GRPO = ["train_gpt_grpo", ONE_UPDATE, "trainer.grpo={num_rollouts_per_prompt: 3, initial_policy_kl_penalty: 0.3}"]
# A command and its overrides. The expected loss of NAME is `ReferenceLosses.compute_NAME_loss`.
CASES = {
    "sft": ["train_gpt_sft"],
    "regression": ["train_reward_model", "model.reward_model_type=regression"],
    "rpo": [
        "train_gpt_dpo",
        "model.dpo={ref_policy_kl_penalty: 0.3, preference_loss: rpo_sq, gt_reward_scale: 0.7}",
        "model.dpo={preference_loss_weight: 2, preference_average_log_probs: true}",
        "model.dpo={sft_loss_weight: 0.5, sft_average_log_probs: false}",
    ],
    "kto": ["train_gpt_kto", "model.kto={ref_policy_kl_penalty: 0.3, undesirable_loss_weight: 2}"],
    "steerlm2": ["train_steerlm2"],
    "distillation": [
        "train_gpt_knowledge_distillation",
        "model.knowledge_distillation={kd_loss_weight: 2, sft_loss_weight: 0.5}",
        "model.knowledge_distillation={logits_scale: 0.8, target_logits_scale: 1.5}",
    ],
    "cross_tokenizer": [
        "train_gpt_knowledge_distillation",
        "model.knowledge_distillation={kd_loss: bwd_kl, cross_tokenizer: true}",
    ],
    "rloo": [*REINFORCE, "trainer.reinforce={algorithm: rloo, mask_truncated_samples: true}"],
    "reinforce_pp": [*REINFORCE, "trainer.reinforce.algorithm=reinforce_pp"],
    "best_of_3": ["train_gpt_rs_actor", ONE_UPDATE, "model.rs={num_rollouts_per_prompt: 3, top_n_rollouts: 1}"],
    "grpo": [*GRPO, "trainer.grpo.loss_normalization=sequence"],
    "dr_grpo": [
        *GRPO,
        "trainer.grpo={normalize_by_std: false, loss_normalization: constant}",
        "trainer.grpo={overlong_buffer: 2, overlong_penalty: 0.5}",
    ],
}


def fetch_teacher_columns(micro_batch):
    row_ids = torch.repeat_interleave(LENGTHS)
    token_indices = torch.cat([(row_ids == row).nonzero()[:, 0] for row in micro_batch.per_row["example"]])
    return {"teacher_ids": TEACHER_IDS[token_indices], "teacher_logits": TEACHER_LOGITS[token_indices]}


def create_batch(group_size=1):
    batch = Batch.from_rows(prompt + answer for prompt, answer in zip(PROMPTS, ANSWERS, strict=True))
    batch = batch.with_token_columns(loss_mask=batch.positions >= (batch.lengths - LENGTHS)[batch.row_ids])
    columns = {"reward": REWARDS, "desirable": DESIRABLE, "log_target": -REWARDS, "log_proposal": -6.0 * LENGTHS}
    columns |= {"labels": LABELS, "labelled": LABELS != -100, "example": torch.arange(6), "ended": ENDED}
    return batch.with_row_columns(**columns, group=torch.arange(6) // group_size)


def run_all_cases(distributed, options, configs, directories):
    """Returns the metrics of one step of each case, without their prefixes."""
    get_kernels(distributed.device.type).block_logit_count = 1  # several vocabulary blocks, as in a large model
    policy_checkpoint, reference_checkpoint, reward_checkpoint = (open_checkpoint(str(x)) for x in directories)
    policy = Engine(distributed, policy_checkpoint, options, ZERO_LR)
    reward_model = Engine(distributed, reward_checkpoint, options, ZERO_LR, head_width=2)
    rewards = WeightedRewards({"fixed": (1.0, lambda _: Deferred.from_value(RewardResult(REWARDS)))})
    worker = RolloutWorker(ReplayInferenceEngine(policy, create_batch()), SamplingParams(None, 5, 99), rewards)
    teacher_batch = replace(create_batch(), fetch_top_k_columns=fetch_teacher_columns)
    resources = {
        "reference": Engine(distributed, reference_checkpoint, options),
        "rollout_worker": worker,
        "train_data": SimpleNamespace(get_batch=teacher_batch.select),  # distillation reads top_k from it
    }
    batches = {
        **dict.fromkeys(["sft", "regression", "kto"], create_batch()),
        **dict.fromkeys(["distillation", "cross_tokenizer"], teacher_batch),
        **dict.fromkeys(["rloo", "reinforce_pp", "best_of_3", "grpo", "dr_grpo"], Batch.from_rows(PROMPTS[::3])),
        "rpo": create_batch(group_size=2),
        "steerlm2": create_batch(group_size=3),
    }
    results = {}
    for name, config in configs.items():
        algorithm = create_algorithm(config, reward_model if name == "regression" else policy, **resources)
        results[name] = {key.partition("/")[2]: x for key, x in algorithm.train_step(1, batches[name]).items()}
    return results


def compute_distributions(model, answers, temperature=1.0):
    """For each row, [answer length, V] log-probs."""
    rows = zip(PROMPTS, answers, strict=True)
    return [compute_reference_logprobs(model, prompt + answer, temperature)[-len(answer) :] for prompt, answer in rows]


def compute_answer_logprobs(model, answers, temperature=1.0):
    rows = zip(compute_distributions(model, answers, temperature), answers, strict=True)
    return [distributions[range(len(answer)), answer] for distributions, answer in rows]


class ReferenceLosses:
    def __init__(self, policy, reference, reward_model):
        self.policy = AutoModelForCausalLM.from_pretrained(policy)
        self.reference = AutoModelForCausalLM.from_pretrained(reference).requires_grad_(False)
        self.reward_model = AutoModelForSequenceClassification.from_pretrained(reward_model)
        for model in (self.policy, self.reward_model):
            model.get_input_embeddings().padding_idx = None  # transformers would not train the pad token's embedding
        logprobs, frozen_logprobs = (compute_answer_logprobs(x, ANSWERS) for x in (self.policy, self.reference))
        self.log_ratios = [x - y for x, y in zip(logprobs, frozen_logprobs, strict=True)]
        self.row_logprobs = torch.stack([x.sum() for x in logprobs])
        self.row_log_ratios = torch.stack([x.sum() for x in self.log_ratios])
        self.ppo_ratios = (torch.cat(logprobs) - torch.cat(logprobs).detach()).exp()

    def compute_sft_loss(self):
        return -self.row_logprobs.sum() / 18

    def compute_regression_loss(self):
        rows = [torch.tensor([prompt + answer]) for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]
        scores = torch.cat([self.reward_model(row).logits for row in rows])
        return F.mse_loss(scores[LABELS != -100], LABELS[LABELS != -100])

    def compute_rpo_loss(self):
        means = self.row_log_ratios / LENGTHS
        errors = 0.3 * (means[::2] - means[1::2]) - 0.7 * (REWARDS[::2] - REWARDS[1::2])
        return 2 * errors.square().mean() - 0.5 * self.row_logprobs[::2].mean()

    def compute_kto_loss(self):
        swapped = ANSWERS[3:] + ANSWERS[:3]
        totals = [torch.cat(compute_answer_logprobs(x, swapped)).sum().item() for x in (self.policy, self.reference)]
        baseline = (totals[0] - totals[1]) / 6
        assert baseline > 0.1  # a negative baseline would be clamped to 0
        margins = self.row_log_ratios - baseline
        desirable_losses, undesirable_losses = (1 - torch.sigmoid(0.3 * x) for x in (margins, -margins))
        return (desirable_losses[DESIRABLE].sum() + 2 * undesirable_losses[~DESIRABLE].sum()) / 6

    def compute_steerlm2_loss(self):
        target, policy = ((x + 6.0 * LENGTHS).view(2, 3).softmax(1) for x in (-REWARDS, self.row_logprobs.detach()))
        return (((policy - target) * self.row_logprobs.view(2, 3)).sum(1) / LENGTHS.view(2, 3).float().mean(1)).mean()

    def compute_distillation_loss(self):
        student = torch.cat(compute_distributions(self.policy, ANSWERS, 1 / 0.8)).gather(1, TEACHER_IDS).log_softmax(1)
        kl = F.kl_div(student, (1.5 * TEACHER_LOGITS).softmax(1), reduction="batchmean")
        return 2 * kl - 0.5 * torch.cat(compute_answer_logprobs(self.policy, ANSWERS, 1 / 0.8)).mean()

    def compute_cross_tokenizer_loss(self):
        student = torch.cat(compute_distributions(self.policy, ANSWERS)).topk(3).values.softmax(1)
        return F.kl_div(TEACHER_LOGITS.log_softmax(1), student, reduction="batchmean")

    def compute_rloo_loss(self):
        a, b, _truncated, c, d, e = REWARDS - 0.3 * self.row_log_ratios.detach() / LENGTHS
        advantages = torch.tensor([a - b, b - a, 0, c - (d + e) / 2, d - (c + e) / 2, e - (c + d) / 2])
        return -(advantages * self.row_logprobs).sum() / 14

    def compute_reinforce_pp_loss(self):
        rows = zip(REWARDS, self.log_ratios, strict=True)
        returns = torch.cat([reward - 0.3 * kl.detach().flip(0).cumsum(0).flip(0) for reward, kl in rows])
        return -((returns - returns.mean()) / returns.std(correction=0) * self.ppo_ratios).mean()

    def compute_best_of_3_loss(self):
        return -(self.row_logprobs[2] + self.row_logprobs[4]) / 8

    def compute_grpo_loss(self):
        rewards = REWARDS.view(2, 3)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        return (self._compute_grpo_token_losses(advantages) / LENGTHS.repeat_interleave(LENGTHS)).sum() / 6

    def compute_dr_grpo_loss(self):
        rewards = (REWARDS - 0.25 * (LENGTHS == 4)).view(2, 3)  # a 4-token answer has 1 token in the 2-token buffer
        return self._compute_grpo_token_losses(rewards - rewards.mean(1, keepdim=True)).sum() / (6 * 5)

    def _compute_grpo_token_losses(self, advantages):
        kl = torch.cat(self.log_ratios)
        return -advantages.flatten().repeat_interleave(LENGTHS) * self.ppo_ratios + 0.3 * ((-kl).exp() + kl - 1)


@pytest.fixture(scope="module")
def model_directories(policy, tmp_path_factory):
    reference = make_model(tmp_path_factory.mktemp("reference"), seed=7, initializer_range=0.2)
    return policy, reference, make_model(tmp_path_factory.mktemp("regression"), labels=2)


@pytest.fixture(scope="module", params=mark_slow_except(["tp2", "tp2_pp2_sp"], "tp2"))
def metrics_by_case(request, model_directories):
    configs = {name: load_job_config(*arguments) for name, arguments in CASES.items()}
    options = LAYOUTS[request.param]
    return run_on_ranks(options.layout.rank_count, run_all_cases, options, configs, model_directories)


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_norm(name, model_directories, metrics_by_case):
    losses, actual = ReferenceLosses(*model_directories), metrics_by_case[name]
    loss = getattr(losses, f"compute_{name}_loss")()
    loss.backward()
    parameters = [*losses.policy.parameters(), *losses.reward_model.parameters()]
    gradient_norm = torch.nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None])
    assert_close([actual["loss"], actual["grad_norm"]], [loss.item(), gradient_norm.item()], atol=1e-5, rtol=1e-4)


def read_reference_logprobs_after_resume(distributed, policy, directory):
    model = Engine(distributed, open_checkpoint(str(policy)), LAYOUTS["one"], ZERO_LR)
    batch, forward_calls = create_batch(), []
    remasked_batch = batch.with_token_columns(loss_mask=batch.positions > 0)  # the same tokens, but other cache keys
    expected = [compute_row_logprobs(model, batch)[[2, 0]], compute_row_logprobs(model, remasked_batch)]

    config, checkpoint = load_job_config("train_gpt_dpo"), CheckpointInfo(None, 1, directory)
    original, resumed = (create_algorithm(config, model, reference=model) for _ in range(2))
    original.get_reference_logprobs(batch)
    original.save(checkpoint)
    resumed.load(checkpoint)
    model.model.register_forward_pre_hook(lambda *_: forward_calls.append(None))
    actual, forward_counts = [], []
    for rows in (batch.select([2, 0]), remasked_batch):
        actual.append(resumed.get_reference_logprobs(rows))
        forward_counts.append(len(forward_calls))
    return expected, actual, forward_counts


def test_reference_logprobs_are_cached_across_a_resume(policy, tmp_path):
    expected, actual, forward_counts = run_on_ranks(1, read_reference_logprobs_after_resume, policy, tmp_path)
    assert forward_counts[0] == 0 < forward_counts[1]
    assert_close(actual, expected)
