"""Commands on the fake CUDA device, against the CPU code path."""

import pytest
from torch.testing import assert_close

from nemo_like_aligner import cli
from tests.fake_cuda import run_on_fake_cuda
from tests.harness import LAYOUTS, get_layout_overrides, mark_slow_except, read_jsonl, read_metrics
from tests.models import make_model, make_sentences, read_weights, write_records

SFT_CASES = mark_slow_except(
    [("one", "bf16"), ("dp2", "32"), ("tp2_pp2_sp", "bf16")], ("dp2", "32"), ("tp2_pp2_sp", "bf16")
)
OPTIMIZER = "model.optim={lr: 1e-3, eps: 1e-5, sched: {warmup_steps: 0}}"


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """Two layers, since Triton's interpreter is slow."""
    return make_model(tmp_path_factory.mktemp("policy"), num_hidden_layers=2)


def run_on_both_devices(command, create_keys, layout, directory, prefixes=("",), precision="32"):
    """Runs the command on one CPU rank in fp32, then on the fake device. Returns the fake device's counts."""
    cpu_keys = [key for prefix in prefixes for key in get_layout_overrides("one", prefix)]
    cli.run(command, [*create_keys(directory / "cpu"), *cpu_keys])
    cuda_keys = [key for prefix in prefixes for key in get_layout_overrides(layout, prefix)]
    cuda_keys += [f"{x}trainer.{key}" for x in prefixes for key in ("accelerator=gpu", f"precision={precision}")]
    keys = [*create_keys(directory / "cuda"), *cuda_keys]
    return run_on_fake_cuda(LAYOUTS[layout].layout.rank_count, cli.run, command, keys)[1]


@pytest.mark.parametrize(("layout", "precision"), SFT_CASES)
def test_sft_steps_equal_the_cpu_steps(layout, precision, policy, tmp_path):
    records = [{"prompt": "the cat", "completion": f" {text}"} for text in make_sentences(8, seed=1)]
    data = write_records(tmp_path / "data.jsonl", records)

    def create_keys(log_directory):
        keys = [f"pretrained_checkpoint.restore_from_path={policy}", f"model.data.train_ds.file_path={data}"]
        return [*keys, "model.global_batch_size=4", OPTIMIZER, f"exp_manager.explicit_log_dir={log_directory}"]

    counts = run_on_both_devices("train_gpt_sft", create_keys, layout, tmp_path, precision=precision)
    actual, expected = (read_metrics(tmp_path / name) for name in ("cuda", "cpu"))
    assert len(actual) == 2
    assert_close(actual, expected, atol=0, rtol=0.05 if precision == "bf16" else 1e-4)
    assert bool(counts["flash_calls"]) == (precision == "bf16") and counts["nccl_calls"]


@pytest.mark.parametrize("layout", mark_slow_except(["one", "tp2", "pp2"], "pp2"))
def test_graphed_decoding_equals_cpu_decoding(layout, policy, tmp_path):
    prompts = write_records(tmp_path / "prompts.jsonl", [{"prompt": text} for text in make_sentences(3, seed=2)])

    def create_keys(output_file):
        keys = [f"pretrained_checkpoint.restore_from_path={policy}", f"prompts_file={prompts}"]
        return [*keys, f"output_file={output_file}", "length_params={min_length: 4, max_length: 4}"]

    counts = run_on_both_devices("generate", create_keys, layout, tmp_path)
    actual, expected = ([row["response"] for row in read_jsonl(tmp_path / name)] for name in ("cuda", "cpu"))
    assert actual == expected and all(actual)
    assert counts["graph_replays"] >= 3 and counts["triton_launches"]


@pytest.mark.parametrize("offload", mark_slow_except(["null", "true"], "true"))
def test_ppo_steps_equal_the_cpu_steps(offload, policy, reward_model, prompts, tmp_path):
    """The second step replays the first step's graphs on updated weights."""

    def create_keys(log_directory):
        actor = [f"pretrained_checkpoint.restore_from_path={policy}", f"model.data.data_prefix.train={prompts}"]
        actor += ["model.ppo={num_rollout_samples: 2, length_params: {max_length: 3}}"]
        actor += [f"model.ppo.offload_adam_states={offload}"]
        actor += ["trainer.ppo.max_steps=2", "remote_critic_rm.in_process=true", OPTIMIZER]
        actor += [f"exp_manager.explicit_log_dir={log_directory}"]
        critic = [f"pretrained_checkpoint.restore_from_path={reward_model}", OPTIMIZER]
        return [*(f"actor.{key}" for key in actor), *(f"critic.{key}" for key in critic)]

    counts = run_on_both_devices("run_ppo", create_keys, "one", tmp_path, prefixes=("actor.", "critic."))
    assert_close(*(read_metrics(tmp_path / name) for name in ("cuda", "cpu")), atol=1e-4, rtol=1e-3)
    assert_close(*(read_weights(tmp_path / name / "checkpoints/hf") for name in ("cuda", "cpu")), atol=1e-4, rtol=0)
    assert counts["graph_replays"] == 4
    # Saving copies the weights and Adam's state of both models once. Offloading adds the actor's two moments.
    sizes = [sum(x.nbytes for x in read_weights(model).values()) for model in (policy, reward_model)]
    assert (counts["bytes_to_cpu"] - 4 * sum(sizes)) / sizes[0] == pytest.approx(2 * (offload == "true"), abs=0.5)
