"""Compares the loss and gradients of each algorithm that TRL has with TRL's, on the same records and weights."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))  # for the tests' tiny models and ranks

from nemo_like_aligner.algorithms.base import ModelInfo, Resources
from nemo_like_aligner.algorithms.online import OnlineConfig
from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.heads import LogProbsHead
from nemo_like_aligner.core.inference import Progress, SamplingParams, Seed
from nemo_like_aligner.core.protocols import Deferred
from nemo_like_aligner.data.dataset import Dataset
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.optimizer import OptimizerOptions
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.jobs.commands import get_commands
from nemo_like_aligner.jobs.config import TrainJobConfig
from nemo_like_aligner.models.family import LLAMA_WEIGHT_MAP
from nemo_like_aligner.models.spec import HEAD
from nemo_like_aligner.rewards.sources import RewardResult, WeightedRewards
from nemo_like_aligner.rollout.worker import RolloutWorker
from tests.harness import LAYOUTS, run_on_ranks
from tests.models import EOS, make_model, make_sentences, read_weights, write_records

TOLERANCE, CONTEXT_LENGTH = 1e-4, 99
PROMPTS, CHOSEN, REJECTED = (make_sentences(4, seed) for seed in (1, 2, 3))
PAIRS = [
    {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"}
    for prompt, chosen, rejected in zip(PROMPTS, CHOSEN, REJECTED, strict=True)
]
ANSWERS = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in PAIRS]
CHATS = [
    {name: [{"role": role, "content": x[name]}] for name, role in zip(x, ("user", "assistant"), strict=True)}
    for x in ANSWERS
]
ROLLOUT: dict[str, list] = {
    "records": [{"prompt": text} for text in PROMPTS[:2]],
    "samples": [[12, 13, EOS], [14, EOS], [15, 16, 17, 18, 19], [21, EOS], [22, 23, 24, EOS], [290, 26, EOS]],
    "rewards": [1.0, 0.0, 3.0, 0.5, 2.0, -1.0],
}
ONLINE_SETTINGS = {"num_generations": 3, "max_completion_length": 5, "temperature": 0.8, "beta": 0.0}
# By default, TRL multiplies the KL term by the importance ratio, and this package does not.
KL_SETTINGS = {"beta": 0.3, "use_bias_correction_kl": False}
TRL_CASES: dict[str, dict] = {
    "SFT": {"trainer": "SFT", "records": ANSWERS, "settings": {}},
    "SFT, chat": {"trainer": "SFT", "records": CHATS, "settings": {}},
    "Reward model": {"trainer": "Reward", "records": PAIRS, "settings": {}},
    "Reward model, margin": {
        "trainer": "Reward",
        "records": [x | {"margin": 0.5 + index} for index, x in enumerate(PAIRS)],
        "settings": {},
    },
    "DPO": {"trainer": "DPO", "records": PAIRS, "settings": {"beta": 0.2}},
    "IPO": {"trainer": "DPO", "records": PAIRS, "settings": {"beta": 0.2, "loss_type": ["ipo"]}},
    "KTO": {
        "trainer": "KTO",
        "records": [x | {"label": index != 1} for index, x in enumerate(ANSWERS)],
        "settings": {"beta": 0.2, "undesirable_weight": 2.0},
    },
    "GRPO": {"trainer": "GRPO", **ROLLOUT, "settings": {**ONLINE_SETTINGS, **KL_SETTINGS, "loss_type": "grpo"}},
    "Dr. GRPO": {
        "trainer": "GRPO",
        **ROLLOUT,
        "settings": {**ONLINE_SETTINGS, "loss_type": "dr_grpo", "scale_rewards": "none"},
    },
    "DAPO": {
        "trainer": "GRPO",
        **ROLLOUT,
        "settings": {**ONLINE_SETTINGS, "loss_type": "dapo", "mask_truncated_completions": True},
    },
    "RLOO": {"trainer": "RLOO", **ROLLOUT, "settings": ONLINE_SETTINGS},
}
APPEND_EOS = "model.data.append_eod=true"  # as TRL does for a reward model
# The command and overrides that are equivalent to each of TRL_CASES.
COMMANDS = {
    "SFT": ["train_gpt_sft"],
    "SFT, chat": ["train_gpt_sft"],
    "Reward model": ["train_reward_model", APPEND_EOS],
    "Reward model, margin": ["train_reward_model", APPEND_EOS, "model.regression.loss_func=margin_bt"],
    "DPO": ["train_gpt_dpo"],
    "IPO": ["train_gpt_dpo", "model.dpo={preference_loss: ipo, preference_average_log_probs: true}"],
    "KTO": ["train_gpt_kto", "model.kto.undesirable_loss_weight=2"],
    "GRPO": ["train_gpt_grpo", "trainer.grpo={initial_policy_kl_penalty: 0.3, loss_normalization: sequence}"],
    "Dr. GRPO": ["train_gpt_grpo", "trainer.grpo={normalize_by_std: false, loss_normalization: constant}"],
    "DAPO": ["train_gpt_grpo", "trainer.grpo.mask_truncated_samples=true"],
    "RLOO": ["train_gpt_reinforce_actor", "trainer.reinforce.initial_policy_kl_penalty=0"],
}


class ReplayInferenceEngine(ColocatedInferenceEngine):
    """Returns the samples of ROLLOUT instead of sampling."""

    def generate(self, prompts: Batch, sampling: SamplingParams, seed: Seed, progress: Progress | None = None) -> Batch:
        batch = Batch.from_rows(x.tolist() + y for x, y in zip(prompts.get_rows(), ROLLOUT["samples"], strict=True))
        batch = batch.with_token_columns(loss_mask=batch.positions >= prompts.lengths[batch.row_ids])
        logprobs = self._engine.forward(batch, LogProbsHead(sampling.temperature))["logprobs"]
        ended = torch.tensor([sample[-1] == EOS for sample in ROLLOUT["samples"]])
        return batch.with_trained_columns(logprobs=logprobs).with_row_columns(**prompts.per_row, ended=ended)


def load_case_config(name: str, directory: Path) -> TrainJobConfig:
    (command, *overrides), case = COMMANDS[name], TRL_CASES[name]
    data_key = "train_ds.file_path" if command == "train_gpt_sft" else "data_prefix.train"
    overrides.append(f"model.data.{data_key}='{directory / name}.jsonl'")
    if "samples" in case:
        block, settings = "grpo" if command == "train_gpt_grpo" else "reinforce", case["settings"]
        overrides += [
            f"model.global_batch_size={len(case['samples'])}",
            f"model.{block}.length_params.max_length={settings['max_completion_length']}",
            f"model.{block}.sampling_params.temperature={settings['temperature']}",
            f"trainer.{block}.num_rollouts_per_prompt={settings['num_generations']}",
        ]
    return get_commands()[command].load_config(overrides)[0]


def compute_losses_and_gradients(distributed: DistributedContext, directory: Path) -> dict:
    # With lr=0 the cases can share their weights. With beta1=0, Adam's first moment equals the gradient.
    options, optimizer = LAYOUTS["tp2_pp2_sp"], OptimizerOptions(0, 1, betas=(0.0, 0.9), max_gradient_norm=0)
    policy = Engine(distributed, open_checkpoint(f"{directory}/policy"), options, optimizer)
    reward_model = Engine(distributed, open_checkpoint(f"{directory}/reward_model"), options, optimizer, head_width=1)
    reference = Engine(distributed, open_checkpoint(f"{directory}/reference"), options)
    tokenizer, spec, results = Tokenizer(policy.checkpoint), policy.checkpoint.spec, {}
    fixed_rewards = Deferred.from_value(RewardResult(torch.tensor(ROLLOUT["rewards"])))
    rewards, weights = (
        WeightedRewards({"fixed": (1.0, lambda _: fixed_rewards)}),
        LLAMA_WEIGHT_MAP.map_model(spec, [HEAD]),
    )
    for name in TRL_CASES:
        job_config, worker = load_case_config(name, directory), None
        config, requirements = job_config.algorithm, job_config.algorithm.get_requirements()
        model = reward_model if requirements.has_value_head else policy
        model_info = ModelInfo(model.checkpoint.source, spec, model.head_width, tokenizer, CONTEXT_LENGTH)
        split = job_config.algorithm_class.create_task(config, model_info).splits["train"]
        dataset = Dataset(split.sources, split.record_format, tokenizer, CONTEXT_LENGTH, distributed.run_on_rank_zero)
        if isinstance(config, OnlineConfig):
            sampling = config.generation.create_sampling_params(tokenizer, CONTEXT_LENGTH)
            worker = RolloutWorker(ReplayInferenceEngine(model), sampling, rewards)
        resources = Resources(
            model=model,
            reference=reference if requirements.uses_reference else None,
            create_inference_engine=ReplayInferenceEngine,
            tokenizer=tokenizer,
            pad_id=model.checkpoint.pad_id,
            context_length=CONTEXT_LENGTH,
            train_data=dataset,
            validation_data={},
            examples_per_step=len(dataset),
            steps_per_epoch=1,
            seed=0,
            run_on_rank_zero=distributed.run_on_rank_zero,
            rollout_worker=worker,
        )
        order = json.loads((directory / "kto_order.json").read_text()) if name == "KTO" else range(len(dataset))
        metrics = job_config.algorithm_class(config, resources).train_step(1, dataset.get_batch(order))
        model.save(directory / name)
        distributed.all_gather_objects(None)  # a barrier
        state = read_weights(directory / name / "resume")
        gradients = {x.name: state[f"{key}.exp_avg"] for key, x in weights.items() if f"{key}.exp_avg" in state}
        results[name] = metrics.get("train/loss", metrics.get("train_optim/loss")), gradients
    return results


def write_inputs(directory: Path) -> None:
    make_model(directory / "policy")
    make_model(directory / "reference", seed=3, initializer_range=0.2)
    make_model(directory / "reward_model", labels=1, seed=2)
    (directory / "cases.json").write_text(json.dumps(TRL_CASES))
    for name, case in TRL_CASES.items():
        write_records(directory / f"{name}.jsonl", case["records"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="an interpreter with the latest TRL")
    trl_python = parser.parse_args().trl_python
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_inputs(directory := Path(temporary_directory))
        subprocess.run([trl_python, Path(__file__).with_name("trl_losses.py"), directory], check=True)
        version, trl_results = torch.load(directory / "trl.pt")
        results = run_on_ranks(4, compute_losses_and_gradients, directory)

    print(f"| Algorithm | Loss | TRL {version} loss | Gradient error |\n| --- | --- | --- | --- |")
    max_error = 0.0
    for name, (expected_loss, expected_gradients) in trl_results.items():
        loss, gradients = results[name]
        # NeMo-Aligner's RLOO loss is a mean over tokens. TRL's is a mean over samples of a ratio, and its value is 0.
        scale = sum(map(len, ROLLOUT["samples"])) / len(ROLLOUT["samples"]) if name == "RLOO" else 1
        actual = torch.cat([gradients[key].flatten() for key in expected_gradients])
        expected = torch.cat([gradient.flatten() for gradient in expected_gradients.values()])
        gradient_error = ((scale * actual - expected).norm() / expected.norm()).item()
        loss_error = 0 if name == "RLOO" else abs(loss - expected_loss) / max(abs(expected_loss), 1)
        max_error = max(max_error, gradient_error, loss_error)
        print(f"| {name} | {loss:.6f} | {expected_loss:.6f} | {gradient_error:.1e} |")
    if not max_error < TOLERANCE:
        sys.exit(f"the maximum relative error is {max_error:.1e}; expected less than {TOLERANCE}")


if __name__ == "__main__":
    main()
