"""The HTML report of a real PPO run."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.tools.report import charts, metrics
from nemo_like_aligner.tools.report.runs import read_runs
from tests.harness import get_layout_overrides, read_jsonl
from tests.unit.tools.test_report import run_report


def test_a_real_ppo_run_has_every_chart(policy, reward_model, prompts, tmp_path):
    directory = tmp_path / "ppo"
    overrides = [f"pretrained_checkpoint.restore_from_path={policy}", *get_layout_overrides("one")]
    overrides += [f"critic.pretrained_checkpoint.restore_from_path={reward_model}", "remote_critic_rm.in_process=true"]
    overrides += [f"model.data.data_prefix={{train: [{prompts}], validation: [{prompts}]}}"]
    overrides += ["model.ppo.num_rollout_samples=4", "model.ppo.length_params.max_length=4"]
    overrides += ["trainer.ppo={max_steps: 2, val_check_interval: 1}", f"exp_manager.explicit_log_dir={directory}"]
    cli.run("train_gpt_ppo_actor", overrides)

    page = run_report(tmp_path / "report.html", directory)
    expected = {"Reward", "KL from the reference", "Policy loss", "Critic loss", "Time per phase"}
    assert {"Turns per episode", *page.get_texts("figcaption")} == {
        *expected,
        *metrics.LENGTHS,
        *metrics.OPTIMIZER,
        *metrics.SPEED,
    }
    assert {"ppo (val)", "ppo"} <= set(page.get_texts("key")) and page.get_texts("response")
    ids = [attributes["id"] for _, attributes in page.tags if "id" in attributes]
    links = [value for _, attributes in page.tags for name, value in attributes.items() if re.search("href|src", name)]
    assert len(ids) == len(set(ids)) and links and set(links) <= {f"#{x}" for x in ids}

    seconds = [
        row["timers/step_time"] + row["timers/validation_time"] for row in read_jsonl(directory / "metrics.jsonl")
    ]
    phases = metrics.compute_phase_seconds(read_runs([directory])[0])
    assert sum(phases.values()) == pytest.approx(np.mean(seconds)) and phases["other"] > 0

    charts.save_reward_and_kl(directory, tmp_path / "curves.svg")
    assert ElementTree.parse(tmp_path / "curves.svg").find(".//*[@id='axes_2']") is not None
