"""Every job that computes a loss or scores on the device: on fake CUDA, against one CPU rank in fp32.

The cases of a test share one launch for each device, since a launch costs more than a case.
"""

import pkgutil
import sys
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from nemo_like_aligner import Policy
from nemo_like_aligner.distributed.context import DistributedContext, Supervisor
from nemo_like_aligner.jobs.devices import create_job
from nemo_like_aligner.jobs.serve import create_policy_service
from nemo_like_aligner.launch.cluster import get_rank_info
from nemo_like_aligner.serving.policy_server import create_operations
from tests.algorithm_setup import load_job_config
from tests.commands import REWARDS_FILE
from tests.fake_cuda import run_on_fake_cuda
from tests.fake_cuda.dispatch import state
from tests.harness import LAYOUTS, get_layout_overrides, read_jsonl, read_metrics, run_in_subprocess, run_on_ranks
from tests.models import make_model, make_sentences, make_steerlm2_records, read_weights, write_records
from tests.policy_reference import OPTIMIZER_OVERRIDES

TEXTS = make_sentences(8, seed=11, max_word_count=5)
RECORDS = {
    "sft": [{"input": text, "output": "good cat"} for text in TEXTS],
    "prompts": [{"prompt": text} for text in TEXTS],
    "pairs": [
        {"prompt": text, "chosen": " good", "rejected": " bad dog", "chosen_reward": index, "margin": index % 3 + 1}
        for index, text in enumerate(TEXTS)
    ],
    "labels": [{"text": text, "label": [index % 5, -100 if index % 3 else 1]} for index, text in enumerate(TEXTS)],
    "signed_labels": [{"text": text, "label": [index - 2.5]} for index, text in enumerate(TEXTS)],
    "steerlm2": make_steerlm2_records(TEXTS),
}


class TrainerCase(NamedTuple):
    command: str
    block: str  # its keys are under trainer.{block}
    dataset: str  # a key of RECORDS, or "teacher_logits"
    overrides: list[str]


def create_dpo_case(options):
    return TrainerCase("train_gpt_dpo", "dpo", "pairs", [f"model.dpo={{{options}}}"])


def create_reward_model_case(dataset, model_type, options):
    overrides = [f"model.reward_model_type={model_type}", f"model.regression={{{options}}}"]
    return TrainerCase("train_reward_model", "rm", dataset, overrides)


def create_distillation_case(options):
    block = "knowledge_distillation"
    return TrainerCase(f"train_gpt_{block}", block, "teacher_logits", [f"model.{block}={{{options}}}"])


def create_online_case(block, *overrides):
    """Few and short samples, since Triton's interpreter is slow."""
    defaults = [
        f"rewards=[{{function: {REWARDS_FILE}:score_letter_fraction}}]",
        f"model.{block}={{num_rollout_samples: 2, length_params: {{max_length: 2}}}}",
    ]
    if block != "ppo":
        defaults += [f"{'model' if block == 'rs' else 'trainer'}.{block}.num_rollouts_per_prompt=2"]
    command = "train_gpt_grpo" if block == "grpo" else f"train_gpt_{block}_actor"
    return TrainerCase(command, block, "prompts", [*defaults, *overrides])


def create_environment_case(block, class_name, *overrides):
    environment = [f"environment.class=tests.toy_environments:{class_name}", "environment.max_turns=3"]
    return create_online_case(block, *environment, "model.encoder_seq_length=64", *overrides)


SPIN = ["trainer.spin={max_epochs: 1, max_iterations: 2, limit_train_batches: 1}"]
GRPO_KL = "trainer.grpo.initial_policy_kl_penalty=0.1"
CRITIC = [
    "remote_critic_rm.in_process=true",
    "critic.pretrained_checkpoint.restore_from_path=${pretrained_checkpoint.restore_from_path}",
    "critic.trainer.precision=32",
    "model.ppo={num_rollout_samples: 4, entropy_bonus: 0.1}",
]
LORA = "model.peft={peft_scheme: lora, lora_tuning: {target_modules: [all], adapter_dim: 2}}"
TRAINERS = {
    "dpo": create_dpo_case("sft_loss_weight: 0.5"),
    "ipo": create_dpo_case("preference_loss: ipo, preference_average_log_probs: true, sft_loss_weight: 0.5"),
    **{name: create_dpo_case(f"preference_loss: {name}") for name in ("rpo_sq", "rpo_bwd_kl", "rpo_fwd_kl")},
    "dpo_lora": TrainerCase("train_gpt_dpo", "dpo", "pairs", [LORA]),
    "kto": TrainerCase("train_gpt_kto", "kto", "pairs", ["model.kto={undesirable_loss_weight: 2, sft_loss_weight: 1}"]),
    "ranking": create_reward_model_case("pairs", "binary_ranking", "loss_func: regular_bt"),
    "regression": create_reward_model_case("labels", "regression", "num_attributes: 2"),
    **{
        name: create_reward_model_case("signed_labels", "regression", f"loss_func: {name}")
        for name in ("regular_bt", "margin_bt", "scaled_bt")
    },
    "steerlm2": TrainerCase("train_steerlm2", "sft", "steerlm2", []),
    "distillation": create_distillation_case("sft_loss_weight: 0.5, logits_scale: 0.8"),
    "cross_tokenizer": create_distillation_case("kd_loss: bwd_kl, cross_tokenizer: true"),
    "spin": TrainerCase("train_gpt_spin", "spin", "sft", [*SPIN, "model.spin.length_params.max_length=2"]),
    "grpo": create_online_case("grpo", GRPO_KL, "trainer.grpo.loss_normalization=sequence"),
    "dapo": create_online_case("grpo", "trainer.grpo={dynamic_sampling_rounds: 2, overlong_buffer: 1}"),
    "rloo": create_online_case("reinforce", "model.reinforce.entropy_bonus=0.1"),
    "reinforce_pp": create_online_case("reinforce", "trainer.reinforce.algorithm=reinforce_pp"),
    "rejection_sampling": create_online_case("rs"),
    "discrete_actions": create_environment_case("ppo", "DelayedRewardEnvironment", *CRITIC),
    "mixed_actions": create_environment_case("grpo", "MixedActionEnvironment", GRPO_KL, "model.grpo.entropy_bonus=0.1"),
}
# Few of these generate, which is slow. `mixed_actions` has GRPO's loss, discrete actions and free text.
FAST_CASES = ["dpo", "kto", "ranking", "regression", "steerlm2", "distillation", "compute_topk_logits"]
FAST_CASES += ["rloo", "mixed_actions", "policy"]
VARIANT_CASES = [name for name in TRAINERS if name not in FAST_CASES]
PARALLEL_CASES = ["kto", "ranking", "distillation", "cross_tokenizer", "compute_topk_logits", "mixed_actions", "policy"]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-3}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """Two layers, since Triton's interpreter is slow."""
    return make_model(tmp_path_factory.mktemp("policy"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for name, records in RECORDS.items():
        write_records(directory / f"{name}.jsonl", records)
    teacher_record = {"tokens": [0, 10, 11], "labels": [10, 11, 1], "loss_mask": [0, 1, 1]}
    teacher_record["topk_logits"] = [[0, -1, -2], [0, -0.5, -3], [0, -2, -2.5]]
    token_ids = torch.arange(72).view(8, 3, 3) * 37 % 301  # in both vocabulary shards
    write_records(
        directory / "teacher_logits.jsonl", (teacher_record | {"topk_token_ids": x} for x in token_ids.tolist())
    )
    return directory


def run_job(distributed, command, overrides):
    job = create_job(command, load_job_config(command, *overrides))
    pkgutil.resolve_name(job.function)(job.config, distributed)
    distributed.all_gather_objects(None)  # a barrier: rank 0 writes the results


def run_trainer(distributed, case, overrides, data_directory, log_directory):
    """Two steps, and a validation if the trainer is offline. Returns the metrics and the saved weights."""
    path = data_directory / f"{case.dataset}.jsonl"
    defaults = [
        "model.global_batch_size=4",
        "model.optim={lr: 1e-3, eps: 1e-4, sched: {warmup_steps: 0}}",
        f"trainer.{case.block}={{max_epochs: 2, max_steps: 2, val_check_interval: 0}}",
        f"exp_manager.explicit_log_dir={log_directory}",
    ]
    if case.block in ("sft", "spin"):
        defaults += [f"model.data.{split}_ds.file_path={path}" for split in ("train", "validation")]
    elif case.dataset == "prompts":
        defaults += [f"model.data.data_prefix.train={path}"]
    else:
        defaults += [f"model.data.data_prefix={{train: [{path}], validation: [{path}]}}"]
    if case.dataset != "prompts":  # an online trainer's validation only generates
        defaults += [f"trainer.{case.block}={{val_check_interval: 2, limit_val_batches: 1}}"]
    run_job(distributed, case.command, [*defaults, *case.overrides, *overrides])
    metrics = read_metrics(log_directory)
    assert len(metrics) == 2 and any(x > 0 for row in metrics for name, x in row.items() if "grad_norm" in name)
    return metrics, read_weights(log_directory / "checkpoints/hf")


def compute_topk_logits(distributed, overrides, data_directory, output_path):
    paths = [f"data.data.file_path={data_directory}/sft.jsonl", f"output_path={output_path}"]
    run_job(distributed, "compute_topk_logits", [*overrides, *paths, "top_k=5"])
    return read_jsonl(output_path)


def run_policy_calls(agent):
    """The second `generate` follows an update, which frees the cache of the first."""
    contexts, candidates = TEXTS[:2], [[" cat", " dog ran", " dog ran over"], [" good", " bad stone"]]

    def generate_samples():
        samples = agent.generate(contexts, max_new_tokens=2, seed=3)
        return [(sample["tokens"], sample["logprobs"]) for (sample,) in samples]

    results = {"scores": agent.score(contexts, candidates), "samples": generate_samples()}
    for name, normalize in [("normalized", True), ("unnormalized", False)]:
        logprobs = [(x.log_softmax(0) if normalize else x)[1] - 0.1 for x in agent.score(contexts, candidates)]
        results[name] = agent.update(
            contexts, candidates, [1, 1], [1.0, -2.0], logprobs, normalize=normalize, entropy_bonus=0.1
        )
    return results | {"updated_scores": agent.score(contexts, candidates), "updated_samples": generate_samples()}


def create_policy(distributed, overrides):
    config = load_job_config("serve_policy", *overrides, *OPTIMIZER_OVERRIDES)
    service, reader = create_policy_service(config, distributed, None)

    def send_request(request):
        name, arguments = reader.read(request)
        return create_operations(service)[name].run([arguments])[0]

    return Policy(send_request)


def run_cases(distributed, names, overrides, data_directory, output_directory):
    results = {}
    for name in names:
        copied_bytes, paths = state.counts["bytes_to_cuda:0"], (data_directory, output_directory / name)
        try:
            if name == "policy":
                results[name] = run_policy_calls(create_policy(distributed, overrides))
            elif name == "compute_topk_logits":
                results[name] = compute_topk_logits(distributed, overrides, *paths)
            else:
                results[name] = run_trainer(distributed, TRAINERS[name], overrides, *paths)
        except Exception as error:
            error.add_note(f"in case {name} on {distributed.device}")
            raise
        assert (state.counts["bytes_to_cuda:0"] > copied_bytes) == (distributed.device.type == "cuda"), name
    return results


def run_cases_on_cuda_rank(*args):
    rank, rank_count, _, _ = get_rank_info()
    distributed = DistributedContext(rank, rank_count, torch.device("cuda:0"), "env://", Supervisor(sys.exit))
    with distributed.activate():
        results = run_cases(distributed, *args)
    distributed.close()
    return results


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        pytest.param(FAST_CASES, "one", id="losses"),
        pytest.param(VARIANT_CASES, "one", id="variants", marks=pytest.mark.slow),
        *(pytest.param(PARALLEL_CASES, name, id=name, marks=pytest.mark.slow) for name in ("dp2", "tp2_pp2_sp")),
    ],
)
def test_results_equal_the_cpu_results(names, layout, policy, data_directory, tmp_path_factory):
    checkpoint = f"pretrained_checkpoint.restore_from_path={policy}"
    cpu_overrides = [checkpoint, *get_layout_overrides("one")]
    cuda_overrides = [checkpoint, *get_layout_overrides(layout), "trainer.accelerator=gpu"]
    expected = run_on_ranks(1, run_cases, names, cpu_overrides, data_directory, tmp_path_factory.mktemp("cpu"))
    arguments = names, cuda_overrides, data_directory, tmp_path_factory.mktemp("cuda")
    actual, _ = run_on_fake_cuda(LAYOUTS[layout].layout.rank_count, run_cases_on_cuda_rank, *arguments)
    assert_close(actual, expected, **TOLERANCE)


def run_loaded_policy(checkpoint, accelerator):
    overrides = [*OPTIMIZER_OVERRIDES, *get_layout_overrides("one"), f"trainer.accelerator={accelerator}"]
    return run_policy_calls(Policy.load(checkpoint, *overrides))


@pytest.mark.slow
def test_a_loaded_policy_equals_the_cpu(policy):
    """`Policy.load` creates its process group, so it cannot share a launch."""
    actual, counts = run_on_fake_cuda(1, run_loaded_policy, policy, "gpu")
    assert_close(actual, run_in_subprocess(run_loaded_policy, policy, "cpu"), **TOLERANCE)
    assert counts["graph_replays"]
