"""The `rewards` key of a training command: reward functions, their weighted sum, and their errors."""

import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.data.tokenizer import Tokenizer
from tests.harness import ROOT, get_layout_overrides, read_jsonl
from tests.models import compute_reference_rewards, write_records

REWARDS_FILE = ROOT / "tests/toy_rewards.py"
GREEDY = ["sampling_params.use_greedy=true", "length_params.max_length=4"]


def train_one_step(policy, directory, records, rewards, layout="one"):
    overrides = [
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"exp_manager.explicit_log_dir={directory}",
        f"model.data.data_prefix.train={write_records(directory / 'prompts.jsonl', records)}",
        f"rewards={rewards}",
        *(f"model.rs.{override}" for override in [*GREEDY, f"num_rollout_samples={len(records)}"]),
    ]
    cli.run("train_gpt_rs_actor", [*overrides, *get_layout_overrides(layout)])
    return read_jsonl(directory / "metrics.jsonl")[0]


def test_sources_receive_record_fields_are_weighted_and_are_logged_separately(policy, reward_model, tmp_path):
    records = [{"prompt": "the cat", "scale": 1, "answer": 7}, {"prompt": "a dog", "scale": 10, "answer": 7}]
    sources = f"{{function: {REWARDS_FILE}:score_length, weight: 0.5}}, {{function: math, name: sums}}"
    sources += f", {{function: classifier, model: {reward_model}, with_prompt: true, weight: -2}}"
    metrics = train_one_step(policy, tmp_path, records, f"[{sources}]", "pp2")

    overrides = [f"pretrained_checkpoint.restore_from_path={policy}", f"prompts_file={tmp_path}/prompts.jsonl"]
    cli.run("generate", [*overrides, f"output_file={tmp_path}/output.jsonl", *GREEDY, *get_layout_overrides("one")])
    samples = read_jsonl(tmp_path / "output.jsonl")
    length = (len(samples[0]["response"]) + 10 * len(samples[1]["response"])) / 2
    rows = Tokenizer(open_checkpoint(str(reward_model))).encode([x["prompt"] + x["response"] for x in samples])
    score = compute_reference_rewards(reward_model, rows).mean().item()
    actual = [metrics[f"train_rollouts/rewards{suffix}"] for suffix in ("/score_length", "/sums", "/classifier", "")]
    assert actual == pytest.approx([length, 0, score, length / 2 - 2 * score], abs=1e-4)


@pytest.mark.parametrize(
    ("failure", "message"),
    [("nan", "returned nan"), ("none", "returned None"), ("raise", "ZeroDivisionError"), ("exit", "SystemExit")],
)
def test_a_failing_function_stops_the_run_and_reports_the_sample(failure, message, policy, tmp_path):
    records = [{"prompt": "the cat"}, {"prompt": "a dog", "failure": failure}]
    with pytest.raises(UserError, match=f"(?s)`score_or_fail` .*{message}.*prompt: 'a dog'.*response: .*'failure'"):
        train_one_step(policy, tmp_path, records, f"[{{function: {REWARDS_FILE}:score_or_fail}}]", "dp2")


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ("[{function: missing.py:f}]", "cannot load the reward function missing.py:f"),
        (f"[{{function: {REWARDS_FILE}:score_or_fail, wieght: 2}}]", "unexpected keyword argument 'wieght'"),
        ("[{function: math}, {function: math}]", "two entries of rewards are named math: set `name`"),
        ("[{server: localhost}]", "host:port"),
    ],
    ids=["missing_file", "unknown_option", "duplicate_name", "missing_port"],
)
def test_an_invalid_source_is_rejected_at_startup(rewards, message, policy, tmp_path):
    with pytest.raises(UserError, match=message):
        train_one_step(policy, tmp_path, [{"prompt": "a"}], rewards)
