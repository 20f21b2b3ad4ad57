"""End-to-end RLHF on a CPU: trains SmolLM2 to continue reviews in a positive tone.

A sentiment classifier, the judge, replaces human annotators: it ranks samples into pairs, and evaluates the result.
"""

import json
import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import torch
import transformers
from prompts import HELD_OUT_PROMPTS, TRAINING_PROMPTS
from torch.nn.utils.rnn import pad_sequence

from nemo_like_aligner import cli
from nemo_like_aligner.tools.report.charts import save_reward_and_kl

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SCRIPTS = Path(__file__).parent.parent / "nlp" / "gpt"
SAMPLES_PER_PROMPT = 4
MAX_NEW_TOKENS = 16

REWARD_MODEL_OVERRIDES = [
    "model.global_batch_size=12",
    "model.optim.lr=3e-4",
    "model.optim.sched.warmup_steps=3",
]
PPO_OVERRIDES = [
    "actor.trainer.ppo.max_epochs=3",
    "actor.trainer.ppo.save_interval=0",
    "actor.trainer.ppo.initial_policy_kl_penalty=0.25",
    "actor.trainer.ppo.use_absolute_kl=false",
    "actor.model.ppo.num_rollout_samples=32",
    f"actor.model.ppo.length_params.max_length={MAX_NEW_TOKENS}",
    "actor.model.optim.lr=6e-5",
    "actor.model.optim.sched.warmup_steps=1",
    "critic.model.optim.lr=5e-5",
    "critic.model.optim.sched.warmup_steps=1",
    "critic.exp_manager.create_checkpoint_callback=false",
]


def run_script(script: str, *overrides: str) -> None:
    if subprocess.run([sys.executable, SCRIPTS / f"{script}.py", *overrides], check=False).returncode:
        sys.exit(f"{script}.py failed")


def write_texts(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def generate_and_classify(model: Path | str, prompts: list[str], output_path: Path) -> list[dict]:
    """The samples of a prompt are adjacent. Adds `text`, and `positive`: the judge's probability of that label."""
    run_script(
        "generate",
        f"pretrained_checkpoint.restore_from_path={model}",
        f"prompts_file={write_texts(output_path.with_suffix('.prompts.jsonl'), prompts)}",
        f"output_file={output_path}",
        f"num_samples={SAMPLES_PER_PROMPT}",
        f"length_params.max_length={MAX_NEW_TOKENS}",
    )
    samples = [json.loads(line) for line in output_path.read_bytes().splitlines()]
    texts = [sample["prompt"] + sample["response"] for sample in samples]
    predictions = transformers.pipeline("text-classification", JUDGE)(texts, batch_size=32)
    return [
        sample | {"text": text, "positive": x["score"] if x["label"] == "POSITIVE" else 1 - x["score"]}
        for sample, text, x in zip(samples, texts, predictions, strict=True)
    ]


def create_pairs(samples: list[dict]) -> list[tuple[str, str]]:
    """Pairs each prompt's k-th best sample with its k-th worst, if their `positive` differs by more than 0.5."""
    pairs = []
    for start in range(0, len(samples), SAMPLES_PER_PROMPT):
        ranked = sorted(samples[start : start + SAMPLES_PER_PROMPT], key=lambda sample: -sample["positive"])
        for chosen, rejected in zip(ranked, reversed(ranked), strict=True):
            if chosen["positive"] - rejected["positive"] > 0.5:
                pairs.append((chosen["text"], rejected["text"]))
    return pairs


@torch.no_grad()
def compute_kl_and_perplexity(samples: list[dict]) -> tuple[float, float]:
    """Returns the KL from the initial model in nats per sample, and the samples' perplexity under that model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(POLICY, dtype=torch.float32)
    prompts = transformers.AutoTokenizer.from_pretrained(POLICY)([sample["prompt"] for sample in samples]).input_ids
    reference_logprob = 0.0
    for start in range(0, len(samples), 32):
        rows = list(zip(prompts[start : start + 32], samples[start : start + 32], strict=True))
        labels = [torch.tensor([-100] * len(prompt) + sample["tokens"]) for prompt, sample in rows]
        tokens = [torch.tensor(prompt + sample["tokens"]) for prompt, sample in rows]
        output = model(pad_sequence(tokens, True), labels=pad_sequence(labels, True, -100), num_items_in_batch=1)
        reference_logprob -= output.loss.item()
    logprobs = [x for sample in samples for x in sample["logprobs"]]
    return (sum(logprobs) - reference_logprob) / len(samples), math.exp(-reference_logprob / len(logprobs))


def print_comparison(before: list[dict], after: list[dict]) -> None:
    print("\nHeld-out prompts, each with its first sample and the judge's probability of positive:\n")
    stride = 7 * SAMPLES_PER_PROMPT  # varies both the subject and the template
    for pair in zip(before[::stride], after[::stride], strict=True):
        for name, sample in zip(("before", "after"), pair, strict=True):
            print(f"  {name:6} {sample['positive']:.2f}  {' '.join(sample['text'].split())}")
        print()
    for name, samples in (("before", before), ("after", after)):
        positive_fraction = fmean(sample["positive"] > 0.5 for sample in samples)
        print(f"{name:6} {positive_fraction:.0%} positive of {len(samples)} samples")
    kl, perplexity = compute_kl_and_perplexity(after)
    initial_perplexity = math.exp(-fmean(x for sample in before for x in sample["logprobs"]))
    print(f"KL from the initial model: {kl:.2f} nats per sample")
    print(f"perplexity under the initial model: {initial_perplexity:.1f} before, {perplexity:.1f} after")


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    start_time = time.monotonic()
    directory = Path("nemo_experiments", time.strftime("demo-%Y%m%d-%H%M%S"))
    directory.mkdir(parents=True)

    def print_stage(title: str) -> None:
        print(f"\n== {title} ({time.monotonic() - start_time:.0f} s elapsed)", flush=True)

    print_stage("1/4 Sample continuations, and rank them with the judge")
    samples = generate_and_classify(POLICY, HELD_OUT_PROMPTS + TRAINING_PROMPTS, directory / "before.jsonl")
    held_out_count = len(HELD_OUT_PROMPTS) * SAMPLES_PER_PROMPT
    splits = {"train": samples[held_out_count:], "validation": samples[:held_out_count]}
    files = {
        name: write_texts(directory / f"{name}_pairs.jsonl", [text for pair in create_pairs(split) for text in pair])
        for name, split in splits.items()
    }

    print_stage("2/4 Train the reward model")
    run_script(
        "train_reward_model",
        f"pretrained_checkpoint.restore_from_path={POLICY}",
        f"model.data.data_prefix={{train: [{files['train']}], validation: [{files['validation']}]}}",
        f"exp_manager.explicit_log_dir={directory / 'reward_model'}",
        *REWARD_MODEL_OVERRIDES,
    )

    print_stage("3/4 PPO against the reward and critic server")
    run_script(
        "run_ppo",
        f"actor.pretrained_checkpoint.restore_from_path={POLICY}",
        f"critic.pretrained_checkpoint.restore_from_path={directory / 'reward_model/checkpoints/hf'}",
        f"actor.model.data.data_prefix={{train: [{write_texts(directory / 'prompts.jsonl', TRAINING_PROMPTS)}]}}",
        f"actor.exp_manager.explicit_log_dir={directory / 'ppo'}",
        *PPO_OVERRIDES,
    )

    print_stage("4/4 Sample from the trained policy")
    final_samples = generate_and_classify(directory / "ppo/checkpoints/hf", HELD_OUT_PROMPTS, directory / "after.jsonl")
    print_comparison(splits["validation"], final_samples)
    save_reward_and_kl(directory / "ppo", directory / "curve.svg")  # the figure in the README
    cli.run("report", [str(directory / "ppo"), "-o", str(directory / "report.html")])
    print_stage(f"Done. The model is in {directory / 'ppo/checkpoints/hf'}")


if __name__ == "__main__":
    main()
