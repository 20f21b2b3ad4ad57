"""Write a teacher's top logits for each trained token of a dataset."""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from tqdm import tqdm

from nemo_like_aligner.common import UserError, require_value
from nemo_like_aligner.core import Batch, TopKHead
from nemo_like_aligner.data.chat import ChatPromptTokens
from nemo_like_aligner.data.dataset import Dataset, Format
from nemo_like_aligner.data.jsonl_appender import JsonlAppender
from nemo_like_aligner.data.rows import Example
from nemo_like_aligner.data.sources import Record
from nemo_like_aligner.data.teacher_logits import create_teacher_record
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.jobs.config import TeacherJobConfig
from nemo_like_aligner.jobs.model_setup import prepare_rank_model
from nemo_like_aligner.jobs.planning import DataLengths, check_memory_plan

log = logging.getLogger(__name__)


class IndexedFormat:
    """Selects the records from index `first` to `last`, and adds the index to each."""

    def __init__(self, inner: Format, first: int, last: float) -> None:
        self._inner, self.expected_fields = inner, inner.expected_fields
        self._first, self._last, self._index = first, last, -1

    def __call__(self, record: Record, read_next: Callable[[], Record]) -> list[Example]:
        self._index += 1
        examples = self._inner(record, read_next) if self._first <= self._index <= self._last else []
        return [[replace(row, values={"index": self._index})] for (row,) in examples]


def run_job(config: TeacherJobConfig, distributed: DistributedContext) -> None:
    setup, run_on_rank_zero = prepare_rank_model(config, distributed), distributed.run_on_rank_zero
    if config.top_k > (vocab_size := setup.checkpoint.spec.vocab_size):
        raise UserError(f"top_k={config.top_k} must not exceed the teacher's {vocab_size} tokens")
    path, key = require_value(config.output_path, "output_path", "a JSONL file"), "data.data.file_path"
    sources = config.records.create_sources(require_value(config.file.file_path, key, "SFT data"), key)
    tokenizer = setup.create_tokenizer(config.records.chat_prompt_tokens, ChatPromptTokens())
    span = config.start_from_idx or 0, math.inf if config.end_at_idx is None else config.end_at_idx
    record_format = IndexedFormat(config.file.create_format(tokenizer, as_chat=config.records.chat), *span)
    max_tokens = setup.get_context_length(config.file.max_seq_length)
    data = Dataset(sources, record_format, tokenizer, max_tokens, run_on_rank_zero)
    data.log_first_example()

    get_output = cache(lambda: JsonlAppender(path))  # on rank 0
    written = run_on_rank_zero(lambda: dict(_summarize_record(x, path) for x in get_output().read_existing_records()))
    setup = check_memory_plan(setup, distributed, DataLengths(data.max_example_tokens, data.token_count / len(data)))
    teacher = setup.create_engine(distributed)
    head = TopKHead(config.top_k, lambda _, logprobs, ids, __: {"logprobs": logprobs, "ids": ids})

    def write_batch(batch: Batch) -> None:
        outputs, lengths = teacher.forward(batch, head), batch.trained_lengths.tolist()
        columns = batch.per_row["index"].tolist(), batch.get_rows(), batch.loss_mask.split(batch.lengths.tolist())
        rows = zip(*columns, outputs["logprobs"].split(lengths), outputs["ids"].split(lengths), strict=True)
        run_on_rank_zero(lambda: get_output().append(itertools.starmap(create_teacher_record, rows)))

    with tqdm(total=len(data), unit="record", disable=bool(distributed.rank), mininterval=1) as bar:
        for batch in data.iterate_in_order(config.batch.global_batch_size):
            indices = batch.per_row["index"].tolist()
            for index, row in zip(indices, batch.get_rows(), strict=True):
                if written.get(index) not in (None, (hash(tuple(row[:-1].tolist())), config.top_k)):
                    raise UserError(f"{path} has index {index} from other data or another top_k: set a new output_path")
            if rows := [row for row, index in enumerate(indices) if index not in written]:
                write_batch(batch.select(rows))
            bar.update(len(batch))
    log.info("%s is complete; it had %d records already", path, len(written))


def _summarize_record(record: Record, path: str) -> tuple[int, tuple[int, int]]:
    try:
        return record["index"], (hash(tuple(record["tokens"])), len(record["topk_logits"][0]))
    except (KeyError, IndexError, TypeError) as error:
        raise UserError(f"{path} contains other records than a teacher's logits: set a new output_path") from error
