"""Runs that earlier releases stored continue to the values that those releases computed."""

import json
import os
import tarfile
from pathlib import Path

import pytest

from nemo_like_aligner import cli
from tests.harness import ROOT, mark_slow_except, read_jsonl

ARCHIVE_DIRECTORY = Path(os.environ.get("STORED_RUNS", ROOT.parent / "shared/stored_runs"))
FORMAT_VERSIONS = [1]
TWO_RANK_OVERRIDES = {
    "sft": ["model.tensor_model_parallel_size=2"],
    "dpo_lora": ["trainer.devices=2"],
    "rm": ["model.pipeline_model_parallel_size=2"],
    "ppo": ["actor.model.pipeline_model_parallel_size=2", "critic.model.tensor_model_parallel_size=2"],
}


@pytest.mark.skipif(not ARCHIVE_DIRECTORY.is_dir(), reason="set STORED_RUNS to the directory of the archives")
@pytest.mark.parametrize("rank_count", mark_slow_except([1, 2], 1))
@pytest.mark.parametrize("name", TWO_RANK_OVERRIDES)
@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_a_stored_run_continues_to_its_expected_values(version, name, rank_count, tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE_DIRECTORY / f"v{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected, metrics_file = json.loads(Path("expected.json").read_text())[name], Path(name, "metrics.jsonl")
    stored_rows = read_jsonl(metrics_file)
    assert len(stored_rows) == expected["saved_step"]

    command, *overrides = expected["command"]
    prefixes = ["actor.", "critic."] if name == "ppo" else [""]
    overrides += [f"{prefix}trainer.accelerator=cpu" for prefix in prefixes]
    cli.run(command, overrides + (TWO_RANK_OVERRIDES[name] if rank_count == 2 else []))
    rows = read_jsonl(metrics_file)
    assert rows[: len(stored_rows)] == stored_rows  # including timers, so the run did not restart from step 0
    assert [row[expected["metric"]] for row in rows] == pytest.approx(expected["values"], abs=1e-4)
