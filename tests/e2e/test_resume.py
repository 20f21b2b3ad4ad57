"""Six uninterrupted steps equal three steps, a restart, and three more."""

import os
import resource
import shutil
import signal
import time

import pytest
from torch.testing import assert_close

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.jobs.commands import get_commands
from nemo_like_aligner.jobs.train import run_job
from tests.commands import add_prefix
from tests.harness import ON_GPU, copy_interrupted_run, get_layout_overrides, read_metrics, run_on_ranks, start_script
from tests.models import make_model, make_sentences, read_weights, write_texts

ROUNDING = {"atol": 1e-4, "rtol": 1e-3}
EXACT = ROUNDING if ON_GPU else {"atol": 0, "rtol": 0}  # some GPU kernels sum in a nondeterministic order
CPU_ONLY = pytest.mark.skipif(ON_GPU, reason="needs 8 ranks, or limits the file size, which breaks kernel caches")
SAVE_TOP_K = "exp_manager.checkpoint_callback_params.save_top_k"
OPTIMIZER = "model.optim={lr: 3e-3, eps: 1e-5, sched: {warmup_steps: 2}}"
LORA = "model.peft={peft_scheme: lora, lora_tuning: {target_modules: [all], adapter_dim: 4}}"
LORA_DROPOUT = [LORA, "model.peft.lora_tuning.adapter_dropout=0.3"]


@pytest.fixture(scope="module")
def get_overrides(policy, tmp_path_factory):
    """For train_reward_model. An epoch has two steps, so step 3 is inside the second epoch."""
    pairs = write_texts(tmp_path_factory.mktemp("pairs") / "a.jsonl", make_sentences(22, seed=4))
    return lambda directory, *overrides, layout="one": [
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"model.data.data_prefix={{train: [{pairs}], validation: [{pairs}]}}",
        "model.global_batch_size=4",
        "trainer.rm={max_epochs: 3, val_check_interval: 3}",
        OPTIMIZER,
        f"{SAVE_TOP_K}=-1",
        f"exp_manager.explicit_log_dir={directory}",
        *get_layout_overrides(layout),
        *overrides,
    ]


@pytest.fixture(scope="module")
def train_model(get_overrides):
    def run_command(directory, *overrides, layout="one"):
        cli.run("train_reward_model", get_overrides(directory, *overrides, layout=layout))
        return directory

    return run_command


@pytest.fixture(scope="module")
def baseline(train_model, tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("baseline"))


def list_checkpoints(directory):
    return sorted(name for name in os.listdir(directory / "checkpoints") if name != "run_id.json")


def assert_same_run(actual, expected, tolerance):
    assert_close(read_metrics(actual), read_metrics(expected), **tolerance)
    for name in ("hf", "step_6/resume"):
        assert_close(*(read_weights(x / "checkpoints" / name) for x in (actual, expected)), **tolerance)


@pytest.mark.parametrize(
    ("layout", "overrides"),
    [
        pytest.param("one", ["trainer.precision=bf16"], id="bf16"),
        pytest.param("dp2", [], id="dp2"),
        pytest.param("tp2_pp2_sp", ["trainer.devices=8"], marks=[CPU_ONLY, pytest.mark.slow], id="tp2_pp2_dp2"),
        pytest.param("tp2_pp2_sp", LORA_DROPOUT, marks=pytest.mark.slow, id="lora"),
        pytest.param("tp2", [*LORA_DROPOUT, "model.activations_checkpoint_granularity=full"], id="lora_recompute"),
    ],
)
def test_resuming_in_the_same_layout_is_exact(layout, overrides, train_model, tmp_path):
    expected = train_model(tmp_path / "uninterrupted", *overrides, layout=layout)
    directory = copy_interrupted_run(expected, tmp_path / "resumed", "checkpoints/step_6")
    assert_same_run(train_model(directory, *overrides, layout=layout), expected, EXACT)


@pytest.mark.parametrize(
    ("overrides", "layouts"),
    [
        pytest.param([], ["dp2", "pp3"], id="full"),
        pytest.param([LORA], ["dp2"], marks=pytest.mark.slow, id="lora-dp2"),
        pytest.param([LORA], ["pp3"], marks=pytest.mark.slow, id="lora-pp3"),
    ],
)
def test_resuming_in_another_layout_differs_only_by_rounding(overrides, layouts, train_model, tmp_path):
    expected = train_model(tmp_path / "uninterrupted", *overrides, layout="tp2_pp2_sp")
    for layout in layouts:
        directory = copy_interrupted_run(expected, tmp_path / layout, "checkpoints/step_6")
        assert_same_run(train_model(directory, *overrides, layout=layout), expected, ROUNDING)


def test_a_run_resumes_after_sigkill_during_a_save(get_overrides, baseline, tmp_path):
    overrides, log = get_overrides(tmp_path / "run", "trainer.rm.save_interval=1"), tmp_path / "log"
    with start_script("train_reward_model", overrides, log, ready="", start_new_session=True) as process:
        while not any(tmp_path.glob("run/checkpoints/step_[2-6].partial/*.safetensors")):
            assert process.poll() is None, log.read_text()
            time.sleep(0.001)
        os.killpg(process.pid, signal.SIGKILL)
    cli.run("train_reward_model", overrides)
    assert_same_run(tmp_path / "run", baseline, EXACT)
    assert list_checkpoints(tmp_path / "run") == ["hf", *(f"step_{step}" for step in range(1, 7))]


def train_with_file_size_limit(distributed, config):
    if distributed.rank == 1:  # rank 0's writes succeed
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    with pytest.raises(UserError, match=r"cannot write .*step_6: .*step_3 is intact"):
        run_job(config, distributed)


@CPU_ONLY
def test_a_failed_write_preserves_the_last_checkpoint(get_overrides, train_model, baseline, tmp_path):
    directory = copy_interrupted_run(baseline, tmp_path / "resumed", "checkpoints/step_6")
    config, _ = get_commands()["train_reward_model"].load_config(get_overrides(directory, layout="tp2"))
    run_on_ranks(2, train_with_file_size_limit, config)
    assert list_checkpoints(directory) == ["hf", "step_3"]
    assert_same_run(train_model(directory), baseline, EXACT)


def test_the_last_and_the_best_checkpoints_are_retained(train_model, tmp_path):
    mode = "exp_manager.checkpoint_callback_params.mode=max"  # so that the last is not among the best
    train_model(tmp_path, "trainer.rm.val_check_interval=1", f"{SAVE_TOP_K}=2", mode)
    best_rows = sorted(read_metrics(tmp_path), key=lambda row: -row["val/loss"])[:2]
    assert list_checkpoints(tmp_path) == ["hf", *sorted(f"step_{row['step']:.0f}" for row in best_rows), "step_6"]


def test_a_finished_run_is_unchanged_and_its_checkpoint_resumes_in_a_new_directory(train_model, baseline, tmp_path):
    metrics_text = (baseline / "metrics.jsonl").read_text()
    train_model(baseline)
    assert (baseline / "metrics.jsonl").read_text() == metrics_text
    train_model(tmp_path, f"exp_manager.resume_from_checkpoint={baseline}/checkpoints/step_3")
    assert_close(read_metrics(tmp_path), read_metrics(baseline)[3:], **EXACT)
    assert list_checkpoints(baseline) == ["hf", "step_3", "step_6"]


def test_the_log_directory_of_another_run_is_rejected(train_model, baseline, prompts, tmp_path):
    modification_times = {path: path.stat().st_mtime_ns for path in baseline.rglob("*")}
    for override, message in [
        (f"pretrained_checkpoint.restore_from_path={make_model(tmp_path / 'a', seed=5)}", "another model"),
        (f"model.data.data_prefix.train=[{prompts}]", "another training set"),
        ("model.global_batch_size=2", "another batching"),
        (LORA, "another LoRA setting"),
        ("exp_manager.resume_if_exists=false", "resume_if_exists is false"),
        (f"exp_manager.resume_from_checkpoint={baseline}/checkpoints/step_3", "step_6, which does not continue"),
    ]:
        with pytest.raises(UserError, match=message):
            train_model(baseline, override)
    assert modification_times == {path: path.stat().st_mtime_ns for path in baseline.rglob("*")}
    with pytest.raises(UserError, match="contains hf from an earlier run"):
        train_model(copy_interrupted_run(baseline, tmp_path / "b", "checkpoints/step_3", "checkpoints/step_6"))


def test_the_metrics_of_another_model_are_protected_without_a_checkpoint(train_model, untied_policy, tmp_path):
    train_model(tmp_path, "exp_manager.create_checkpoint_callback=false")
    with pytest.raises(UserError, match="metrics of another model"):
        train_model(tmp_path, f"pretrained_checkpoint.restore_from_path={untied_policy}")


@pytest.fixture(scope="module")
def run_ppo(policy, reward_model, prompts):
    actor = [
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"model.data.data_prefix={{train: [{prompts}]}}",
        "trainer.ppo={max_steps: 6, save_interval: 3, critic_warmup_steps: 1}",
        "model.ppo={num_rollout_samples: 6, length_params: {max_length: 8}}",
        "model.global_batch_size=3",
        f"{SAVE_TOP_K}=-1",
        OPTIMIZER,
    ]
    critic = [f"pretrained_checkpoint.restore_from_path={reward_model}", "model.global_batch_size=4", OPTIMIZER]

    def run_command(directory, *overrides, layout="one", in_process=True):
        arguments = [*add_prefix("actor.", actor), *add_prefix("critic.", critic)]
        arguments += [*get_layout_overrides(layout, "actor."), *get_layout_overrides(layout, "critic.")]
        arguments += [f"actor.exp_manager.explicit_log_dir={directory}"]
        cli.run("run_ppo", [*arguments, f"actor.remote_critic_rm.in_process={in_process}", *overrides])
        return directory

    return run_command


@pytest.fixture(scope="module")
def ppo_baseline(run_ppo, tmp_path_factory):
    return run_ppo(tmp_path_factory.mktemp("ppo"))


@pytest.mark.parametrize(
    ("missing_paths", "layout", "in_process"),
    [
        (["checkpoints/step_6", "critic/checkpoints/step_6"], "one", True),
        (["checkpoints/step_6"], "one", False),  # killed between the critic's save and the actor's
        pytest.param(["checkpoints/step_6"], "tp2_pp2_sp", True, marks=pytest.mark.slow),
        (["checkpoints/step_3", "checkpoints/step_6", "checkpoints/hf", "critic/checkpoints/step_6"], "one", True),
    ],
    ids=["same_step", "critic_ahead_over_http", "critic_ahead_tp2_pp2_sp", "no_actor_checkpoint"],
)
def test_actor_and_critic_resume_from_the_same_step(missing_paths, layout, in_process, run_ppo, ppo_baseline, tmp_path):
    directory = copy_interrupted_run(ppo_baseline, tmp_path / "resumed", *missing_paths)
    run_ppo(directory, layout=layout, in_process=in_process)
    for subdirectory in (".", "critic"):
        assert_same_run(directory / subdirectory, ppo_baseline / subdirectory, EXACT if layout == "one" else ROUNDING)


def test_lora_in_both_roles_resumes_with_its_reference_and_reward_model(run_ppo, ppo_baseline, tmp_path):
    overrides = [f"{role}.{LORA}" for role in ("actor", "critic")]
    expected = run_ppo(tmp_path / "uninterrupted", *overrides)
    directory = run_ppo(copy_interrupted_run(expected, tmp_path / "resumed", "checkpoints/step_6"), *overrides)
    for subdirectory in (".", "critic"):
        assert_same_run(directory / subdirectory, expected / subdirectory, EXACT)
    # Step 1 follows the critic's warm-up, and its rewards must still be those of the initial weights.
    assert_close(*(read_metrics(x)[0]["train_rollouts/rewards"] for x in (expected, ppo_baseline)), **ROUNDING)


def test_a_critic_of_another_run_or_without_the_step_is_rejected(run_ppo, ppo_baseline, tmp_path):
    with pytest.raises(UserError, match="belongs to another actor's run"):
        run_ppo(tmp_path / "new", f"critic.exp_manager.explicit_log_dir={ppo_baseline}/critic")
    with pytest.raises(UserError, match=r"resumes at step 3, but the critic's .* has steps \[\]"):
        run_ppo(copy_interrupted_run(ppo_baseline, tmp_path / "resumed", "checkpoints/step_6", "critic"))


@pytest.mark.slow
def test_a_branch_is_independent_of_its_parent_and_resumes_between_its_first_saves(run_ppo, tmp_path):
    overrides = ["actor.trainer.ppo.save_interval=1"]
    parent = run_ppo(tmp_path / "parent", *overrides)
    overrides += [f"actor.exp_manager.resume_from_checkpoint={parent}/checkpoints/step_2"]
    with pytest.raises(UserError, match="belongs to another actor's run"):
        run_ppo(tmp_path / "rejected", *overrides, f"critic.exp_manager.explicit_log_dir={parent}/critic")
    missing_paths = [f"checkpoints/{name}" for name in ("hf", "step_3", "step_4", "step_5", "step_6")]
    branch = copy_interrupted_run(run_ppo(tmp_path / "branch", *overrides), tmp_path / "resumed", *missing_paths)
    run_ppo(branch, *overrides)
    for subdirectory in (".", "critic"):
        assert_close(*(read_weights(x / subdirectory / "checkpoints/hf") for x in (branch, parent)), **EXACT)
    shutil.rmtree(parent)
    run_ppo(branch, *overrides, "actor.trainer.ppo.max_steps=7")
    assert list_checkpoints(branch / "critic")[-1] == "step_7"
