"""The batching of the server's work queue, on a real rank."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.serving.work_queue import Operation, WorkQueue
from tests.harness import run_on_ranks


def process_pending_requests(distributed):
    def get_last_tokens(batch):
        batch_lengths.append(sorted(batch.lengths.tolist()))
        return batch.tokens[batch.starts + batch.lengths - 1]

    operations = {
        "last": Operation.from_batch_function(get_last_tokens),
        "stop": Operation.from_request_function(sys.exit),
    }
    queue, batch_lengths, futures = WorkQueue(distributed, operations, delay_s=0), [], []
    with ThreadPoolExecutor(4) as pool:
        requests = [("last", Batch.from_rows(rows)) for rows in ([[1, 2]], [[3], [4, 5, 6]], [[7] * 9])]
        for request in [*requests, ("stop", None)]:
            futures.append(pool.submit(queue.submit, *request))
            while len(queue._pending) < len(futures):
                time.sleep(0.01)
        with pytest.raises(SystemExit):
            queue.process_requests()
    return batch_lengths, [future.result().tolist() for future in futures[:3]], str(futures[3].exception())


def test_pending_requests_reach_the_engine_as_one_batch():
    assert run_on_ranks(1, process_pending_requests) == ([[1, 2, 3, 9]], [[2], [3, 6], [7]], "the server is stopping")
