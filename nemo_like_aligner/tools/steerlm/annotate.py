"""Labels conversations with a regression reward server."""

import itertools
import logging
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from nemo_like_aligner.common import UserError
from nemo_like_aligner.data import steerlm_attributes as attributes
from nemo_like_aligner.data.jsonl_appender import JsonlAppender
from nemo_like_aligner.data.sources import Record
from nemo_like_aligner.data.steerlm_attributes import ATTRIBUTES, format_label, read_conversations
from nemo_like_aligner.serving.http import HttpClient
from nemo_like_aligner.serving.wire import MAX_REQUEST_BYTES, MAX_SENTENCE_BYTES
from nemo_like_aligner.tools.steerlm.prepare import check_output_path

log = logging.getLogger(__name__)
EXCEEDED = "exceeded"  # a record's field: the indices of the turns that are too long for the model


def annotate_file(args: Namespace) -> None:
    """Appends to --output-file, so an interrupted run resumes."""
    input_file, output_file, client = args.input_file, args.output_file, HttpClient(args.host, args.port, args.timeout)
    check_output_path(Path(output_file).expanduser(), [input_file])
    if not Path(input_file).expanduser().is_file() and Path(input_file).exists():
        raise UserError(f"--input-file={input_file} must be a regular file, since it is read twice")
    record_count = sum(1 for _ in read_conversations(input_file))  # finds an invalid line before the slow part
    output, records = JsonlAppender(output_file), (record for _, record, _ in read_conversations(input_file))
    done_count = exceeded_count = 0
    for done_count, record in enumerate(output.read_existing_records(), 1):
        if _get_turns(record) != _get_turns(next(records, {})):
            raise UserError(f"record {done_count} of {output_file} does not match {input_file}: change --output-file")
        exceeded_count += EXCEEDED in record

    request_scores = partial(_request_scores, client, args.model_name, args.add_eos)
    if done_count < record_count:
        client.await_server(lambda: request_scores([b"Hello"]))
    batches = itertools.batched(records, args.batch_size)
    with tqdm(initial=done_count, total=record_count, unit="record", mininterval=1) as progress:
        for batch in _map_in_threads(partial(_label_records, request_scores), batches, args.concurrency):
            output.append(batch)
            exceeded_count += sum(EXCEEDED in record for record in batch)
            progress.update(len(batch))
    log.info("%s has %d records; %d are too long, and have `%s`", output_file, record_count, exceeded_count, EXCEEDED)


def _request_scores(client: HttpClient, model: str, add_eos: bool, sentences: list[bytes]) -> Iterable[tuple]:
    """Returns the attribute values and the `exceeded` flag of each sentence."""
    request = {"sentences": np.array(sentences, object)[:, None], "add_EOS": np.full((len(sentences), 1), add_eos)}
    rewards, exceeded = client.infer(model, request, "rewards", "exceeded")
    if rewards.shape[1] != len(ATTRIBUTES) or not np.isfinite(rewards).all():
        hint = f"expected {len(ATTRIBUTES)} finite numbers: serve a regression model, without merge_attributes"
        raise UserError(f"{model} at {client.address} returned {rewards[0].tolist()} for a text; {hint}")
    return zip(rewards.clip(0, attributes.MAX_ATTRIBUTE_VALUE).round().astype(int), exceeded[:, 0], strict=True)


def _label_records(request_scores: Callable[[list[bytes]], Iterable[tuple]], records: tuple[Record, ...]) -> list:
    turns = []
    requests: list[list[bytes]] = []
    for record in records:
        record.pop(EXCEEDED, None)
        for index, text in attributes.get_labeled_texts(record).items():
            if len(sentence := text.encode()) > MAX_SENTENCE_BYTES:
                record.setdefault(EXCEEDED, []).append(index)
                continue
            if not requests or sum(map(len, requests[-1])) + len(sentence) > MAX_REQUEST_BYTES:
                requests.append([])
            requests[-1].append(sentence)
            turns.append((record, index))
    for (record, index), (values, exceeded) in zip(turns, itertools.chain(*map(request_scores, requests)), strict=True):
        if exceeded:  # the turn's label is unchanged
            record[EXCEEDED] = sorted([*record.get(EXCEEDED, []), index])
        else:
            record["conversations"][index]["label"] = format_label(dict(zip(ATTRIBUTES, values, strict=True)))
    return list(records)


def _map_in_threads(function: Callable, items: Iterable, thread_count: int) -> Iterator:
    """Like Executor.map with `buffersize`, which Python 3.12 lacks."""
    pool, pending = ThreadPoolExecutor(thread_count), deque[Future]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def _get_turns(record: Record) -> object:
    turns = record.get("conversations")
    return [(turn.get("from"), turn.get("value")) for turn in turns] if isinstance(turns, list) else object()
