"""The ragged batch that all packages exchange."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

type IntTensor = Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU tensor through pinned memory, so that the host does not wait for the GPU."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@dataclass(frozen=True)
class Batch:
    """B concatenated rows with T tokens in total. Only a micro-batch (see `to`) is ever on a GPU.

    Entry t of a per-token column describes token t: its log-prob, its advantage, the value of the state that it was
    sampled in. Two columns have a fixed meaning. `loss_mask` (per token) marks the N trained tokens, and is never set
    on a row's first token. Adjacent rows with the same `group` (per row) stay in one micro-batch, in order.
    """

    tokens: IntTensor  # [T]
    lengths: IntTensor  # [B]
    per_token: dict[str, Tensor] = field(default_factory=dict)
    per_row: dict[str, Tensor] = field(default_factory=dict)
    records: Sequence[dict[str, Any]] = ()  # optional: the source record of each row's prompt
    top_k_columns: dict[str, Tensor] = field(default_factory=dict)  # [N, K]; set only in a micro-batch
    fetch_top_k_columns: Callable[[Batch], dict[str, Tensor]] | None = None  # called on rank 0 with a micro-batch

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[int] | Tensor]) -> Batch:
        tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
        return cls(torch.cat(tensors), torch.tensor([len(row) for row in tensors]))

    @classmethod
    def concatenate(cls, batches: Sequence[Batch]) -> Batch:
        return cls(
            torch.cat([x.tokens for x in batches]),
            torch.cat([x.lengths for x in batches]),
            {name: torch.cat([x.per_token[name] for x in batches]) for name in batches[0].per_token},
            {name: torch.cat([x.per_row[name] for x in batches]) for name in batches[0].per_row},
            [record for x in batches for record in x.records],
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def to(self, device: torch.device) -> Batch:
        """Copies a CPU batch with its cached indices, whose computation on a GPU would synchronize the host."""
        if device.type == "cpu":
            return self

        def copy_all(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: copy_to_device(tensor, device) for name, tensor in tensors.items()}

        per_token, per_row = map(copy_all, (self.per_token, self.per_row))
        tokens, lengths = copy_to_device(self.tokens, device), copy_to_device(self.lengths, device)
        batch = Batch(tokens, lengths, per_token, per_row, self.records, copy_all(self.top_k_columns))
        cached = ("trained_indices", "trained_row_ids", "trained_lengths") if "loss_mask" in self.per_token else ()
        vars(batch).update(copy_all({name: getattr(self, name) for name in cached}), _group_sizes=self._group_sizes)
        return batch

    @cached_property
    def starts(self) -> Tensor:
        """[B] index of each row's first token."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def row_ids(self) -> Tensor:
        """[T] row of each token."""
        return torch.repeat_interleave(self.lengths, output_size=len(self.tokens))

    @cached_property
    def positions(self) -> Tensor:
        """[T] position of each token in its row."""
        return torch.arange(len(self.tokens), device=self.tokens.device) - self.starts[self.row_ids]

    @property
    def loss_mask(self) -> Tensor:
        return self.per_token["loss_mask"]

    @property
    def logits_mask(self) -> Tensor:
        """[T] positions whose output predicts a trained token: the only shift between outputs and targets."""
        return self.loss_mask.roll(-1)

    @cached_property
    def trained_indices(self) -> Tensor:
        """[N] index into [T] of each trained token."""
        return self.loss_mask.nonzero().squeeze(1)

    @cached_property
    def trained_row_ids(self) -> Tensor:
        """[N] row of each trained token."""
        return self.row_ids[self.trained_indices]

    @cached_property
    def trained_lengths(self) -> Tensor:
        """[B] number of trained tokens in each row."""
        return torch.bincount(self.trained_row_ids, minlength=len(self))

    @property
    def prompt_lengths(self) -> Tensor:
        """[B] number of tokens before each row's first trained token."""
        return self.lengths.scatter_reduce(0, self.trained_row_ids, self.positions[self.trained_indices], "amin")

    def sum_by_row(self, values: Tensor) -> Tensor:
        """[N] to [B]. On CUDA, index_add would add floats in a nondeterministic order."""
        if values.is_cuda and values.is_floating_point():
            return torch.segment_reduce(values, "sum", lengths=self.trained_lengths, unsafe=True)
        return values.new_zeros(len(self)).index_add(0, self.trained_row_ids, values)

    def expand_to_tokens(self, values: Tensor) -> Tensor:
        """[B] to [N]."""
        return values[self.trained_row_ids]

    def get_trained(self, column: str) -> Tensor:
        """[N] a per-token column at the trained tokens."""
        return self.per_token[column][self.trained_indices]

    def with_token_columns(self, **columns: Tensor) -> Batch:
        return replace(self, per_token={**self.per_token, **columns})

    def with_row_columns(self, **columns: Tensor) -> Batch:
        return replace(self, per_row={**self.per_row, **columns})

    def with_trained_columns(self, **columns: Tensor) -> Batch:
        """Adds [N] columns, which are zero at the other tokens."""
        dense = {name: x.new_zeros(len(self.tokens)).masked_scatter(self.loss_mask, x) for name, x in columns.items()}
        return self.with_token_columns(**dense)

    def get_rows(self) -> tuple[Tensor, ...]:
        return self.tokens.split(self.lengths.tolist())

    def get_prompts(self) -> list[Tensor]:
        return [row[:length] for row, length in zip(self.get_rows(), self.prompt_lengths.tolist(), strict=True)]

    def get_token_indices(self, rows: Sequence[int] | Tensor) -> Tensor:
        """Indices into [T] of the tokens of `rows`, in that row order."""
        rows = torch.as_tensor(rows, dtype=torch.long, device=self.tokens.device)
        lengths = self.lengths[rows]
        shifts = (self.starts[rows] - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        return torch.arange(len(shifts), device=self.tokens.device) + shifts

    def select(self, rows: Sequence[int] | Tensor) -> Batch:
        rows = torch.as_tensor(rows, dtype=torch.long, device=self.tokens.device)
        indices = self.get_token_indices(rows)
        return Batch(
            self.tokens[indices],
            self.lengths[rows],
            {name: column[indices] for name, column in self.per_token.items()},
            {name: column[rows] for name, column in self.per_row.items()},
            [self.records[row] for row in rows.tolist()] if self.records else (),
            fetch_top_k_columns=self.fetch_top_k_columns,
        )

    def filter_rows(self, row_mask: Tensor) -> Batch:
        return self.select(row_mask.nonzero().squeeze(1))

    def split(self, row_count: int) -> list[Batch]:
        """Consecutive batches of `row_count` rows; the last may be smaller."""
        return [self.select(rows) for rows in torch.arange(len(self)).split(row_count)]

    @cached_property
    def _group_sizes(self) -> list[int]:
        return self.per_row.get("group", torch.arange(len(self))).unique_consecutive(return_counts=True)[1].tolist()

    def get_groups(self) -> list[list[int]]:
        return [list(range(start, end)) for start, end in pairwise(accumulate(self._group_sizes, initial=0))]

    def get_last_positions(self, mask: Tensor) -> Tensor:
        """[B] each row's last position at which `mask` [T] is true, or -1."""
        return torch.full_like(self.lengths, -1).scatter_reduce(0, self.row_ids[mask], self.positions[mask], "amax")

    def pad_column(self, column: Tensor, width: int | None = None) -> Tensor:
        """[T] to [B, width], with zeros on the right."""
        table = column.new_zeros(len(self), width or int(self.lengths.max()))
        table[self.row_ids, self.positions] = column
        return table

    def unpad_column(self, table: Tensor) -> Tensor:
        """[B, width] to [T]."""
        return table[self.row_ids, self.positions]
