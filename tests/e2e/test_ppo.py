"""PPO through the user's commands."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.launch.cluster import find_free_port
from tests.commands import add_prefix
from tests.harness import LAYOUTS, get_layout_overrides, mark_slow_except, read_jsonl, read_metrics, start_script
from tests.models import make_model

ACTOR = [
    "remote_critic_rm.timeout_s=120",
    "trainer.ppo.max_steps=3",
    "trainer.ppo.val_check_interval=2",
    "trainer.ppo.critic_warmup_steps=1",
    "trainer.ppo.initial_policy_kl_penalty=0.1",
    "model.global_batch_size=4",
    "model.optim.lr=1e-3",
    "model.optim.eps=1e-5",
    "model.optim.sched.warmup_steps=0",
    "model.ppo.num_rollout_samples=7",
    "model.ppo.epochs_per_rollout=2",
    "model.ppo.entropy_bonus=0.01",
    "model.ppo.length_params.max_length=20",
    "model.ppo.sampling_params.end_strings=[q,cat,'7']",
]
STANDARDIZATION = ["model.reward_standardization={enable: true, mean: 0.5, std: 2}"]
CRITIC = ["model.global_batch_size=5", "model.optim.lr=1e-3", "model.optim.eps=1e-5", *STANDARDIZATION]
IN_PROCESS = "actor.remote_critic_rm.in_process=true"


@pytest.fixture(scope="module")
def actor_overrides(policy, prompts):
    data = f"model.data.data_prefix={{train: [{prompts}], validation: [{prompts}], test: [{prompts}]}}"
    return [f"pretrained_checkpoint.restore_from_path={policy}", data, *ACTOR]


@pytest.fixture(scope="module")
def run_ppo(actor_overrides, reward_model, tmp_path_factory):
    def run_command(*overrides, actor="one", critic="one"):
        directory = tmp_path_factory.mktemp("ppo")
        arguments = add_prefix("actor.", [*actor_overrides, f"exp_manager.explicit_log_dir={directory}"])
        arguments += add_prefix("critic.", [f"pretrained_checkpoint.restore_from_path={reward_model}", *CRITIC])
        arguments += [*get_layout_overrides(actor, "actor."), *get_layout_overrides(critic, "critic.")]
        cli.run("run_ppo", [*arguments, *overrides])
        return directory

    return run_command


@pytest.fixture(scope="module")
def baseline(run_ppo):
    return run_ppo(IN_PROCESS)


def assert_same_run(directory, baseline, critic_directory=None):
    """Mean rewards and lengths agree within this tolerance only if the samples are identical."""
    critic_directory = critic_directory or directory / "critic"
    assert_close(read_metrics(directory), read_metrics(baseline), atol=1e-4, rtol=1e-3)
    assert_close(read_metrics(critic_directory), read_metrics(baseline / "critic"), atol=1e-4, rtol=1e-3)
    for model_class, actual, expected in [
        (AutoModelForCausalLM, directory, baseline),
        (AutoModelForSequenceClassification, critic_directory, baseline / "critic"),
    ]:
        weights = [model_class.from_pretrained(x / "checkpoints/hf").state_dict() for x in (actual, expected)]
        assert_close(*weights, atol=1e-4, rtol=0)


def test_metrics_have_their_documented_names_and_counts(baseline):
    rows = read_jsonl(baseline / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert ["val_rollouts/rewards" in row for row in rows] == [False, True, True]
    assert [row["train_optim/optim_step"] for row in rows] == [4, 8, 12]  # 2 epochs of 7 samples in batches of 4
    assert len(read_metrics(baseline / "critic")) == 16  # including the warm-up rollout
    assert 0 < rows[0]["train_rollouts/fraction_of_samples_properly_ended"] < 1
    assert rows[-1]["train_rollouts/init_policy_kl"] > 1e-3
    assert max(row["train_rollouts/logprob_gap"] for row in rows) < 1e-4  # generation uses the updated weights
    assert rows[0]["timers/step_time"] >= rows[0]["timers/rollout_time"] + rows[0]["timers/train_time"]


LAYOUT_PAIRS = list(zip(LAYOUTS, ["one", *reversed(list(LAYOUTS)[1:])], strict=True))


@pytest.mark.parametrize(("actor", "critic"), mark_slow_except(LAYOUT_PAIRS, ("tp2", "tp2_pp2_sp")))
def test_every_layout_of_actor_and_server_produces_the_same_run_over_http(actor, critic, run_ppo, baseline):
    assert_same_run(run_ppo(actor=actor, critic=critic), baseline)


@pytest.mark.parametrize("layout", mark_slow_except(list(LAYOUTS)[1:], "dp2"))
def test_every_layout_produces_the_same_run_in_process(layout, run_ppo, baseline):
    assert_same_run(run_ppo(IN_PROCESS, actor=layout), baseline)


@pytest.mark.parametrize(
    ("size", "layout"), mark_slow_except([(1, "one"), (3, "one"), (1, "pp3"), (2, "tp2_pp2_sp")], (3, "one"))
)
def test_micro_batches_recomputation_and_offload_do_not_change_the_run(size, layout, run_ppo, baseline):
    prefixes = [
        "actor.model.",
        "actor.model.ppo.forward_",
        "actor.model.ppo.rollout_",
        "critic.model.",
        "critic.model.forward_",
    ]
    overrides = [f"{prefix}micro_batch_size={size}" for prefix in prefixes]
    overrides += [f"{role}.model.activations_checkpoint_granularity=full" for role in ("actor", "critic")]
    overrides += ["actor.model.ppo.offload_adam_states=true", "critic.model.offload_adam_states=true"]
    assert_same_run(run_ppo(IN_PROCESS, *overrides, actor=layout), baseline)


@pytest.mark.slow
def test_separate_servers_produce_the_same_run(actor_overrides, reward_model, baseline, tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_LIKE_ALIGNER_TOKEN", "a-test-secret")
    port, critic_port, layout = find_free_port(), find_free_port(), get_layout_overrides("one")
    scorer = [f"rm_model_file={reward_model}", f"inference.port={port}"]
    critic = [f"pretrained_checkpoint.restore_from_path={reward_model}", f"trainer.ppo.port={critic_port}", *CRITIC]
    critic += ["trainer.ppo.combine_rm_and_critic_server=false", f"exp_manager.explicit_log_dir={tmp_path / 'critic'}"]
    actor = [*actor_overrides, *layout, f"exp_manager.explicit_log_dir={tmp_path / 'actor'}"]
    actor += [f"remote_critic_rm.critic.port={critic_port}", f"remote_critic_rm.reward_model.port={port}"]
    with (
        start_script("serve_reward_model", [*scorer, *layout, *STANDARDIZATION], tmp_path / "scorer.log", ready=""),
        start_script("serve_ppo_critic", [*critic, *layout], tmp_path / "critic.log", ready=""),
    ):
        with pytest.raises(UserError, match="combine_rm_and_critic_server is the same on both sides"):
            cli.run("train_gpt_ppo_actor", actor)
        cli.run("train_gpt_ppo_actor", [*actor, "remote_critic_rm.combine_rm_and_critic_server=false"])
        monkeypatch.delenv("NEMO_LIKE_ALIGNER_TOKEN")
        with pytest.raises(UserError, match="NEMO_LIKE_ALIGNER_TOKEN"):
            cli.run("train_gpt_ppo_actor", [*actor, f"exp_manager.explicit_log_dir={tmp_path / 'unauthorized'}"])
    assert_same_run(tmp_path / "actor", baseline, tmp_path / "critic")


FILTERS = "{temperature: 0.7, top_k: 40, top_p: 0.9, repetition_penalty: 1.3}"


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        [f"actor.model.ppo.sampling_params={FILTERS}", "actor.model.ppo.length_params.min_length=6"],
        ["actor.model.ppo.sampling_params={use_greedy: true, temperature: 0.5}"],
        ["actor.trainer.precision=bf16", "critic.trainer.precision=bf16"],
    ],
    ids=["default", "filtered", "greedy", "bf16"],
)
def test_the_first_update_has_no_kl_and_a_ratio_of_one(overrides, run_ppo):
    single_update = [
        "actor.trainer.ppo.max_steps=1",
        "actor.model.ppo.epochs_per_rollout=1",
        "actor.model.global_batch_size=7",
    ]
    (row,) = read_metrics(run_ppo(IN_PROCESS, *single_update, *overrides))
    assert row["train_rollouts/init_policy_kl"] == pytest.approx(0, abs=1e-4)
    assert row["train_optim/ppo_ratio"] == pytest.approx(1, abs=1e-4)
    assert row["train_optim/clip_fraction"] == 0
    assert row["train_rollouts/logprob_gap"] < (0.3 if "bf16" in str(overrides) else 1e-4)


def test_masked_truncated_samples_have_no_gradient(run_ppo):
    always_truncated = ["actor.model.ppo.sampling_params.end_strings=[]", "actor.model.ppo.length_params.max_length=1"]
    row = read_metrics(run_ppo(IN_PROCESS, *always_truncated, "actor.trainer.ppo.mask_truncated_samples=true"))[0]
    assert row["train_rollouts/fraction_of_samples_properly_ended"] == row["train_optim/grad_norm"] == 0
    assert row["train_optim/critic_loss"] > 0


def test_ppo_increases_the_reward(run_ppo, tmp_path):
    """The reward is 1 if the last token id is even, and -1 if it is odd."""
    model = AutoModelForSequenceClassification.from_pretrained(make_model(tmp_path, labels=1))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                parameter.zero_()
        model.model.embed_tokens.weight[0::2], model.model.embed_tokens.weight[1::2] = 1, -1
        model.model.norm.weight.fill_(1)
        model.score.weight.fill_(1 / model.config.hidden_size)
    model.save_pretrained(tmp_path)

    overrides = [
        "actor.trainer.ppo={max_steps: 30, max_epochs: 30, initial_policy_kl_penalty: 0.01, val_check_interval: 0}"
    ]
    overrides += ["actor.model.ppo.num_rollout_samples=64", "actor.model.ppo.length_params.max_length=3"]
    overrides += ["actor.model.optim.lr=1e-2", "actor.model.global_batch_size=64", "critic.model.global_batch_size=64"]
    overrides += [
        f"critic.pretrained_checkpoint.restore_from_path={tmp_path}",
        "critic.model.reward_standardization.enable=false",
    ]
    rewards = torch.tensor([row["train_rollouts/rewards"] for row in read_metrics(run_ppo(*overrides))])
    assert rewards[:2].mean() < 0.3 and rewards[-5:].mean() > 0.7


def test_a_critic_with_a_shorter_context_or_another_tokenizer_is_rejected(run_ppo, tmp_path):
    with pytest.raises(UserError, match=r"samples can reach \d+ tokens, but the server at \S+ accepts 24"):
        run_ppo("critic.model.encoder_seq_length=24")
    other_model = make_model(tmp_path, labels=1, tokenizer_seed=9)
    with pytest.raises(UserError, match="another tokenizer"):
        run_ppo(IN_PROCESS, f"critic.pretrained_checkpoint.restore_from_path={other_model}")
