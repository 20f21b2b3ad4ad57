"""Trains a reward model, serves it as a reward model and a critic, and calls it with PyTriton's client."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.launch.cluster import find_free_port
from tests.harness import ROOT, get_layout_overrides, mark_slow_except, read_jsonl, start_script
from tests.models import BOS, EOS, VOCAB, compute_reference_rewards, make_sentences, write_texts
from tests.stock_client import StockClientError, call_model

CONTEXT_LENGTH, TIMEOUT_S = 40, 10
TEXTS = [f"{text} {label}" for text in make_sentences(16, seed=7) for label in ("good", "bad")]


def train_reward_model(policy, directory, layout, *overrides):
    texts = [f"{text} {label}" for text in make_sentences(96, seed=6) for label in ("good", "bad")]
    train_path, val_path = write_texts(directory / "train.jsonl", texts), write_texts(directory / "val.jsonl", TEXTS)
    data = f"model.data.data_prefix={{train: [{train_path}], validation: [{val_path}]}}"
    hyperparameters = ["model.global_batch_size=8", "model.optim={lr: 3e-3, eps: 1e-5}", "trainer.rm.max_epochs=2"]
    paths = [f"pretrained_checkpoint.restore_from_path={policy}", f"exp_manager.explicit_log_dir={directory}"]
    cli.run("train_reward_model", [*paths, data, *hyperparameters, *get_layout_overrides(layout), *overrides])
    return [{k: x for k, x in row.items() if "timers" not in k} for row in read_jsonl(directory / "metrics.jsonl")]


@pytest.fixture(scope="module")
def training_run(policy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rm")
    return directory / "checkpoints/hf", train_reward_model(policy, directory, "one")


@pytest.fixture(scope="module")
def trained_model(training_run):
    return training_run[0]


@pytest.fixture(scope="module")
def tokenizer(trained_model):
    return AutoTokenizer.from_pretrained(trained_model)


@pytest.fixture(scope="module")
def reward_port(trained_model, tmp_path_factory):
    port = find_free_port()
    overrides = [
        f"rm_model_file={trained_model}",
        f"inference.port={port}",
        f"model.encoder_seq_length={CONTEXT_LENGTH}",
    ]
    overrides += [
        f"trainer.collective_timeout_s={TIMEOUT_S}",
        "inference.max_queue_delay_microseconds=20000",
        *get_layout_overrides("tp2_pp2_sp"),
    ]
    with start_script("serve_reward_model", overrides, tmp_path_factory.mktemp("server") / "log"):
        yield port


def call_server(port, model, *, batched=True, parameters=None, futures=False, **inputs):
    return call_model(f"127.0.0.1:{port}", model, inputs, batched=batched, parameters=parameters, futures=futures)


def create_text_request(texts):
    return {"sentences": np.array([[text.encode()] for text in texts], dtype=object)}


def create_token_request(rows, width=CONTEXT_LENGTH + 9):
    padded = np.array([row + [0] * (width - len(row)) for row in rows])
    return {"tokens": padded, "sequence_lengths": np.array([[len(row)] for row in rows])}


def assert_fp32_close(actual, expected):
    """Shapes must match, and `actual` must be fp32."""
    actual, expected = torch.tensor(np.array(actual)), torch.tensor(np.array(expected, np.float32))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_training_reduces_the_loss(training_run):
    _, rows = training_run
    assert len(rows) == 24 and rows[0]["train/loss"] > 0.5
    assert rows[-1]["val/acc"] == 1 and rows[-1]["val/loss"] < 0.3


@pytest.mark.parametrize("layout", mark_slow_except(["dp2", "tp2_pp2_sp"], "dp2"))
def test_training_is_the_same_in_other_layouts(layout, policy, training_run, tmp_path):
    rows = train_reward_model(policy, tmp_path, layout, "model.micro_batch_size=3")
    torch.testing.assert_close(rows, training_run[1], atol=1e-4, rtol=1e-3)


def test_text_and_token_rewards_match_transformers_and_validation(training_run, tokenizer, reward_port):
    trained_model, rows = training_run
    text_response = call_server(reward_port, "reward_model", **create_text_request(TEXTS))
    token_response = call_server(reward_port, "reward_model", **create_token_request(tokenizer(TEXTS).input_ids))
    with torch.no_grad():
        padded = tokenizer(TEXTS, padding=True, return_tensors="pt")
        expected = AutoModelForSequenceClassification.from_pretrained(trained_model)(**padded).logits
    assert_fp32_close(text_response["rewards"], expected)
    assert_fp32_close(token_response["rewards"], expected)
    validation_means = [rows[-1][f"val/rewards_{kind}_mean"] for kind in ("chosen", "rejected")]
    assert_fp32_close(text_response["rewards"].reshape(-1, 2).mean(0), validation_means)
    for response in (text_response, token_response):
        np.testing.assert_array_equal(response["exceeded"], np.zeros((len(TEXTS), 1), np.int32), strict=True)


def test_the_documented_client_example_matches_the_stock_client(reward_port):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)[1]
    exec(example.replace("5555", str(reward_port)), variables := {})
    expected = call_server(reward_port, "reward_model", **create_text_request(["2+2? 4", "2+2? 5"]))["rewards"]
    assert_fp32_close(variables["rewards"], expected)


def test_a_long_text_is_left_truncated_after_bos_and_flagged(trained_model, tokenizer, reward_port):
    texts = [
        " cat" * (length - 2) + " good"
        for length in (CONTEXT_LENGTH - 1, CONTEXT_LENGTH, CONTEXT_LENGTH + 1, 100 * CONTEXT_LENGTH)
    ]
    rows = tokenizer(texts).input_ids
    assert [len(row) for row in rows] == [CONTEXT_LENGTH - 1, CONTEXT_LENGTH, CONTEXT_LENGTH + 1, 100 * CONTEXT_LENGTH]
    response = call_server(reward_port, "reward_model", **create_text_request(texts))
    assert response["exceeded"].ravel().tolist() == [0, 0, 1, 1]
    assert_fp32_close(
        response["rewards"],
        compute_reference_rewards(trained_model, [[BOS, *row[1:][1 - CONTEXT_LENGTH :]] for row in rows]),
    )


INVALID_REQUESTS = {
    "0 bytes": create_text_request([""]),
    "not valid UTF-8": {"sentences": np.array([[b"\xff\xfe"]], dtype=object)},
    "token ids must be between 0 and 300, not 301": create_token_request([[BOS, VOCAB]]),
    "width of `tokens`, must be between 1 and 49, not 0": create_token_request([[]]),
    "encoder_seq_length=40": create_token_request([[5] * (CONTEXT_LENGTH + 1)]),
    "between 1 and 2, not 3": {"tokens": np.array([[5, 6]]), "sequence_lengths": np.array([[3]])},
    "between 0 and 300, not -1": create_token_request([[-1]]),
    r"shape \[rows, 1\]": {"tokens": np.array([[5, 6]]), "sequence_lengths": np.array([[1, 2]])},
    "batch size does not match": {"tokens": np.array([[5], [6]]), "sequence_lengths": np.array([[1]])},
    "expected 1 to 4194304": create_text_request(["a" * (2**22 + 1)]),
    "expected at most 16777216": create_text_request(["a" * 2**22] * 5),
    "with `sequence_lengths`": {"tokens": np.array([[5]])},
}


def test_requests_of_any_width_are_batched_and_an_invalid_one_fails_no_other(trained_model, tokenizer, reward_port):
    def send_valid_request(index):
        rows = tokenizer(TEXTS[index : index + 1 + index % 3]).input_ids
        return rows, call_server(reward_port, "reward_model", **create_token_request(rows, width=20 + index))["rewards"]

    def send_invalid_request(message):
        with pytest.raises(StockClientError, match=message):
            call_server(reward_port, "reward_model", **INVALID_REQUESTS[message])

    with ThreadPoolExecutor(12) as pool:
        rejections = pool.map(send_invalid_request, INVALID_REQUESTS)
        rows, rewards = zip(*pool.map(send_valid_request, range(24)), strict=True)
        assert len(list(rejections)) == len(INVALID_REQUESTS)
    assert_fp32_close(
        np.concatenate(rewards),
        compute_reference_rewards(trained_model, [row for request_rows in rows for row in request_rows]),
    )


def test_an_idle_server_sleeps_and_survives_the_collective_timeout(trained_model, reward_port):
    (launcher,) = (child for child in psutil.Process().children() if f"inference.port={reward_port}" in child.cmdline())

    def get_cpu_seconds():
        return sum(sum(child.cpu_times()[:2]) for child in launcher.children(recursive=True))

    before = get_cpu_seconds()
    time.sleep(TIMEOUT_S + 1)
    assert get_cpu_seconds() - before < 0.25 * TIMEOUT_S  # one spinning rank would use all of it
    assert_fp32_close(
        call_server(reward_port, "reward_model", **create_token_request([[5]]))["rewards"],
        compute_reference_rewards(trained_model, [[5]]),
    )


def test_a_port_in_use_and_a_model_without_a_head_are_rejected(policy, trained_model, reward_port):
    with pytest.raises(UserError, match=f"cannot listen on 127.0.0.1:{reward_port}"):
        cli.run("serve_reward_model", [f"rm_model_file={trained_model}", f"inference.port={reward_port}"])
    with pytest.raises(UserError, match="no reward head.*train_reward_model"):  # noqa: RUF043
        cli.run("serve_reward_model", [f"rm_model_file={policy}", f"inference.port={find_free_port()}"])


@torch.no_grad()
def test_both_stock_clients_call_the_critic(trained_model, tokenizer, tmp_path):
    def compute_reference_values(directory, row):
        model = AutoModelForSequenceClassification.from_pretrained(directory)
        return model.score(model.model(torch.tensor([row])).last_hidden_state)[0, :, 0].numpy()

    port, text = find_free_port(), "the dog ran good"
    row = tokenizer(text).input_ids
    overrides = [f"pretrained_checkpoint.restore_from_path={trained_model}", f"trainer.ppo.port={port}"]
    overrides += ["model.global_batch_size=2", "model.optim.lr=1e-2", *get_layout_overrides("pp2")]
    with start_script("serve_ppo_critic", overrides, tmp_path / "log"):
        before = call_server(port, "critic_infer", futures=True, **create_token_request([row], width=9))
        assert_fp32_close(before["values"][0], np.pad(compute_reference_values(trained_model, row), (0, 9 - len(row))))
        assert_fp32_close(before["rewards"], compute_reference_rewards(trained_model, [row]))

        # Special tokens are added once.
        with_eos = call_server(
            port, "critic_infer", **create_text_request([text, f"<s>{text}</s>"]), add_EOS=np.ones((2, 1), bool)
        )
        assert_fp32_close(with_eos["values"], [compute_reference_values(trained_model, [*row, EOS])] * 2)

        # Three rows take two steps. The first trains only columns 1 and 2, whose errors are 1 and 3.
        values, mask = np.repeat(before["values"][:, :-1], 3, 0), np.zeros((3, 8), np.float32)
        mask[:, 1:3] = 1
        update = {"tokens": create_token_request([row] * 3, width=9)["tokens"], "prev_values": values, "mask": mask}
        update["returns"] = values + np.array([99, 1, 3, 99, 99, 99, 99, 99], np.float32)
        update_id = {"run_id": "test", "update": 0}
        train_critic = partial(call_server, port, "critic_train", batched=False)
        responses = [train_critic(parameters=update_id, futures=futures, **update) for futures in (True, False)]
        with pytest.raises(StockClientError, match="must be finite"):
            train_critic(**update | {"returns": values * np.nan})

        with pytest.raises(StockClientError, match=r"expected \(3, 8\)"):
            train_critic(**update | {"mask": mask[:, 1:].copy()})
        with pytest.raises(StockClientError, match="not finite, and was not applied"):
            train_critic(**update | {"returns": values + np.float32(1e30)})

        after = call_server(port, "critic_infer", **create_token_request([row], width=len(row)))
        saved = call_server(port, "critic_save", batched=False, futures=True, dummy_var=np.zeros(1, np.int64))
        assert saved["status"].tolist() == [0]
        status = json.loads(call_server(port, "status", batched=False, vocabulary_size=np.array([VOCAB]))["status"][0])

        update["returns"][2] = 1e30
        for _ in range(2):
            with pytest.raises(StockClientError, match=r"1 earlier step\(s\) were applied"):
                train_critic(parameters=update_id | {"update": 1}, **update)

    log_dir = tmp_path / "nemo_experiments/megatron_gpt_ppo_critic"
    *losses, _ = [step["train/loss"] for step in read_jsonl(log_dir / "metrics.jsonl")]
    assert len(losses) == status["step"] == 2  # the repeated updates were not applied
    assert losses[0] == pytest.approx((1 + 9) / 4, abs=1e-4)
    assert_fp32_close([response["loss_mean"] for response in responses], [losses[1:]] * 2)
    assert_fp32_close(after["rewards"], before["rewards"])  # from the frozen copy
    assert_fp32_close(after["values"][0], compute_reference_values(log_dir / "checkpoints/hf", row))
    assert np.abs(after["values"][0] - before["values"][0, : len(row)]).max() > 0.01
