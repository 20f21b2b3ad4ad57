"""The metrics, samples and config that a run writes to JSONL, YAML, TensorBoard and Weights & Biases."""

import json
import struct
import sys

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from nemo_like_aligner.common.config import nest_values
from nemo_like_aligner.jobs.commands import get_commands
from tests.commands import REWARDS_FILE, run_grpo
from tests.harness import copy_interrupted_run, read_jsonl, read_metrics
from tests.models import make_sentences

# W&B writes a LevelDB log: a sequence of blocks, in which each fragment of a record has a header.
BLOCK_BYTES, HEADER_BYTES = 2**15, 7
FULL_RECORD, LAST_FRAGMENT = 1, 4


@pytest.fixture(scope="module")
def baseline(policy, prompts, tmp_path_factory):
    return run_grpo(policy, prompts, tmp_path_factory.mktemp("baseline"))


def read_wandb_records(path):
    data, offset, record = path.read_bytes(), HEADER_BYTES, b""
    while offset + HEADER_BYTES <= len(data):
        length, fragment_type = struct.unpack_from("<HB", data, offset + 4)
        offset += HEADER_BYTES + length
        record += data[offset - length : offset]
        if (padding := -offset % BLOCK_BYTES) < HEADER_BYTES:
            offset += padding
        if fragment_type in (FULL_RECORD, LAST_FRAGMENT):
            yield Record.FromString(record)
            record = b""


def read_wandb_rewards(directory):
    """Returns (run name, step, mean reward) for each logged step."""
    rewards = []
    for path in sorted(directory.glob("wandb/offline-*/*.wandb")):
        for record in read_wandb_records(path):
            if row := {x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in record.history.item}:
                rewards.append((path.stem, row["_step"], row["train_rollouts/rewards"]))
    return rewards


def test_the_logged_samples_are_those_that_were_rewarded(baseline):
    samples = read_jsonl(baseline / "samples.jsonl")
    for row in read_metrics(baseline):
        rewards = [x["reward"] for x in samples if (x["step"], x["split"]) == (row["step"], "train")]
        assert sum(rewards) / 4 == pytest.approx(row["train_rollouts/rewards"])
    assert {x["step"] for x in samples if x["split"] == "val"} == {2, 4}
    assert {x["prompt"].removeprefix("<s>") for x in samples} <= set(make_sentences(64, seed=3))


def test_the_logged_config_loads_to_the_same_values(baseline):
    arguments = ["--config-path", str(baseline), "--config-name", "config"]
    config, unused_keys = get_commands()["train_gpt_grpo"].load_config(arguments)
    assert nest_values(config.get_values()) == yaml.safe_load((baseline / "config.yaml").read_text())
    assert not unused_keys
    assert config.get_values()["trainer.grpo.save_interval"] == 2


def test_every_log_has_each_step_once_after_a_pause_and_a_crash(policy, prompts, baseline, tmp_path, monkeypatch):
    overrides = [
        "exp_manager.create_wandb_logger=true",
        "exp_manager.wandb_logger_kwargs={project: p, offline: true}",
        f"rewards=[{{function: {REWARDS_FILE}:score_with_secret, name: letters, key: test-secret}}]",
    ]
    monkeypatch.setattr(sys, "argv", ["train_gpt_grpo", *overrides])  # the ranks inherit it
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("NEMO_LIKE_ALIGNER_PAUSED", str(tmp_path / "paused"))
    first_directory = run_grpo(policy, prompts, tmp_path / "first", *overrides, "trainer.max_time=00:00:00:00")
    assert len(read_metrics(first_directory)) == 1
    (tmp_path / "paused").unlink()
    run_grpo(policy, prompts, first_directory, *overrides)
    directory = copy_interrupted_run(first_directory, tmp_path / "second", "checkpoints/step_4")
    run_grpo(policy, prompts, directory, *overrides)
    assert not (tmp_path / "paused").exists()

    assert read_metrics(directory) == read_metrics(baseline)
    assert read_jsonl(directory / "samples.jsonl") == read_jsonl(baseline / "samples.jsonl")
    expected = [(row["step"], pytest.approx(row["train_rollouts/rewards"])) for row in read_metrics(baseline)]
    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    assert [(x.step, x.value) for x in events.Scalars("train_rollouts/rewards")] == expected
    wandb_rewards = read_wandb_rewards(directory)
    assert [x[1:] for x in wandb_rewards] == expected and len({x[0] for x in wandb_rewards}) == 1
    wandb_files = [path for path in directory.glob("wandb/offline-*/**/*") if path.is_file()]
    assert not any(b"test-secret" in path.read_bytes() for path in wandb_files)
    assert any(directory.glob("wandb/offline-*/files/media/table/table/val_rollouts*"))
