"""Compares the memory plan with the measured peak, on random models of several sizes, lengths and layouts."""

import random
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))  # for the tests' random models

from tests.models import make_model, write_records


class Case(NamedTuple):
    command: str
    family: str
    model_size: str
    row_length: int  # in tokens
    batch_size: int
    overrides: list[str]


TOLERANCE, POLL_INTERVAL_S = 0.15, 0.1
SHAPES = {  # hidden size, layer count, feed-forward size, vocabulary size
    "20M": (384, 8, 1024, 16000),
    "60M": (640, 10, 1728, 24000),
    "130M": (1024, 9, 2816, 32000),
}
FULL_RECOMPUTE = "model.activations_checkpoint_granularity=full"
LORA = "model.peft={peft_scheme: lora, lora_tuning: {target_modules: [all]}}"
TP2, PP2 = "model.tensor_model_parallel_size=2", "model.pipeline_model_parallel_size=2"
CASES = [
    Case("train_gpt_sft", "llama", "130M", 128, 4, []),
    Case("train_gpt_sft", "llama", "20M", 4000, 1, []),
    Case("train_gpt_sft", "llama", "60M", 2000, 1, [FULL_RECOMPUTE]),
    Case("train_gpt_sft", "qwen3", "130M", 1000, 1, [LORA]),
    Case("train_gpt_sft", "gpt2", "60M", 500, 2, ["trainer.devices=2"]),
    Case("train_gpt_dpo", "llama", "60M", 500, 1, [TP2]),
    Case("train_reward_model", "nemotron", "130M", 250, 2, [PP2]),
    Case("train_gpt_sft", "llama", "60M", 500, 2, [TP2, PP2, "model.sequence_parallel=true"]),
    Case("train_gpt_sft", "llama", "60M", 64, 2, ["trainer.precision=32"]),
    Case("train_gpt_grpo", "llama", "60M", 250, 4, []),
    Case("generate", "llama", "60M", 200, 32, []),
    Case("run_ppo", "llama", "60M", 250, 4, []),
]


def build_overrides(case: Case, model_path: Path, data_path: Path) -> list[str]:
    checkpoint = f"pretrained_checkpoint.restore_from_path={model_path}"
    if case.command == "generate":
        return [checkpoint, f"prompts_file={data_path}", "length_params.max_length=16", f"output_file={data_path}.out"]
    data_key = "model.data.train_ds.file_path" if case.command == "train_gpt_sft" else "model.data.data_prefix.train"
    batch_size = f"model.global_batch_size={case.batch_size}"
    overrides = [checkpoint, batch_size, f"{data_key}={data_path}", *case.overrides]
    if case.command not in ("run_ppo", "train_gpt_grpo"):
        return overrides
    block = "ppo" if case.command == "run_ppo" else "grpo"
    overrides += [f"model.{block}={{num_rollout_samples: {case.batch_size}, length_params: {{max_length: 16}}}}"]
    if block == "grpo":
        return [*overrides, "rewards=[{function: math}]", "trainer.grpo.num_rollouts_per_prompt=2"]
    return [*(f"actor.{x}" for x in overrides), f"critic.{checkpoint}/critic", f"critic.{batch_size}"]


def measure_command(command: str, overrides: list[str], directory: Path) -> tuple[float, float]:
    """Returns the planned memory and the peak total PSS of all processes, in GiB."""
    executable, peak_bytes = Path(sys.executable).with_name("nemo-like-aligner"), 0
    with (
        (directory / "log").open("w") as log_file,
        psutil.Popen([executable, command, *overrides], stderr=log_file, cwd=directory) as process,
    ):
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(x.memory_full_info().pss for x in processes))
            time.sleep(POLL_INTERVAL_S)
    log = (directory / "log").read_text()
    if process.returncode:
        sys.exit(log)
    # PPO logs two plans. The actor's includes the critic.
    return max(map(float, re.findall(r"plan fits: ([\d.]+) of", log))), peak_bytes / 2**30


def run_case(case: Case, directory: Path) -> tuple[float, float]:
    hidden_size, layer_count, ffn_size, vocab_size = SHAPES[case.model_size]
    config = {"hidden_size": hidden_size, "num_hidden_layers": layer_count, "vocab_size": vocab_size}
    config |= {"num_attention_heads": hidden_size // 64, "max_position_embeddings": 4096}
    config |= {"n_inner": ffn_size} if case.family == "gpt2" else {"intermediate_size": ffn_size, "head_dim": 64}
    model_path = make_model(directory / "model", case.family, initializer_range=0.02, **config)
    if case.command == "run_ppo":
        make_model(model_path / "critic", case.family, labels=1, initializer_range=0.02, **config)

    def create_text() -> str:
        """Each word is one token."""
        return "".join(f" {word}" for word in random.choices(["cat", "dog", "good"], k=case.row_length))

    indices = range(case.batch_size * (1 if case.command == "generate" else 2))
    records: list[dict]
    if case.command in ("train_gpt_dpo", "train_reward_model"):
        records = [{"prompt": "a", "chosen": create_text(), "rejected": create_text()} for _ in indices]
    else:
        records = [{"text": create_text(), "answer": 1} for _ in indices]
    data_path = write_records(directory / "data.jsonl", records)
    return measure_command(case.command, build_overrides(case, model_path, data_path), directory)


def main() -> None:
    """The arguments are indices into CASES. By default, all cases run."""
    random.seed(0)
    print("| Command | Model | Sequences x tokens | Setting | Planned, GiB | Peak, GiB | Error |")
    print("| --- " * 7 + "|")
    max_error = 0.0
    for case in [CASES[int(index)] for index in sys.argv[1:]] or CASES:
        with tempfile.TemporaryDirectory() as directory:
            planned_gib, peak_gib = run_case(case, Path(directory))
        max_error = max(max_error, abs(error := planned_gib / peak_gib - 1))
        cells = [case.command, f"{case.family} {case.model_size}", f"{case.batch_size} x {case.row_length}"]
        cells += [" ".join(case.overrides), f"{planned_gib:.2f}", f"{peak_gib:.2f}", f"{error:+.0%}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    if max_error > TOLERANCE:
        sys.exit(f"the maximum error is {max_error:.0%}; expected at most {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
