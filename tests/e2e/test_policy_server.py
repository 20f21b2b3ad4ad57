"""`serve_policy`, with `Policy.connect` as its client."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from transformers import T5Config

from nemo_like_aligner import Policy, UserError, cli
from nemo_like_aligner.launch.cluster import find_free_port
from tests.harness import get_layout_overrides, start_script
from tests.models import read_weights
from tests.policy_reference import (
    CANDIDATES,
    CONTEXTS,
    OPTIMIZER_OVERRIDES,
    TOLERANCE,
    check_policy_results,
    compute_expected_results,
    run_policy_calls,
)

UPDATE_INPUTS = {"contexts": ["the"], "candidates": [[" cat", " dog"]]}


def check_invalid_calls(agent):
    contexts, candidates = UPDATE_INPUTS.values()
    calls_by_message = {
        "with its longest candidate has": lambda: agent.score(["the " * 300], [[" cat"]]),
        r"`candidates\[0]\[0]` must have at least 1 token": lambda: agent.score(contexts, [[""]]),
        "ids below 301": lambda: agent.score([[301]], [[" cat"]]),
        r"`candidates\[0]` must be a valid list": lambda: agent.score(contexts, [" cat"]),
        "for each of the 1 contexts": lambda: agent.score(contexts, [[" cat"], [" dog"]]),
        "valid Unicode": lambda: agent.generate(["\ud800"]),
        "unknown argument `do_sample`": lambda: agent.generate(contexts, do_sample=True),
        r"actions\[0]": lambda: agent.update(contexts, candidates, [2], [1.0], [-1.0]),
        "a finite number": lambda: agent.update(contexts, candidates, [0], [float("nan")], [-1.0]),
        "normalize=False": lambda: agent.update(contexts, [[" cat"]], [0], [1.0], [-1.0]),
        "must be below inference.save_dir": lambda: agent.save("../outside"),
        "File name too long": lambda: agent.save("a" * 300),
        "`temperature` must be": lambda: agent.generate(contexts, temperature=10**20),
        "log exists": lambda: agent.save("log"),
    }
    for message, call in calls_by_message.items():
        with pytest.raises(UserError, match=message):
            call()


def check_concurrent_calls(agent, expected_scores):
    def generate_tokens(seed):
        return agent.generate(CONTEXTS[:2], max_new_tokens=3 + seed % 2, seed=seed)[1][0]["tokens"]

    with ThreadPoolExecutor(3) as pool:
        scores = pool.map(lambda context, candidates: agent.score([context], [candidates])[0], CONTEXTS, CANDIDATES)
        assert_close(list(scores), expected_scores, **TOLERANCE)
        assert list(pool.map(generate_tokens, range(3))) == list(map(generate_tokens, range(3)))


def test_the_server_rejects_invalid_calls_batches_concurrent_calls_and_trains(policy, tmp_path):
    expected, port, save_directory = compute_expected_results(policy), find_free_port(), tmp_path / "saved"
    overrides = [
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"inference={{port: {port}, max_concurrent_requests: 3, max_queue_delay_microseconds: 50000}}",
        *OPTIMIZER_OVERRIDES,
        *get_layout_overrides("tp2_pp2_sp"),
    ]
    with start_script("serve_policy", overrides, tmp_path / "log"):
        agent = Policy.connect(f"http://127.0.0.1:{port}")
        check_invalid_calls(agent)
        check_concurrent_calls(agent, expected.initial_scores)
        check_policy_results(run_policy_calls(agent, save_directory), expected, save_directory)

        arguments = {**UPDATE_INPUTS, "actions": [0], "advantages": [1], "old_logprobs": [-1]}
        request = json.dumps({"call": "update", "id": "retried", **arguments}).encode()
        assert [agent._send_request(request)["step"] for _ in range(2)] == [2, 2]  # a retry is not applied again

        old_weight = read_weights(save_directory)["model.norm.weight"]
        agent.save(save_directory.name)
        assert not torch.equal(old_weight, read_weights(save_directory)["model.norm.weight"])


def test_an_encoder_decoder_model_is_rejected(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="t5 is an encoder-decoder model"):
        cli.run("serve_policy", [f"pretrained_checkpoint.restore_from_path={tmp_path}", "plan.only=true"])
