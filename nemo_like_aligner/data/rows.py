"""The rows of an example: tokenizing them, and collating them into a Batch."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from nemo_like_aligner.common import Span
from nemo_like_aligner.core import Batch
from nemo_like_aligner.data.sources import Record
from nemo_like_aligner.data.tokenizer import Tokenizer

MAX_CHARACTERS_PER_TOKEN = 256  # a text with more than this times max_tokens is too long, and is not tokenized
type Array = np.ndarray


@dataclass
class Row:
    text: str | None = None  # None after tokenization
    loss_spans: list[Span] | None = None  # of characters, or of tokens after tokenization; None: no per-token loss
    add_bos: bool = False
    add_eos: bool = False  # the EOS is trained if the end of the text is
    values: dict[str, Any] = field(default_factory=dict)  # become the batch's per-row columns
    record: Record | None = None
    top_k_columns: dict[str, Array] = field(default_factory=dict)  # [trained tokens, K]; not put in the batch
    tokens: Array = field(default_factory=lambda: np.empty(0, np.int32))


Example = list[Row]  # rows that are never separated: a prompt, a pair, or a prompt's responses


def tokenize_rows(rows: Sequence[Row], tokenizer: Tokenizer, max_tokens: int) -> None:
    """Encodes each full text at once, as inference does. A token is trained if any of its characters is."""
    rows = [row for row in rows if row.text is not None and len(row.text) <= MAX_CHARACTERS_PER_TOKEN * max_tokens]
    texts, has_spans = [row.text or "" for row in rows], any(row.loss_spans for row in rows)
    encoded = tokenizer.encode_without_special_tokens(texts, with_offsets=has_spans)
    for row, text, (tokens, offsets) in zip(rows, texts, encoded, strict=True):
        prefix, suffix = tokenizer.get_special_tokens(tokens, add_bos=row.add_bos, add_eos=row.add_eos)
        row.tokens, spans = np.array(prefix + tokens + suffix, np.int32), []
        for start, end in row.loss_spans or []:
            first = len(prefix) + bisect_right(offsets, start, key=lambda x: x[1]) if start else 0
            # Some tokenizers report whitespace as an empty span at its end.
            last = len(prefix) + bisect_left(offsets, end, key=lambda x: min(x[0], x[1] - 1)) if start < end else first
            spans.append((max(first, len(prefix), 1), len(row.tokens) if end >= len(text) else last))
        row.text, row.loss_spans = None, None if row.loss_spans is None else [(a, b) for a, b in spans if a < b]


def count_computed_tokens(example: Example) -> int:
    """Excludes the prefix that each row shares with the previous row."""
    token_count = len(example[0].tokens)
    for previous, row in pairwise(x.tokens for x in example):
        token_count += len(row) - int(np.append(previous[: len(row)] == row[: len(previous)], False).argmin())
    return token_count


def collate_examples(examples: Sequence[Example]) -> Batch:
    rows = [row for example in examples for row in example]
    batch = Batch.from_rows(torch.from_numpy(row.tokens) for row in rows)
    if rows[0].loss_spans is not None:
        loss_mask = torch.zeros(len(batch.tokens), dtype=torch.bool)
        for row, offset in zip(rows, batch.starts.tolist(), strict=True):
            for start, end in row.loss_spans or []:
                loss_mask[offset + start : offset + end] = True
        batch = batch.with_token_columns(loss_mask=loss_mask)
    columns = {name: torch.tensor([row.values[name] for row in rows]) for name in rows[0].values}
    groups = torch.repeat_interleave(torch.tensor([len(example) for example in examples]))
    return replace(batch, records=[row.record for row in rows if row.record]).with_row_columns(**columns, group=groups)


def format_example(example: Example, tokenizer: Tokenizer, width: int = 1500) -> str:
    """One line for each row, with the trained tokens between ⟦ and ⟧."""
    lines = []
    for row in example:
        boundaries = [0, *(index for span in row.loss_spans or [] for index in span), len(row.tokens)]
        prefixes = [tokenizer.decode(row.tokens[:index].tolist()) for index in boundaries]
        segments = [current[len(previous) :] for previous, current in pairwise(prefixes)]
        text = "".join(f"⟦{segment}⟧" if index % 2 else segment for index, segment in enumerate(segments))
        text = "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)
        lines.append(text if len(text) <= width else f"{text[: width // 2]} […] {text[-width // 2 :]}")
    return "\n".join(f"  {line}" for line in lines)
