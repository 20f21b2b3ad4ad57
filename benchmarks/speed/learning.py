"""The time that this package's PPO and TRL's take to reach a judge score, on the demo's task and reward model."""

import argparse
import tempfile
from itertools import accumulate, groupby
from pathlib import Path
from statistics import fmean

import numpy as np
import transformers

from benchmarks.speed import aligner
from benchmarks.speed.baseline_runner import run_module
from benchmarks.speed.flops import HAS_NATIVE_BF16
from benchmarks.speed.job import Job, Settings, read_jsonl
from benchmarks.speed.processes import ROOT

POLICY, JUDGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The demo's values, except that the critic uses the actor's learning rate.
BATCH_SIZE, MAX_NEW_TOKENS, LEARNING_RATE, KL_PENALTY = 32, 16, 6e-5, 0.25
WINDOW_SIZE = 3  # a score is the fraction of positive samples in this many consecutive steps
TARGET_SCORES = (0.85, 0.9, 0.95)


def train_with_aligner(job: Job, directory: Path) -> list[dict]:
    """Uses TRL's settings: a constant learning rate, its Adam parameters, no gradient clipping, and the signed KL."""
    optim = f"{{lr: {LEARNING_RATE}, weight_decay: 0, betas: [0.9, 0.999], sched: {{min_lr: 1, warmup_steps: 0}}}}"
    overrides: Settings = {
        "actor.trainer.ppo.initial_policy_kl_penalty": KL_PENALTY,
        "actor.trainer.ppo.use_absolute_kl": "false",
        "actor.exp_manager.samples_per_step": BATCH_SIZE,
    }
    for role in ("actor", "critic"):
        overrides |= {f"{role}.model.optim": optim, f"{role}.trainer.ppo.gradient_clip_val": 0}
    aligner.measure_job(job, overrides, directory)
    samples_by_step = groupby(read_jsonl(directory / "samples.jsonl"), lambda x: x["step"])
    return [
        {
            "seconds": metrics["timers/step_time"],
            "kl": metrics["train_rollouts/init_policy_kl"] * metrics["train_rollouts/generation_length"],
            "texts": [sample["prompt"] + sample["response"] for sample in samples],
        }
        for metrics, (_, samples) in zip(read_jsonl(directory / "metrics.jsonl"), samples_by_step, strict=True)
    ]


def train_with_trl(python: str, job: Job, directory: Path) -> list[dict]:
    """Uses fp32 master weights, since bf16 rounding would lose most of an update at this learning rate."""
    config = {"learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "kl_coef": KL_PENALTY}
    settings = {"micro_batch": 16, "rollout_batch": BATCH_SIZE, "bf16": HAS_NATIVE_BF16, "fp32_master": HAS_NATIVE_BF16}
    return run_module(python, "trl_ppo", job, {**settings, "config": config}, directory)["steps"]


def print_row(name: str, steps: list[dict]) -> None:
    classifier = transformers.pipeline("text-classification", JUDGE)
    predictions = (classifier(step["texts"], batch_size=BATCH_SIZE) for step in steps)
    step_scores = [fmean(x["label"] == "POSITIVE" for x in step_predictions) for step_predictions in predictions]
    window = np.ones(WINDOW_SIZE) / WINDOW_SIZE
    scores, kl = np.convolve(step_scores, window, "valid"), np.convolve([x["kl"] for x in steps], window, "valid")
    seconds = list(accumulate(step["seconds"] for step in steps))[WINDOW_SIZE - 1 :]
    indices = (next(iter(np.flatnonzero(scores >= target)), None) for target in TARGET_SCORES)
    cells = [
        "Not reached" if index is None else f"{seconds[index]:.0f} s, step {index + WINDOW_SIZE}, KL {kl[index]:.1f}"
        for index in indices
    ]
    print(f"| {name} | {' | '.join(cells)} | {scores[-1]:.0%}, {seconds[-1]:.0f} s, KL {kl[-1]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.learning", description=__doc__)
    parser.add_argument("demo", type=Path, help="an output directory of `make demo`, under nemo_experiments/")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--trl-python", default=ROOT / ".venv-trl/bin/python", help="an interpreter with TRL 1.12")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    prompts, rng = read_jsonl(args.demo / "prompts.jsonl"), np.random.default_rng(0)
    records = [{"prompt": prompts[x]["text"]} for x in rng.integers(len(prompts), size=BATCH_SIZE * args.steps)]
    reward_model = str((args.demo / "reward_model/checkpoints/hf").resolve())
    job = Job(
        "ppo", POLICY, records, [], reward_model, BATCH_SIZE, step_count=args.steps, max_new_tokens=MAX_NEW_TOKENS
    )
    print(f"| | {' | '.join(f'{x:.0%} positive' for x in TARGET_SCORES)} | After {args.steps} steps |")
    print("| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as aligner_directory, tempfile.TemporaryDirectory() as trl_directory:
        print_row("Ours", train_with_aligner(job, Path(aligner_directory)))
        print_row("TRL 1.12", train_with_trl(args.trl_python, job, Path(trl_directory)))


if __name__ == "__main__":
    main()
