"""The commands in the docs, in reading order, on a tiny model."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.jobs.commands import get_commands
from nemo_like_aligner.launch.cluster import find_free_port
from tests.harness import ROOT, read_jsonl, run_in_subprocess, start_script
from tests.models import make_model, make_sentences, write_records

PAGES = ["data", "sft", "preferences", "reward_model", "lora", "checkpoints", "ppo", "generation", "online", "steerlm"]
PAGES += ["environments"]
# These shorten the runs. PPO needs no server here, since the test of the RLHF tutorial starts one.
EXTRA_OVERRIDES = {
    "train_gpt_spin": ["trainer.spin.max_steps=1"],
    "train_gpt_dpo": ["trainer.dpo.max_steps=1"],
    "train_gpt_kto": ["trainer.kto.max_steps=1"],
    "train_gpt_grpo": ["trainer.grpo.max_steps=1"],
    "run_ppo": ["actor.trainer.ppo.max_steps=2", "actor.remote_critic_rm.in_process=true"],
}
TEXTS = make_sentences(32, seed=12, max_word_count=3)


def read_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)


def write_data(directory):
    """If a page shows example records, the data file consists of those."""
    examples = {
        "chats": ("sft", 0),
        "pairs": ("preferences", 0),
        "verdicts": ("preferences", 1),
        "scored": ("steerlm", 0),
    }
    for name, (page, index) in examples.items():
        for prefix in ("", "held_out_"):
            (directory / f"{prefix}{name}.jsonl").write_text(read_code_blocks(page, "json")[index] * 16)
    for prefix in ("", "held_out_"):
        write_records(directory / f"{prefix}prompts.jsonl", [{"prompt": text} for text in TEXTS])
    (directory / "questions.csv").write_text("question,answer\n" + "".join(f"{n}+1?,{n + 1}\n" for n in range(8)))
    (directory / "my_rewards.py").write_text(read_code_blocks("rewards", "python")[0])
    reply = {"role": "assistant", "text": "good", "labels": {"name": ["quality"], "value": [0.5]}}
    prompts = [{"message_id": n, "role": "prompter", "text": text} for n, text in enumerate(TEXTS)]
    replies = [reply | {"message_id": f"r{n}", "parent_id": n} for n in range(len(TEXTS))]
    write_records(directory / "messages.jsonl", prompts + replies)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=512, num_hidden_layers=1)


def run_pages(pages, model, monkeypatch, extra_overrides):
    """Runs the pages' bash blocks, and returns the names of the package's foreground commands in them."""
    script = "".join(block for page in pages for block in read_code_blocks(page, "bash")).replace("\\\n", "")
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)).replace("5555", str(find_free_port()))
    script, command_names = re.sub(r"\$('.*?')", r"\1", script), set()  # shlex lacks bash's $'...'
    with ExitStack() as servers:
        for line in script.replace("&&", "\n").splitlines():
            match shlex.split(line):
                case ["nemo-like-aligner", name, *arguments, "&"]:
                    servers.enter_context(start_script(name, arguments, Path("server.log").absolute()))
                case ["nemo-like-aligner", name, *arguments]:
                    cli.run(name, arguments + extra_overrides.get(name, []))
                    command_names.add(name)
                case ["cd", directory]:
                    monkeypatch.chdir(directory)
                case ["python", *arguments]:
                    subprocess.run([sys.executable, *arguments], check=True)
                case ["grep", *_] as command:  # 1 is "no match", which is expected of a random model
                    assert subprocess.run(command, check=False).returncode in (0, 1)
                case [_, *_] as command:
                    subprocess.run(command, check=True)
    for directory in map(Path, re.findall(r"explicit_log_dir=(\w+)", script)):
        assert read_jsonl(directory / "metrics.jsonl") and any(directory.glob("checkpoints/hf/*.safetensors"))
    return command_names


def test_the_quick_start_and_the_rlhf_tutorial_run_in_sequence(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    run_pages(["quick_start", "rlhf"], model, monkeypatch, {})
    assert [len(read_jsonl(f"{x}.jsonl")) for x in ("before", "after")] == [64, 64]
    assert [read_jsonl(f"{x}/metrics.jsonl")[-1]["step"] for x in ("sft", "rm", "ppo")] == [3, 3, 3]
    for name in ("rewards", "init_policy_kl", "fraction_of_samples_properly_ended"):  # the page tells users to check
        assert f"train_rollouts/{name}" in read_jsonl("ppo/metrics.jsonl")[-1]


@pytest.mark.slow
def test_the_other_commands_run_as_written(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    command_names = run_pages(PAGES, model, monkeypatch, EXTRA_OVERRIDES)
    trainer_names = {name for name in get_commands() if name.startswith("train")}
    assert trainer_names - command_names == {"train_gpt_ppo_actor"}  # run_ppo starts it


def test_the_policy_example_runs_as_written(model, tmp_path):
    code = read_code_blocks("agents", "python")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
    run_in_subprocess(exec, code.replace('"agent"', repr(str(tmp_path))), {})
    assert (tmp_path / "model.safetensors").exists()
