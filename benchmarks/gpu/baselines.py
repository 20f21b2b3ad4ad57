"""transformers and TRL in bf16, on the same prompts and lengths as this package."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.gpu.aligner import time_call
from benchmarks.gpu.inputs import SEEDS, Inputs, Rows, decode_tokens
from benchmarks.speed.baseline_runner import run_module
from benchmarks.speed.job import KL_PENALTY, Job

MICRO_BATCH_SIZE = 16  # rows of up to 1,024 tokens, with their logits
GAE_LAMBDA, CLIP_RANGE = 0.95, 0.2


def time_generation(inputs: Inputs, row_count: int) -> float:
    model, rows = _load_model(inputs), inputs.create_rows(row_count, SEEDS[-1])
    _generate_samples(model, [(prompt, answer[:2]) for prompt, answer in rows])  # warmup
    return time_call(_generate_samples, model, rows)


def time_trl_ppo(inputs: Inputs, row_count: int, python: str) -> float:
    rows = inputs.create_all_rows(row_count)
    records = [{"prompt": decode_tokens(prompt), "new_tokens": len(answer)} for prompt, answer in rows]
    size, max_new_tokens = inputs.scale_count(row_count), max(len(answer) for _, answer in rows)
    policy, reward_model = inputs.prepare_model("1B"), inputs.prepare_model("1B", is_reward_model=True)
    job = Job("ppo", policy, records, [], reward_model, size, warmup_step_count=1, max_new_tokens=max_new_tokens)
    # TRL holds two copies of the logits of a rollout batch.
    sizes = {"micro_batch": min(size, MICRO_BATCH_SIZE // 2), "rollout_batch": min(size, 32)}
    with tempfile.TemporaryDirectory() as directory:
        return run_module(python, "trl_ppo", job, sizes | {"bf16": True, "gpu": True}, Path(directory))["seconds"]


def time_ppo(inputs: Inputs, row_count: int) -> float:
    """PPO's steps, for a machine without TRL. Unlike TRL, it sorts the rows by length."""
    policy, reference = (_load_model(inputs) for _ in range(2))
    reward_model, critic = (_load_model(inputs, is_reward_model=True) for _ in range(2))
    optimizer = torch.optim.AdamW([*policy.parameters(), *critic.parameters()], 9e-7, fused=True)

    def compute_logprobs(model: Any, tokens: Tensor, mask: Tensor) -> Tensor:
        logits = model.lm_head(model.model(tokens, use_cache=False).last_hidden_state[:, :-1][mask])
        logprobs = -torch.nn.functional.cross_entropy(logits.float(), tokens[:, 1:][mask], reduction="none")
        return torch.zeros_like(mask, dtype=logprobs.dtype).masked_scatter(mask, logprobs)

    def compute_values(tokens: Tensor, mask: Tensor) -> Tensor:
        return critic.score(critic.model(tokens, use_cache=False).last_hidden_state)[:, :-1, 0].float() * mask

    @torch.no_grad()
    def create_micro_batch(samples: list[tuple[int, Tensor]]) -> tuple[Tensor, ...]:
        tokens = pad_sequence([row for _, row in samples], True).to(inputs.device)
        mask = pad_sequence([torch.arange(1, len(row)) >= start for start, row in samples], True).to(inputs.device)
        logprobs, values = compute_logprobs(policy, tokens, mask), compute_values(tokens, mask)
        rewards = -KL_PENALTY * (logprobs - compute_logprobs(reference, tokens, mask)).abs()
        rewards[range(len(samples)), [len(row) - 2 for _, row in samples]] += reward_model(tokens).logits[:, 0]
        td_errors = (rewards + values.roll(-1, 1) * (mask.cumsum(1) < mask.sum(1, keepdim=True)) - values) * mask
        positions = torch.arange(mask.shape[1], device=inputs.device)
        return tokens, mask, logprobs, values, td_errors @ (GAE_LAMBDA ** (positions[:, None] - positions).abs()).tril()

    def run_step(seed: int) -> float:
        samples = sorted(_generate_samples(policy, inputs.create_rows(row_count, seed)), key=lambda x: len(x[1]))
        starts = range(0, len(samples), MICRO_BATCH_SIZE)
        micro_batches = [create_micro_batch(samples[start : start + MICRO_BATCH_SIZE]) for start in starts]
        all_advantages = torch.cat([advantages[mask] for _, mask, *_, advantages in micro_batches])
        for tokens, mask, old_logprobs, old_values, advantages in micro_batches:
            ratio = (compute_logprobs(policy, tokens, mask) - old_logprobs).exp()
            whitened = (advantages - all_advantages.mean()) / all_advantages.std()
            loss = -torch.minimum(ratio * whitened, ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * whitened)
            ((loss * mask).sum() / len(all_advantages)).backward()
            delta = compute_values(tokens, mask) - old_values
            clipped_delta = delta.clamp(-CLIP_RANGE, CLIP_RANGE)
            loss = torch.maximum((delta - advantages).square(), (clipped_delta - advantages).square()) / 2
            ((loss * mask).sum() / len(all_advantages)).backward()
        policy_norm, critic_norm = (torch.nn.utils.clip_grad_norm_(x.parameters(), 1.0) for x in (policy, critic))
        optimizer.step()
        optimizer.zero_grad()
        return (policy_norm + critic_norm).item()

    return [time_call(run_step, seed) for seed in SEEDS][-1]


def _load_model(inputs: Inputs, *, is_reward_model: bool = False) -> Any:
    model_class: Any = AutoModelForSequenceClassification if is_reward_model else AutoModelForCausalLM
    directory = inputs.prepare_model("1B", is_reward_model=is_reward_model)
    return model_class.from_pretrained(directory, dtype=torch.bfloat16).to(inputs.device)


def _generate_samples(model: Any, rows: Rows) -> list[tuple[int, Tensor]]:
    """Returns each row's prompt length and tokens. `generate` decodes every row until the longest one ends."""
    prompts = pad_sequence([torch.tensor(prompt) for prompt, _ in rows], True, padding_side="left").to(model.device)
    max_new_tokens, width = max(len(answer) for _, answer in rows), prompts.shape[1]
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": max_new_tokens, "max_new_tokens": max_new_tokens}
    tokens = model.generate(prompts, attention_mask=prompts != 0, **options).cpu()
    return [(len(x), row[width - len(x) : width + len(y)]) for row, (x, y) in zip(tokens, rows, strict=True)]
