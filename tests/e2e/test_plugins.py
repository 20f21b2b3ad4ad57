"""One file outside the package adds an algorithm, a model family or a reward to the user's command."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_like_aligner import UserError, cli
from tests.harness import ROOT, get_layout_overrides, read_jsonl
from tests.models import compute_reference_logprobs, make_model, make_sentences, write_records

PLUGINS = ROOT / "tests/plugins"


def compute_mean_logprob(model, tokenizer, prompt, answer):
    start = len(tokenizer(prompt).input_ids)
    row = torch.tensor([*tokenizer(prompt + answer).input_ids, tokenizer.eos_token_id])
    return compute_reference_logprobs(model, row).gather(1, row[1:, None])[start - 1 :].mean()


def test_an_algorithm_plugin_trains_a_family_plugin_with_the_loss_of_transformers(tmp_path):
    """In a new interpreter, so that the plugins are not registered for other tests."""
    directory = make_model(tmp_path / "model", "arcee")
    records = [{"prompt": text, "chosen": " good", "rejected": " bad dog"} for text in make_sentences(8, seed=1)]
    overrides = [
        f"plugins=[{PLUGINS}/simpo.py, {PLUGINS}/arcee.py]",
        f"pretrained_checkpoint.restore_from_path={directory}",
        f"model.data.data_prefix.train={write_records(tmp_path / 'pairs.jsonl', records)}",
        f"exp_manager.explicit_log_dir={tmp_path}/run",
        "model={global_batch_size: 8, simpo: {beta: 3}, optim: {lr: 1e-2}}",
        "trainer.simpo.max_epochs=3",
        *get_layout_overrides("tp2"),
    ]
    command = [sys.executable, "-c", "from nemo_like_aligner.cli import main; main()", "train_gpt_simpo", *overrides]
    subprocess.run(command, check=True)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    chosen, rejected = (
        torch.stack([compute_mean_logprob(model, tokenizer, x["prompt"], x[name]) for x in records])
        for name in ("chosen", "rejected")
    )
    losses = [row["train/loss"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")]
    assert losses[0] == pytest.approx(-F.logsigmoid(3 * (chosen - rejected) - 1).mean().item(), abs=1e-4)
    assert len(losses) == 3 and losses[2] < losses[0]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/checkpoints/hf").config.model_type == "arcee"


def test_a_reward_plugin_is_available_by_its_name(policy, prompts, tmp_path):
    overrides = [
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"model.data.data_prefix.train={prompts}",
        f"exp_manager.explicit_log_dir={tmp_path}",
        "rewards=[{function: word_count, scale: 0.5}]",
        "model.grpo={num_rollout_samples: 2, length_params: {max_length: 8}}",
        "trainer.grpo.max_steps=1",
        *get_layout_overrides("one"),
    ]
    with pytest.raises(UserError, match="function=word_count is invalid; expected classifier, math"):
        cli.run("train_gpt_grpo", overrides)
    cli.run("train_gpt_grpo", [*overrides, f"plugins=[{PLUGINS}/word_count.py]"])
    samples = read_jsonl(tmp_path / "samples.jsonl")
    assert [x["reward"] for x in samples] == [0.5 * len(x["response"].split()) for x in samples] != []
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["train_rollouts/rewards/word_count"] > 0


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("raising_plugin.py", "1 / 0", "cannot import .*raising_plugin.py: ZeroDivisionError"),
        ("json.py", "", "another module is named json"),
        ("empty_plugin.py", "", "unknown command train_gpt_other"),
    ],
)
def test_an_invalid_plugin_raises(file_name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / file_name).write_text(content)
    with pytest.raises(UserError, match=message):
        cli.run("train_gpt_other", [f"plugins=[{tmp_path / file_name}]"])
