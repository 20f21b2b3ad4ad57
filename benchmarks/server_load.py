"""16 clients send mixed requests, 10% of them invalid, to a critic server on TP 2 x PP 2, and check every response."""

import argparse
import random
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent.parent))  # for the tests' random model and servers

from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.serving.http import HttpClient
from nemo_like_aligner.serving.wire import MAX_REQUEST_TOKENS
from tests.harness import get_layout_overrides, start_script
from tests.models import BOS, VOCAB, make_model, make_sentences

CLIENT_COUNT, CONTEXT_LENGTH, MEMORY_SAMPLE_COUNT = 16, 64, 10
TOLERANCE, MAX_MEMORY_GROWTH_MIB = 1e-4, 30


def create_text_request(texts: list[bytes]) -> dict:
    return {"sentences": np.array(texts, object)[:, None]}


def create_token_request(rows: list[list[int]], width: int, lengths: list[int] | None = None) -> dict:
    tokens = np.array([row + [0] * (width - len(row)) for row in rows])
    return {"tokens": tokens, "sequence_lengths": np.array(lengths or list(map(len, rows)))[:, None]}


def create_train_request(**overrides: np.ndarray) -> dict:
    columns = dict.fromkeys(["returns", "prev_values", "mask"], np.ones((1, 1), "f"))
    return {"tokens": np.array([[5, 6]]), **columns, **overrides}


INVALID_REQUESTS = [
    ("reward_model", create_text_request([b"valid", b""])),
    ("critic_infer", create_text_request([b"\xff\xfe"])),
    ("reward_model", create_token_request([[5, VOCAB]], 4)),
    ("critic_infer", create_token_request([[-1]], 1)),
    ("critic_infer", create_token_request([[5]], 3, [0])),
    ("reward_model", create_token_request([[5]], 3, [4])),
    ("reward_model", create_token_request([[5] * (CONTEXT_LENGTH + 1)], CONTEXT_LENGTH + 1)),
    ("critic_infer", create_token_request([[5], [6]], 1, [1])),
    ("critic_train", create_train_request(returns=np.full((1, 1), np.nan, "f"))),
    ("critic_train", create_train_request(mask=np.ones((1, 2), "f"))),
]


@torch.no_grad()
def run_load_test(directory: Path, request_count: int) -> None:
    model_path, port = make_model(directory / "model", labels=1), find_free_port()
    model = AutoModelForSequenceClassification.from_pretrained(model_path)
    texts = make_sentences(290, seed=0, max_word_count=70)
    texts += [" cat" * 100 * CONTEXT_LENGTH + word for word in make_sentences(10, 1, 1)]
    full_rows = AutoTokenizer.from_pretrained(model_path)(texts).input_ids
    rows = [[BOS, *row[1:][1 - CONTEXT_LENGTH :]] for row in full_rows]
    expected = [model.score(model.model(torch.tensor([row])).last_hidden_state)[0, :, 0].numpy() for row in rows]
    client = HttpClient("127.0.0.1", port, 120)

    def send_request(index: int) -> tuple[bool, float, float]:
        """Returns whether the request was invalid, its latency in seconds, and its maximum error."""
        rng, start_time = random.Random(index), time.monotonic()
        if index % 10 == 0:
            try:
                client.infer(*rng.choice(INVALID_REQUESTS))
            except UserError as error:
                assert "no response" not in str(error), error
                return True, time.monotonic() - start_time, 0.0
            raise AssertionError(f"the server accepted the invalid request {index}")
        row_ids = rng.sample(range(len(texts)), rng.randint(1, 4))
        as_text, use_critic = rng.random() < 0.5, rng.random() < 0.5
        request = create_token_request([rows[x] for x in row_ids], CONTEXT_LENGTH + rng.randrange(99))
        request = create_text_request([texts[x].encode() for x in row_ids]) if as_text else request
        model_name, extra_outputs = ("critic_infer", ["values"]) if use_critic else ("reward_model", [])
        rewards, exceeded, *values = client.infer(model_name, request, "rewards", "exceeded", *extra_outputs)
        assert exceeded[:, 0].tolist() == [as_text and len(full_rows[x]) > CONTEXT_LENGTH for x in row_ids]
        errors = [rewards[:, 0] - [expected[x][-1] for x in row_ids]]
        if use_critic:
            errors += [actual[: len(rows[x])] - expected[x] for actual, x in zip(values[0], row_ids, strict=True)]
        return False, time.monotonic() - start_time, float(np.abs(np.concatenate(errors)).max())

    overrides = [
        f"pretrained_checkpoint.restore_from_path={model_path}",
        f"trainer.ppo.port={port}",
        f"model.encoder_seq_length={CONTEXT_LENGTH}",
        *get_layout_overrides("tp2_pp2_sp"),
    ]
    results: list[tuple[bool, float, float]] = []
    rss_mib = []  # not PSS, which changes when other programs share the server's libraries
    with (
        start_script("serve_ppo_critic", overrides, directory / "log") as server,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        start_time = time.monotonic()
        for indices in np.array_split(np.arange(request_count), MEMORY_SAMPLE_COUNT):
            results += pool.map(send_request, indices.tolist())
            rss_mib.append(sum(x.memory_info().rss for x in psutil.Process(server.pid).children(recursive=True)) >> 20)
        seconds = time.monotonic() - start_time
        # The maximum request size. Its rows are almost entirely padding, so that the transfer dominates its time.
        max_request = create_token_request(rows[:4], MAX_REQUEST_TOKENS // 4)
        transfer_times = timeit.repeat(lambda: client.infer("reward_model", max_request, "rewards"), number=1, repeat=5)

    is_invalid, latencies, errors = map(np.array, zip(*results, strict=True))
    print(f"{request_count} requests in {seconds:.0f} s")
    print(f"invalid requests: {is_invalid.sum()} rejected, median latency {np.median(latencies[is_invalid]):.2f} s")
    print(f"valid requests: median latency {np.median(latencies[~is_invalid]):.2f} s, maximum error {errors.max():.1e}")
    print(f"total RSS in MiB after each 10% of the requests: {rss_mib}")
    print(f"seconds for a request of {max_request['tokens'].nbytes >> 20} MiB: {np.round(transfer_times, 2)}")
    if not errors.max() < TOLERANCE:
        sys.exit(f"the maximum error is {errors.max():.1e}; expected less than {TOLERANCE}")
    if (growth_mib := rss_mib[-1] - rss_mib[1]) > MAX_MEMORY_GROWTH_MIB:
        sys.exit(f"RSS grew by {growth_mib} MiB; expected at most {MAX_MEMORY_GROWTH_MIB} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_load_test(Path(temporary_directory), parser.parse_args().requests)
