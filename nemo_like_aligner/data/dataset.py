"""Tokenized examples. Rank 0 stores them in a temporary file, and broadcasts one batch at a time."""

import hashlib
import itertools
import logging
import os
import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from nemo_like_aligner.common import UserError
from nemo_like_aligner.core import Batch
from nemo_like_aligner.data.fields import InvalidRecordError
from nemo_like_aligner.data.rows import Example, collate_examples, count_computed_tokens, format_example, tokenize_rows
from nemo_like_aligner.data.sources import ReadNext, Record, Source, read_records
from nemo_like_aligner.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)
TOKENIZE_BATCH_SIZE = 1024  # examples; limits the tokenizer's working memory
LOG_INTERVAL = 128 * TOKENIZE_BATCH_SIZE


class Format(Protocol):
    @property
    def expected_fields(self) -> str: ...  # the accepted fields, for error messages
    def __call__(self, record: Record, read_next: ReadNext, /) -> list[Example]: ...


def read_examples(source: Source, record_format: Format) -> Iterator[Example]:
    records, location = read_records(source), ""

    def read_next() -> Record:
        nonlocal location
        location, record = next(records, (location, None))
        if record is None:
            raise InvalidRecordError("the last record is unpaired; a pair is two adjacent records")
        return record

    for location, record in records:
        try:
            examples = record_format(record, read_next)
            for row in itertools.chain(*examples):
                (row.text or "").encode()
        except UnicodeEncodeError as error:
            raise UserError(f"{location}: a text contains half of a surrogate pair") from error
        except UserError as error:
            hint = f". Expected: {record_format.expected_fields}. `fields` maps other names."
            raise UserError(f"{location}: {error}{hint if isinstance(error, InvalidRecordError) else ''}") from error
        yield from examples


def compute_epoch_order(
    sizes: Sequence[int], weights: Sequence[float | None], seed: Sequence[int] | None, epoch: int
) -> np.ndarray:
    """`sum(sizes)` example indices. With weights, each source fills its quota, and is exhausted before it repeats."""
    total = sum(sizes)
    if None in weights:
        return np.arange(total) if seed is None else np.random.default_rng([*seed, epoch]).permutation(total)
    values = np.array(weights, float)
    quotas = np.diff(np.round(values.cumsum() / values.sum() * total).astype(int), prepend=0)
    indices, sort_keys = [], []
    for source, (size, quota) in enumerate(zip(sizes, quotas, strict=True)):
        passes, offsets = np.divmod(np.arange(epoch * quota, (epoch + 1) * quota), size)
        if seed is not None and quota:
            rngs = (np.random.default_rng([*seed, source + 1, index]) for index in range(passes[0], passes[-1] + 1))
            offsets = np.stack([rng.permutation(size) for rng in rngs])[passes - passes[0], offsets]
        indices.append(offsets + sum(sizes[:source]))
        sort_keys.append((np.arange(quota) + 0.5) / max(quota, 1))  # evenly spaced, so every batch has the proportions
    return np.concatenate(indices)[np.concatenate(sort_keys).argsort(kind="stable")]


class Dataset:
    def __init__(
        self,
        sources: Sequence[Source],
        record_format: Format,
        tokenizer: Tokenizer,
        max_tokens: int,
        run_on_rank_zero: Callable[[Callable[[], Any]], Any] = lambda action: action(),
    ) -> None:
        """An example is skipped, and counted in a warning, if any of its rows is longer than `max_tokens`."""
        self.sources, self._tokenizer, self._run_on_rank_zero = sources, tokenizer, run_on_rank_zero
        summary: tuple[list[int], str, int, int] = run_on_rank_zero(lambda: self._write_file(record_format, max_tokens))
        # `sizes` is per source. The token counts include a prefix that an example's rows share only once.
        self.sizes, self.fingerprint, self.max_example_tokens, self.token_count = summary
        self._has_top_k_columns = run_on_rank_zero(lambda: bool(self._read_example(0)[0].top_k_columns))

    def __len__(self) -> int:
        return sum(self.sizes)

    def get_batch(self, indices: Sequence[int]) -> Batch:
        """The row column `example` has the index of each row's example."""
        batch = self._run_on_rank_zero(lambda: collate_examples([self._read_example(index) for index in indices]))
        batch = batch.with_row_columns(example=torch.tensor(list(indices))[batch.per_row["group"]])
        return replace(batch, fetch_top_k_columns=self._read_top_k_columns if self._has_top_k_columns else None)

    def iterate_in_order(self, batch_size: int, count: int | None = None) -> Iterator[Batch]:
        """One pass over the first `count` examples, or over all."""
        indices = range(len(self))[:count]
        return (self.get_batch(indices[start : start + batch_size]) for start in range(0, len(indices), batch_size))

    def iterate_epochs(
        self, batch_size: int, seed: Sequence[int] | None, steps_per_epoch: int, skip: int = 0
    ) -> Iterator[Batch]:
        """Endless epochs of full batches, after the first `skip` batches. In file order if `seed` is None."""
        first_epoch, first_step = divmod(skip, steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            order = compute_epoch_order(self.sizes, [source.weight for source in self.sources], seed, epoch)
            for step in range(first_step if epoch == first_epoch else 0, steps_per_epoch):
                yield self.get_batch(order[step * batch_size : (step + 1) * batch_size].tolist())

    def log_first_example(self) -> None:
        message = "the first example, trained ⟦here⟧:\n%s"
        self._run_on_rank_zero(lambda: log.info(message, format_example(self._read_example(0), self._tokenizer)))

    def _read_example(self, index: int) -> Example:
        start, end = self._offsets[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def _read_top_k_columns(self, batch: Batch) -> dict[str, torch.Tensor]:
        rows = [self._read_example(index)[0].top_k_columns for index in batch.per_row["example"].tolist()]
        return {name: torch.from_numpy(np.concatenate([row[name] for row in rows])) for name in rows[0]}

    def _write_file(self, record_format: Format, max_tokens: int) -> tuple[list[int], str, int, int]:
        self._file, self._offsets = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115
        sizes, max_example_tokens, token_count, hasher = [], 0, 0, hashlib.sha256()
        for source in self.sources:
            previous_count = len(self._offsets)
            for example in self._tokenize_source(source, record_format, max_tokens):
                for row in example:  # resume checkpoints store the hash, so its computation must never change
                    hasher.update(row.tokens.tobytes() + repr((row.loss_spans, row.values, row.record)).encode())
                    hasher.update(b"".join(column.tobytes() for column in row.top_k_columns.values()))
                example_tokens = count_computed_tokens(example)
                max_example_tokens, token_count = max(max_example_tokens, example_tokens), token_count + example_tokens
                try:
                    self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(example)))
                except OSError as error:
                    raise UserError(f"cannot write data to {tempfile.gettempdir()} (set TMPDIR): {error}") from error
            sizes.append(len(self._offsets) - previous_count)
            hasher.update(repr(source.weight).encode())
        self._file.flush()
        return sizes, hasher.hexdigest()[:16], max_example_tokens, token_count

    def _tokenize_source(self, source: Source, record_format: Format, max_tokens: int) -> Iterator[Example]:
        examples, counts = read_examples(source, record_format), Counter[str]()
        max_samples = source.max_samples or 2**63
        while chunk := list(itertools.islice(examples, min(TOKENIZE_BATCH_SIZE, max_samples - counts["valid"]))):
            tokenize_rows([row for example in chunk for row in example], self._tokenizer, max_tokens)
            for example in chunk:
                if any(row.text is not None or len(row.tokens) > max_tokens for row in example):
                    counts[f"are over {max_tokens} tokens (model.encoder_seq_length)"] += 1
                elif any(row.loss_spans == [] or not len(row.tokens) for row in example):
                    counts["have no token to train on"] += 1
                else:
                    counts["valid"] += 1
                    yield example
            if counts.total() % LOG_INTERVAL == 0:
                log.info("%s: %d examples read", source.path, counts.total())
        reasons = " and ".join(f"{count} {reason}" for reason, count in counts.items() if reason != "valid")
        if not counts["valid"]:
            raise UserError(f"{source.path}: of {counts.total()} examples{reasons and ', '}{reasons}, none is left")
        if reasons:
            log.warning("%s: of %d examples, %s, and are skipped", source.path, counts.total(), reasons)


class EmptyDataset(Dataset):
    """Endless rows with an empty record, for an environment that generates its tasks."""

    def __init__(self) -> None:
        self.sizes, self.fingerprint = [2**40], "from an environment"
        self.max_example_tokens, self.token_count = 1, 2**40

    def get_batch(self, indices: Sequence[int]) -> Batch:
        return replace(Batch.from_rows([0] for _ in indices), records=[{}] * len(indices))

    def iterate_epochs(self, batch_size: int, *args: Any, **kwargs: Any) -> Iterator[Batch]:
        return itertools.repeat(self.get_batch(range(batch_size)))
