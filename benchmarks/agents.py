"""Scoring speed against transformers, and learning in the grid world. docs/performance.md describes the method."""

import argparse
import copy
import json
import random
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from nemo_like_aligner import Policy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parent.parent / "examples"
CONTEXT_COUNT, CONTEXT_LENGTH_RANGE = 32, (180, 220)
CANDIDATES = [
    " go north",
    " go south",
    " turn left",
    " turn right",
    " pick up the key",
    " open the door",
    " wait",
    " drop it",
]
BASELINE_BATCH_SIZE = 8  # contexts
GRID_WORLD_OVERRIDES = [
    *(f"{role}.pretrained_checkpoint.restore_from_path={MODEL}" for role in ("actor", "critic")),
    f"actor.environment.class={EXAMPLES}/environments/grid_world.py:GridWorld",
    "actor.model.encoder_seq_length=256",
    "actor.model.ppo={num_rollout_samples: 16, num_val_samples: 200}",
    "actor.trainer.ppo={max_steps: 16, discount_factor: 0.3, initial_policy_kl_penalty: 0}",
    "actor.model.optim={lr: 3e-5, sched: {warmup_steps: 2, min_lr: 3e-5}}",
]
Rows = list[list[int]]


def pad_rows(rows: Rows, padding_side: str) -> tuple[Tensor, Tensor]:
    """Returns the tokens, and a mask that is false at padding."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1, padding_side)
    return tokens.clamp(min=0), tokens >= 0


def sum_logprobs(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    return (logits.log_softmax(2).gather(2, targets.unsqueeze(2)).squeeze(2) * mask).sum(1)


def score_all_pairs(model: PreTrainedModel, contexts: Rows, candidates: Rows) -> Tensor:
    """The pairs of one context form a batch with little padding. Only the scored positions have logits."""
    targets, mask = pad_rows(candidates, "right")
    batches = (torch.cat([torch.tensor(x).expand(len(targets), -1), targets[:, :-1]], 1) for x in contexts)
    outputs = (model(batch, logits_to_keep=targets.shape[1], use_cache=False) for batch in batches)
    return torch.stack([sum_logprobs(output.logits, targets, mask) for output in outputs])


def score_with_kv_cache(model: PreTrainedModel, contexts: Rows, candidates: Rows) -> Tensor:
    """`contexts` is sorted by length."""
    scores, candidate_count = [], len(candidates)
    for start in range(0, len(contexts), BASELINE_BATCH_SIZE):
        tokens, context_mask = pad_rows(contexts[start : start + BASELINE_BATCH_SIZE], "left")
        targets, target_mask = (x.repeat(len(tokens), 1) for x in pad_rows(candidates, "right"))
        prefill = model(tokens, context_mask, (context_mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=1)
        (cache := copy.copy(prefill.past_key_values)).batch_repeat_interleave(candidate_count)
        context_mask = context_mask.repeat_interleave(candidate_count, 0)
        attention_mask = torch.cat([context_mask, torch.ones_like(target_mask[:, 1:])], 1)
        positions = (attention_mask.cumsum(1) - 1)[:, 1 - targets.shape[1] :]
        logits = model(targets[:, :-1], attention_mask, positions, cache).logits
        logits = torch.cat([prefill.logits.repeat_interleave(candidate_count, 0), logits], 1)
        scores.append(sum_logprobs(logits, targets, target_mask))
    return torch.cat(scores).view(len(contexts), -1)


@torch.no_grad()
def measure_scoring(data_directory: Path) -> None:
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    messages = map(json.loads, (data_directory / "oasst1_messages.jsonl").read_bytes().splitlines())
    rows = [row for row in (tokenizer(x["text"]).input_ids for x in messages) if len(row) >= CONTEXT_LENGTH_RANGE[1]]
    texts = [tokenizer.decode(row[: rng.randint(*CONTEXT_LENGTH_RANGE)]) for row in rows[:CONTEXT_COUNT]]
    texts.sort(key=lambda text: len(tokenizer(text).input_ids))
    contexts, candidates = tokenizer(texts).input_ids, tokenizer(CANDIDATES).input_ids
    policy = Policy.load(MODEL, "trainer.accelerator=cpu", "trainer.precision=32")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    score_functions: dict[str, Callable[[int], Tensor]] = {
        "Policy.score": lambda count: torch.stack(policy.score(texts[:count], [CANDIDATES] * count)),
        "transformers, all pairs": lambda count: score_all_pairs(model, contexts[:count], candidates),
        "transformers, KV cache": lambda count: score_with_kv_cache(model, contexts[:count], candidates),
    }
    results = []
    for name, score_contexts in score_functions.items():
        score_contexts(2)  # warmup
        start_time = time.perf_counter()
        results.append((score_contexts(CONTEXT_COUNT), time.perf_counter() - start_time))
        (policy_scores, policy_seconds), (scores, seconds) = results[0], results[-1]
        difference = (scores - policy_scores).abs().max()
        print(f"{name:28}{seconds:6.1f} s{seconds / policy_seconds:6.2f}x  maximum difference {difference:.1e}")


def estimate_random_success_rate(episode_count: int = 20_000) -> float:
    environment, rng = runpy.run_path(str(EXAMPLES / "environments/grid_world.py"))["GridWorld"](), random.Random(0)

    def run_episode(seed: int) -> bool:
        (_, info), terminated, truncated = environment.reset(seed=seed), False, False
        while not (terminated or truncated):
            _, _, terminated, truncated, info = environment.step(rng.choice(info["candidates"]))
        return info["is_success"]

    return fmean(map(run_episode, range(episode_count)))


def measure_learning(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        overrides = [*GRID_WORLD_OVERRIDES, *overrides, f"actor.exp_manager.explicit_log_dir={directory}"]
        start_time = time.perf_counter()
        subprocess.run([sys.executable, EXAMPLES / "nlp/gpt/run_ppo.py", *overrides], check=True)
        seconds = time.perf_counter() - start_time
        metrics = [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]
    print(f"success rate of a random policy: {estimate_random_success_rate():.0%}")
    print("success rate by step:", *(f"{step['train_rollouts/success_rate']:.0%}" for step in metrics))
    print(f"validation success rate after {seconds:.0f} s: {metrics[-1]['val_rollouts/success_rate']:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["scoring", "learning"])
    parser.add_argument("overrides", nargs="*", help="for `learning`")
    parser.add_argument("--data", type=Path, help="for `scoring`: the directory of oasst1_messages.jsonl")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.benchmark == "scoring":
        measure_scoring(args.data)
    else:
        measure_learning(args.overrides)
