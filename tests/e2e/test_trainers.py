"""Each trainer through its command: it learns a toy task, is independent of the layout, and resumes with LoRA."""

import itertools
import random
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import pytest
from torch.testing import assert_close

from nemo_like_aligner import cli
from tests.commands import REWARDS_FILE
from tests.harness import copy_interrupted_run, get_layout_overrides, mark_slow_except, read_metrics
from tests.models import make_model, make_sentences, make_steerlm2_records, read_weights, write_records

PROMPTS = make_sentences(64, seed=11, max_word_count=5)
REWARD = f"rewards=[{{function: {REWARDS_FILE}:score_letter_fraction}}]"
SFT_RECORDS = [{"input": text, "output": "good cat"} for text in PROMPTS]
PROMPT_RECORDS = [{"prompt": text} for text in PROMPTS]
PAIRS = [{"prompt": text, "chosen": " good", "rejected": " bad dog", "chosen_reward": 3} for text in PROMPTS]
REGRESSION_RECORDS = [
    {"text": f"{text} {word}", "label": [4 * (word == "good"), -100 if index % 3 else 1]}
    for index, (text, word) in enumerate(zip(PROMPTS, random.Random(0).choices(["good", "bad"], k=64), strict=True))
]
STEERLM2_RECORDS = make_steerlm2_records(PROMPTS)
DAPO = "trainer.grpo={dynamic_sampling_rounds: 2, overlong_buffer: 1, initial_policy_kl_penalty: 0.01}"


def has_halved_loss(rows):
    return rows[-1]["val/loss"] < rows[2]["val/loss"] / 2


def has_lower_loss(rows):
    return rows[-1]["val/loss"] < rows[2]["val/loss"] - 0.5


def has_halved_distance(rows):
    return rows[-1]["val/distance"] < rows[2]["val/distance"] / 2


def has_high_accuracy(rows):
    return rows[-1]["val/acc"] > 0.9


def has_higher_reward(rows):
    rewards = [row["train_rollouts/rewards"] for row in rows]
    return fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.15


class TrainerCase(NamedTuple):
    command: str
    block: str  # its keys are under trainer.{block}
    records: list[dict] | None  # None: the `teacher_logits` fixture
    overrides: list[str]
    has_learned: Callable[[list[dict]], bool]  # from the metrics of 24 steps; the first validation is in rows[2]


def create_online_case(command, block, *overrides):
    rollout = f"model.{block}={{num_rollout_samples: 8, length_params: {{max_length: 2}}}}"
    overrides = [REWARD, rollout, "model.global_batch_size=32", "model.optim.lr=1e-2", *overrides]
    return TrainerCase(command, block, PROMPT_RECORDS, overrides, has_higher_reward)


REGRESSION = ["model.reward_model_type=regression", "model.regression.num_attributes=2", "model.optim.lr=1e-2"]
RPO = ["model.dpo={preference_loss: rpo_bwd_kl, sft_loss_weight: 0.1}"]
SPIN = [
    "trainer.spin={max_epochs: 1, max_iterations: 12, limit_train_batches: 2}",
    "model.spin.length_params.max_length=3",
]
TRAINERS = {
    "sft": TrainerCase("train_gpt_sft", "sft", SFT_RECORDS, [], has_halved_loss),
    "regression": TrainerCase("train_reward_model", "rm", REGRESSION_RECORDS, REGRESSION, has_halved_loss),
    "margin": TrainerCase("train_reward_model", "rm", PAIRS, ["model.loss_func=margin_bt"], has_high_accuracy),
    "dpo": TrainerCase("train_gpt_dpo", "dpo", PAIRS, RPO, has_high_accuracy),
    "kto": TrainerCase("train_gpt_kto", "kto", PAIRS, [], has_high_accuracy),
    "spin": TrainerCase("train_gpt_spin", "spin", SFT_RECORDS, SPIN, has_lower_loss),
    "distillation": TrainerCase(
        "train_gpt_knowledge_distillation", "knowledge_distillation", None, [], has_halved_loss
    ),
    "steerlm2": TrainerCase("train_steerlm2", "sft", STEERLM2_RECORDS, [], has_halved_distance),
    "rloo": create_online_case("train_gpt_reinforce_actor", "reinforce"),
    "reinforce++": create_online_case(
        "train_gpt_reinforce_actor", "reinforce", "trainer.reinforce.algorithm=reinforce_pp_baseline"
    ),
    "dapo": create_online_case("train_gpt_grpo", "grpo", DAPO),
    "rs": create_online_case("train_gpt_rs_actor", "rs"),
}
LAYOUT_CASES = mark_slow_except(
    list(itertools.product(TRAINERS, ["tp2_pp2_sp", "dp2"])),
    ("dpo", "tp2_pp2_sp"),
    ("distillation", "tp2_pp2_sp"),  # top-k logits across vocabulary shards
    ("kto", "dp2"),  # a KL estimate across replicas
    ("rloo", "dp2"),
)


@pytest.fixture(scope="module")
def teacher_logits(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teacher")
    overrides = [
        f"pretrained_checkpoint.restore_from_path={make_model(directory, 'qwen3', seed=4, initializer_range=0.4)}",
        f"data.data.file_path={write_records(directory / 'sft.jsonl', SFT_RECORDS)}",
        "top_k=5",
        *get_layout_overrides("one"),
    ]
    for chunk_id, bound in enumerate(["end_at_idx=29", "start_from_idx=30"]):
        cli.run("compute_topk_logits", [*overrides, bound, f"output_path={directory}/{chunk_id}.jsonl"])
    return directory / "CHUNK_ID.jsonl"


@pytest.fixture
def run_trainer(name, request, policy, tmp_path):
    """`name` is the test's parameter."""
    command, block, records, case_overrides, _ = TRAINERS[name]
    data = write_records(tmp_path / "data.jsonl", records) if records else request.getfixturevalue("teacher_logits")
    defaults = [
        f"pretrained_checkpoint.restore_from_path={policy}",
        "model.global_batch_size=8",
        "model.optim={lr: 3e-3, eps: 1e-4, sched: {warmup_steps: 0}}",
        "exp_manager.checkpoint_callback_params.save_top_k=-1",
        f"trainer.{block}={{max_epochs: 9, val_check_interval: 3}}",
    ]
    if block in ("sft", "spin"):
        defaults += [f"model.data.{split}_ds.file_path={data}" for split in ("train", "validation")]
    else:
        defaults += [f"model.data.data_prefix={{train: [{data}], validation: [{{path: {data}, max_samples: 12}}]}}"]

    def run_command(directory, step_count, *overrides, layout="one"):
        schedule = f"trainer.{block}={{max_steps: {step_count}, save_interval: {3 if step_count < 9 else 0}}}"
        arguments = [*defaults, *case_overrides, schedule, f"exp_manager.explicit_log_dir={directory}"]
        cli.run(command, [*arguments, *get_layout_overrides(layout), *overrides])
        return directory

    return run_command


def read_results(directory):
    return read_metrics(directory), read_weights(directory / "checkpoints/hf")


@pytest.mark.parametrize("name", TRAINERS)
def test_the_trainer_learns(name, run_trainer, tmp_path):
    rows = read_metrics(run_trainer(tmp_path / "run", 24))
    assert TRAINERS[name].has_learned(rows), rows


@pytest.mark.parametrize(("name", "layout"), LAYOUT_CASES)
def test_a_parallel_layout_matches_one_rank(layout, run_trainer, tmp_path):
    expected = run_trainer(tmp_path / "one", 3)
    actual = run_trainer(tmp_path / layout, 3, "model.micro_batch_size=3", layout=layout)
    assert_close(read_results(actual), read_results(expected), atol=2e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
def test_lora_resumes_bit_for_bit(run_trainer, tmp_path):
    lora = "model.peft={peft_scheme: lora, lora_tuning: {target_modules: [all], adapter_dim: 2}}"
    expected = run_trainer(tmp_path / "uninterrupted", 5, lora)
    actual = run_trainer(copy_interrupted_run(expected, tmp_path / "resumed", "checkpoints/step_5"), 5, lora)
    assert_close(read_results(actual), read_results(expected), atol=0, rtol=0)
    assert all(x.any() for x in read_weights(expected / "checkpoints/hf").values())
