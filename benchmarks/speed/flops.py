"""The machine's peak throughput, and the floating-point operations (FLOPs) of a job."""

import timeit
from functools import partial

import torch
from transformers import AutoConfig, PreTrainedConfig

from benchmarks.speed.job import Job

# The cost of a row in forward passes: with logits for the answer, and without logits. A training pass costs 3.
PASS_COUNTS = {
    "ppo": (1 + 1 + 3, 1 + 1 + 3),  # generation, reference, actor; reward, values, critic
    "grpo": (1 + 3, 0),
    "rloo": (1 + 1 + 3, 0),
    "reward": (0, 3),
    "dpo": (1 + 3, 0),
    "kto": (1 + 3 + 2, 0),  # both models also run on the mismatched rows
    "sft": (3, 0),
    "lora": (2, 0),  # frozen weights have no gradient
    "generate": (1, 0),
    "server": (0, 1),
    "annotate": (0, 1),
}
HAS_NATIVE_BF16 = torch.cpu._is_avx512_bf16_supported()


def measure_peak_flops() -> float:
    """The higher FLOP/s of torch.mm and oneDNN's linear, in this package's default dtype."""
    peak_flops, ops = 0.0, torch.ops.mkldnn
    for size in (1024, 2048):
        inputs, weight = torch.randn(2, size, size, dtype=torch.bfloat16 if HAS_NATIVE_BF16 else torch.float32)
        linear = partial(ops._linear_pointwise, inputs, ops._reorder_linear_weight(weight, size), None, "none", [], "")
        for matmul in (partial(torch.mm, inputs, weight), linear):
            peak_flops = max(peak_flops, 2 * size**3 / min(timeit.repeat(matmul, number=1, repeat=5)))
    return peak_flops


def count_parameters(config: PreTrainedConfig) -> tuple[int, int]:
    """Of all transformer layers, and of the output layer."""
    attention_width = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    count_per_layer = config.hidden_size * (attention_width + 3 * config.intermediate_size)
    return config.num_hidden_layers * count_per_layer, config.hidden_size * config.vocab_size


def count_row_flops(config: PreTrainedConfig, task: str, prompt_length: float, answer_length: float) -> float:
    (layers_size, output_size), length = count_parameters(config), prompt_length + answer_length
    logits_pass_count, pass_count = PASS_COUNTS[task][0], sum(PASS_COUNTS[task])
    # Causal attention computes half of each of its two matmuls.
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * length**2
    linear = pass_count * layers_size * length + logits_pass_count * output_size * answer_length
    return 2 * (linear + (3 if task == "lora" else pass_count) * attention)


def count_step_flops(job: Job, token_count: float) -> float | None:
    """For a step of `token_count` tokens, without padding. A shared prefix counts in every row that has it."""
    if (task := job.task.partition("-")[0]) not in PASS_COUNTS:
        return None
    config = AutoConfig.from_pretrained(job.model)
    prompt_token_count, answer_token_count = map(sum, zip(*job.lengths, strict=True))
    # PPO's samples may stop before the length limit.
    fraction = (token_count * job.step_count - prompt_token_count) / answer_token_count if task == "ppo" else 1
    flop_count = sum(count_row_flops(config, task, prompt, answer * fraction) for prompt, answer in job.lengths)
    return flop_count / job.step_count
