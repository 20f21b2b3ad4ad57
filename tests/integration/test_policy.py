"""`Policy` without a server: on several ranks, and in the caller's process."""

import hydra
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from torch.testing import assert_close

from nemo_like_aligner import Policy, UserError
from nemo_like_aligner.jobs.serve import create_policy_service
from nemo_like_aligner.serving.policy_server import create_operations
from tests.algorithm_setup import load_job_config
from tests.harness import LAYOUTS, get_layout_overrides, mark_slow_except, run_in_subprocess, run_on_ranks
from tests.policy_reference import (
    OPTIMIZER_OVERRIDES,
    TOLERANCE,
    check_policy_results,
    compute_expected_results,
    run_policy_calls,
)


@pytest.fixture(scope="module")
def expected(policy):
    return compute_expected_results(policy)


def run_calls_on_rank(distributed, config, save_directory):
    service, reader = create_policy_service(config, distributed, None)

    def send_request(request):
        name, arguments = reader.read(request)
        return create_operations(service)[name].run([arguments])[0]

    return run_policy_calls(Policy(send_request), save_directory)


@pytest.mark.parametrize("layout", mark_slow_except(["tp2", "pp3", "dp2"], "dp2"))
def test_scores_updates_and_saved_weights_match_transformers(layout, policy, expected, tmp_path):
    overrides = [f"pretrained_checkpoint.restore_from_path={policy}", *get_layout_overrides(layout)]
    config = load_job_config("serve_policy", *overrides, *OPTIMIZER_OVERRIDES)
    results = run_on_ranks(LAYOUTS[layout].layout.rank_count, run_calls_on_rank, config, tmp_path)
    check_policy_results(results, expected, tmp_path)


def run_calls_in_process(model_directory, output_directory):
    layout = get_layout_overrides("one")
    torch.manual_seed(5)
    with hydra.initialize(version_base=None):
        agent = Policy.load(model_directory, *OPTIMIZER_OVERRIDES, *layout)
        assert GlobalHydra.instance().is_initialized()
    with torch.no_grad():
        results = run_policy_calls(agent, output_directory / "model")
    assert torch.ones(1).type() == "torch.FloatTensor"
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(5))

    lora_agent = Policy.load(model_directory, "model.peft.peft_scheme=lora", "model.optim.lr=1e-3", *layout)
    contexts = [[{"role": "user", "content": "the cat"}]]
    ((sample,),) = lora_agent.generate(contexts, max_new_tokens=3)
    candidates, old_logprob = [[sample["tokens"]]], sum(sample["logprobs"])
    metrics = lora_agent.update(contexts, candidates, [0], [1], [old_logprob], normalize=False)
    reloaded_agent = Policy.load(lora_agent.save(output_directory / "adapter"), *layout)
    return results, metrics, old_logprob, [x.score(contexts, candidates) for x in (lora_agent, reloaded_agent)]


def test_an_in_process_policy_trains_and_preserves_the_global_state_of_its_caller(policy, expected, tmp_path):
    results, metrics, old_logprob, (scores, reloaded_scores) = run_in_subprocess(run_calls_in_process, policy, tmp_path)
    check_policy_results(results, expected, tmp_path / "model")
    assert metrics["ratio"] == pytest.approx(1, abs=1e-4) and scores[0] > old_logprob + 0.01
    assert_close(reloaded_scores, scores, **TOLERANCE)


def test_model_parallelism_in_one_process_is_rejected(policy):
    with pytest.raises(UserError, match="one process has one device"):
        Policy.load(policy, "model.tensor_model_parallel_size=2")
