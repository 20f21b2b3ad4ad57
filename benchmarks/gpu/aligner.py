"""The measurements of this package. Each function needs a new process, and returns the time of the last iteration."""

import os
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.gpu.inputs import ANSWER_LENGTH_RANGE, SEEDS, Inputs, decode_tokens
from benchmarks.speed.job import KL_PENALTY, LORA_RANK, read_jsonl, write_jsonl
from nemo_like_aligner import cli
from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.inference import SamplingParams, StopCriteria
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.distributed.context import DistributedContext, Supervisor
from nemo_like_aligner.distributed.parallel_config import ModelOptions, ParallelConfig
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.rewards.scorer import create_reward_head


def time_call(function: Callable, *arguments: object) -> float:
    """It does not synchronize the device, so `function` must copy its result to the host."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_device_limits(inputs: Inputs) -> tuple[float, float]:
    """Returns the FLOP/s of a large bf16 matmul, and the bytes per second that a copy reads and writes."""

    def time_fastest(call: Callable) -> float:
        return min(timeit.repeat(lambda: [call() for _ in range(10)][-1].flatten()[0].item(), number=1, repeat=3)) / 10

    size = inputs.scale_count(8192)
    left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=inputs.device)
    source, target = torch.ones(2, 8 * size**2, device=inputs.device)
    matmul_seconds, copy_seconds = time_fastest(lambda: left @ right), time_fastest(lambda: target.copy_(source))
    return 2 * size**3 / matmul_seconds, 2 * source.nbytes / copy_seconds


def time_ppo(inputs: Inputs, row_count: int) -> float:
    rows, generate = inputs.create_all_rows(row_count), ColocatedInferenceEngine.generate
    length_by_prompt = {tuple(prompt): len(answer) for prompt, answer in rows}

    def generate_fixed_lengths(inference: ColocatedInferenceEngine, prompts: Batch, *arguments: Any) -> Batch:
        lengths = torch.tensor([length_by_prompt[tuple(row.tolist())] for row in prompts.get_rows()])
        return generate(inference, prompts.with_row_columns(max_new_tokens=lengths), *arguments)

    batch_size, max_new_tokens = inputs.scale_count(row_count), inputs.scale_count(ANSWER_LENGTH_RANGE[1])
    overrides = [
        f"actor.model.ppo.num_rollout_samples={batch_size}",
        f"actor.model.ppo.length_params.min_length={max_new_tokens}",
        f"actor.model.ppo.length_params.max_length={max_new_tokens}",
        f"actor.trainer.ppo.initial_policy_kl_penalty={KL_PENALTY}",
        "actor.remote_critic_rm.in_process=true",
        f"critic.pretrained_checkpoint.restore_from_path={inputs.prepare_model('1B', is_reward_model=True)}",
        f"critic.model.global_batch_size={batch_size}",
        "critic.exp_manager.create_checkpoint_callback=false",
    ]
    records = [{"prompt": decode_tokens(prompt)} for prompt, _ in rows]
    with patch.object(ColocatedInferenceEngine, "generate", generate_fixed_lengths):
        return _time_step(inputs, "run_ppo", "ppo", "1B", records, overrides)


def time_sft(inputs: Inputs, row_count: int, shape: str, *, use_lora: bool = False) -> float:
    rows = inputs.create_all_rows(row_count)
    records = [{"prompt": decode_tokens(prompt), "completion": decode_tokens(answer)} for prompt, answer in rows]
    overrides = ["model.peft.peft_scheme=lora", f"model.peft.lora_tuning.adapter_dim={LORA_RANK}"] if use_lora else []
    return _time_step(inputs, "train_gpt_sft", "sft", shape, records, overrides)


def time_reward_step(inputs: Inputs, row_count: int, shape: str) -> float:
    """The two texts of a pair share only a prompt of one token, which the FLOP count omits."""
    texts = [decode_tokens(prompt + answer) for prompt, answer in inputs.create_all_rows(row_count)]
    pairs = zip(texts[::2], texts[1::2], strict=True)
    records = [{"prompt": decode_tokens([2]), "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]
    return _time_step(inputs, "train_reward_model", "rm", shape, records, [])


def time_decode(inputs: Inputs, row_count: int, shape: str) -> tuple[float, float]:
    """Returns the seconds of the entire generation, and of prefill only."""
    with _open_engine(inputs, shape) as engine:
        rows, max_new_tokens = inputs.create_rows(row_count, SEEDS[-1]), inputs.scale_count(ANSWER_LENGTH_RANGE[1])
        inference, stops = ColocatedInferenceEngine(engine), StopCriteria(Tokenizer(engine.checkpoint))
        lengths = torch.tensor([len(answer) for _, answer in rows])
        prompts = Batch.from_rows(prompt for prompt, _ in rows).with_row_columns(max_new_tokens=lengths)

        def time_generation(new_token_count: int) -> float:
            sampling = SamplingParams(stops, new_token_count, 2048, min_new_tokens=new_token_count)
            return time_call(inference.generate, prompts, sampling, ())

        return [(time_generation(max_new_tokens), time_generation(1)) for _ in SEEDS][-1]


def time_scoring(inputs: Inputs, row_count: int, shape: str) -> float:
    with _open_engine(inputs, shape, head_width=1) as engine:
        batches = [Batch.from_rows(x + y for x, y in inputs.create_rows(row_count, seed)) for seed in SEEDS]
        head = create_reward_head(engine.checkpoint.pad_id)
        return [time_call(engine.forward, batch, head) for batch in batches][-1]


@contextmanager
def _open_engine(inputs: Inputs, shape: str, head_width: int = 0) -> Iterator[Engine]:
    checkpoint = open_checkpoint(inputs.prepare_model(shape))
    distributed = DistributedContext(0, 1, inputs.device, "", Supervisor(lambda _: os._exit(1)))
    with distributed.activate():
        yield Engine(distributed, checkpoint, ModelOptions(ParallelConfig(1), torch.bfloat16), head_width=head_width)
    distributed.close()


def _time_step(
    inputs: Inputs, command: str, block: str, shape: str, records: list[dict], overrides: list[str]
) -> float:
    """Runs the user's command in this process, as the only rank of a job that torchrun could have started."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_port()))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as directory:
        data_path = write_jsonl(Path(directory, "records.jsonl"), records)
        common_overrides = [
            f"pretrained_checkpoint.restore_from_path={inputs.prepare_model(shape)}",
            f"model.data.{'train_ds.file_path' if block == 'sft' else 'data_prefix.train'}={data_path}",
            f"model.global_batch_size={len(records) // len(SEEDS)}",
            f"trainer.{block}.train_random_sampler=false",
            f"exp_manager.explicit_log_dir={directory}",
            "exp_manager.create_checkpoint_callback=false",
        ]
        prefix = "actor." if block == "ppo" else ""
        cli.run(command, [*(prefix + override for override in common_overrides), *overrides])
        return read_jsonl(Path(directory, "metrics.jsonl"))[-1]["timers/step_time"]
