"""Runs the trainers on real data through the user's commands, and prints their results."""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

from nemo_like_aligner.launch.cluster import find_free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXECUTABLE = Path(sys.executable).with_name("nemo-like-aligner")
MAX_LENGTH = 256
CHAT_PROMPT_TOKENS = "{system_turn_start: '<extra_id_0>', turn_start: '<extra_id_1>', label_start: '<extra_id_2>'}"
# With max_steps=1, the validation of such a run measures the initial model.
EVALUATION_OVERRIDES = ["model.optim.lr=0", "exp_manager.create_checkpoint_callback=false"]


def read_jsonl(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_jsonl(path: Path, records: list[dict]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def print_result(line: str) -> None:
    print(f"== {line}", flush=True)


def format_data_prefix(train_path: Path, validation_path: Path) -> str:
    return f"model.data.data_prefix={{train: [{train_path}], validation: [{validation_path}]}}"


def run_command(name: str, *arguments: object) -> None:
    subprocess.run([EXECUTABLE, name, *map(str, arguments)], check=True)


def run_trainer(command: str, log_directory: Path, *overrides: str, max_length: int = MAX_LENGTH) -> list[dict]:
    """Returns the metrics of each step."""
    start_time = time.monotonic()
    defaults = [f"pretrained_checkpoint.restore_from_path={MODEL}", f"model.encoder_seq_length={max_length}"]
    defaults += ["model.global_batch_size=16", "model.optim.sched.warmup_steps=2"]
    run_command(command, *defaults, f"exp_manager.explicit_log_dir={log_directory}", *overrides)
    metrics = read_jsonl(log_directory / "metrics.jsonl")
    print_result(f"{log_directory.name}: {len(metrics)} steps, {time.monotonic() - start_time:.0f} s in total")
    return metrics


def compare_losses(command: str, block: str, log_directory: Path, *overrides: str) -> None:
    """Prints the validation loss before and after training."""
    name, evaluation = log_directory.name, [*EVALUATION_OVERRIDES, f"trainer.{block}.max_steps=1"]
    before = run_trainer(command, log_directory.with_name(f"{name}_before"), *overrides, *evaluation)[-1]
    after = run_trainer(command, log_directory, *overrides, "model.optim.lr=5e-5")[-1]
    print_result(f"{name}: held-out loss {before['val/loss']:.3f} before, {after['val/loss']:.3f} after")


def run_sft(log_directory: Path, train_path: Path, validation_path: Path, override: str) -> None:
    files = f"model.data.train_ds.file_path={train_path}", f"model.data.validation_ds.file_path={validation_path}"
    compare_losses("train_gpt_sft", "sft", log_directory, override, *files)


def run_preferences(data_directory: Path, output_directory: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def count_tokens(pair: dict, key: str) -> int:
        return len(tokenizer.apply_chat_template(pair["prompt"] + pair[key]).input_ids)

    pairs = read_jsonl(data_directory / "oasst1_pairs.jsonl")
    pairs = [x for x in pairs if max(count_tokens(x, "chosen"), count_tokens(x, "rejected")) <= MAX_LENGTH]
    trees = sorted({pair["tree"] for pair in pairs})
    held_out_trees = set(random.Random(0).sample(trees, len(trees) // 4))
    train_pairs = [pair for pair in pairs if pair["tree"] not in held_out_trees]
    held_out_pairs = [pair for pair in pairs if pair["tree"] in held_out_trees]
    accuracy = fmean(count_tokens(pair, "chosen") > count_tokens(pair, "rejected") for pair in held_out_pairs)
    print_result(f"pairs: {len(train_pairs)} training, {len(held_out_pairs)} held out; length baseline {accuracy:.1%}")
    pair_paths, answer_paths = [], []
    for split, records in (("train", train_pairs), ("held_out", held_out_pairs)):
        pair_paths.append(write_jsonl(output_directory / f"{split}_pairs.jsonl", records))
        unique_answers = list({json.dumps(pair["chosen"]): pair for pair in records}.values())
        answer_paths.append(write_jsonl(output_directory / f"{split}_answers.jsonl", unique_answers))

    run_sft(output_directory / "sft", answer_paths[0], answer_paths[1], "model.data.fields.completion=chosen")
    for name, command, overrides in [
        ("reward_model", "train_reward_model", ["model.optim.lr=5e-5"]),
        ("dpo", "train_gpt_dpo", ["model.optim.lr=1e-5", "trainer.dpo.val_check_interval=100"]),
    ]:
        metrics = run_trainer(command, output_directory / name, format_data_prefix(*pair_paths), *overrides)[-1]
        print_result(f"{name}: held-out loss {metrics['val/loss']:.3f}, accuracy {metrics['val/acc']:.1%}")


def run_steerlm(data_directory: Path, output_directory: Path) -> None:
    messages_path, splits = data_directory / "oasst1_messages.jsonl", ("train", "val")
    run_command("preprocess_openassistant_data", "--input-file", messages_path, "-dir", output_directory)
    chat_paths = {split: output_directory / f"{split}.jsonl" for split in splits}
    regression_paths = {split: output_directory / f"regression_{split}.jsonl" for split in splits}
    for split, path in regression_paths.items():
        run_command("process_to_regression_format", "--input-file", chat_paths[split], "--output-file", path)
    overrides = ["model.reward_model_type=regression", "model.regression.num_attributes=9"]
    log_directory = output_directory / "regression_model"
    compare_losses(
        "train_reward_model", "rm", log_directory, format_data_prefix(*regression_paths.values()), *overrides
    )

    chats = {split: read_jsonl(path) for split, path in chat_paths.items()}
    chats["train"] = [chat for chat in chats["train"] if len(chat["conversations"]) == 2][:240]
    annotated_paths = {split: output_directory / f"annotated_{split}.jsonl" for split in splits}
    overrides = [f"rm_model_file={log_directory}/checkpoints/hf", f"model.encoder_seq_length={MAX_LENGTH}"]
    port = find_free_port()
    server = subprocess.Popen([EXECUTABLE, "serve_reward_model", f"inference.port={port}", *overrides])
    try:
        for split, output_path in annotated_paths.items():
            input_path = write_jsonl(output_directory / f"chats_{split}.jsonl", chats[split])
            flags = ["--input-file", input_path, "--output-file", output_path, "--port", port, "--timeout", 300]
            run_command("attribute_annotate", *flags)
            is_too_long = ["exceeded" in record for record in read_jsonl(output_path)]
            print_result(f"annotated {split}: {len(is_too_long)} records, {sum(is_too_long)} too long")
    finally:
        server.terminate()
        server.wait()
    override = f"model.data.chat_prompt_tokens={CHAT_PROMPT_TOKENS}"
    run_sft(output_directory / "steerlm_sft", annotated_paths["train"], annotated_paths["val"], override)


def run_grpo(data_directory: Path, output_directory: Path) -> None:
    problems = read_jsonl(data_directory / "gsm8k_test.jsonl")
    train_path = write_jsonl(output_directory / "train_problems.jsonl", problems[64:])
    validation_path = write_jsonl(output_directory / "held_out_problems.jsonl", problems[:64])
    overrides = [
        format_data_prefix(train_path, validation_path),
        "model.data.chat=true",
        "model.data.fields.prompt=question",
        "rewards=[{function: math}]",
        "trainer.grpo.max_steps=4",
        "model.grpo={num_rollout_samples: 8, num_val_samples: 64, length_params: {max_length: 128}}",
        "model.global_batch_size=64",
        "model.optim.lr=5e-6",
    ]
    metrics = run_trainer("train_gpt_grpo", output_directory / "grpo", *overrides, max_length=512)
    accuracies = ", ".join(f"{step['train_rollouts/rewards']:.1%}" for step in metrics)
    print_result(f"grpo: accuracy by step {accuracies}; held-out accuracy {metrics[-1]['val_rollouts/rewards']:.1%}")
    ended_fraction = fmean(step["train_rollouts/fraction_of_samples_properly_ended"] for step in metrics)
    print_result(f"grpo: {ended_fraction:.0%} of the samples end within the length limit")


if __name__ == "__main__":
    experiments = {"preferences": run_preferences, "steerlm": run_steerlm, "grpo": run_grpo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that docs/results.md describes")
    parser.add_argument("--output", type=Path, default=Path("nemo_experiments/real_data"))
    parser.add_argument("--experiments", nargs="+", choices=experiments, default=list(experiments))
    args = parser.parse_args()
    for name in args.experiments:
        (args.output / name).mkdir(parents=True, exist_ok=True)
        experiments[name](args.data, args.output / name)
