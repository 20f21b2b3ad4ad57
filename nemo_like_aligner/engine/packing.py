"""Partitions rows between data-parallel ranks, and packs them into micro-batches. Pure Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

Row = list[int]  # tokens
Group = list[int]  # indices of rows that must be in one micro-batch
Rows = Sequence[Row]
Groups = Sequence[Group]
Cached = Mapping[int, list[int]]  # by row: the (negative) indices of its leading tokens that are in the KV cache
NO_CACHE: Cached = {}


@dataclass(frozen=True)
class PackBudget:
    max_tokens: int
    prefix_tokens: int = 0  # allowed in addition, for a prefix that the rows share
    shared_token_cost: float = 0.0  # in tokens: each row that shares a token may hold a copy of its key and value


@dataclass
class Pack:
    """Concatenated rows. A prefix that a row shares with the previous row is stored and computed once."""

    rows: list[int] = field(default_factory=list)  # indices into the global batch
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    token_indices: list[list[int]] = field(default_factory=list)  # per row, into `tokens`; negative if cached
    suffix_lengths: list[int] = field(default_factory=list)  # per row: its tokens after the shared or cached prefix


def plan_micro_batches(
    rows: Rows, groups: Groups, rank_count: int, budget: PackBudget, max_groups: int | None, *, equalize: bool = False
) -> list[list[list[int]]]:
    """Returns the row indices of each micro-batch of each data-parallel rank.

    With `equalize`, all ranks get the same number: micro-batches are split, and then empty ones are appended.
    """
    plans = [split_by_budget(rows, x, budget, max_groups) for x in partition_groups(rows, groups, rank_count)]
    target_count = max(map(len, plans)) if equalize else 0
    for plan in plans:
        while len(plan) < target_count:
            largest = max(plan, key=len, default=[])
            if middle := len(largest) // 2:
                index = plan.index(largest)
                plan[index : index + 1] = largest[:middle], largest[middle:]
            else:
                plan.append([])
    return [[list(chain(*micro_batch)) for micro_batch in plan] for plan in plans]


def partition_groups(rows: Rows, groups: Groups, rank_count: int) -> list[list[Group]]:
    """Returns each rank's groups, balanced by token count and sorted so that common prefixes are adjacent."""
    partitions: list[list[Group]] = [[] for _ in range(rank_count)]
    offset, total = 0, sum(map(len, rows)) + 1
    for group in sorted(groups, key=lambda group: rows[group[0]]):
        token_count = sum(len(rows[row]) for row in group)
        partitions[(offset + token_count // 2) * rank_count // total].append(group)
        offset += token_count
    return partitions


def split_by_budget(
    rows: Rows, groups: Groups, budget: PackBudget, max_groups: int | None, cached: Cached = NO_CACHE
) -> list[list[Group]]:
    """Returns the groups of each pack, in order. A group that exceeds `budget` gets a separate pack."""

    def compute_cost(group: Group, overlaps: list[int]) -> float:
        reused = sum(max(overlap, len(cached.get(row, ()))) for row, overlap in zip(group, overlaps, strict=True))
        return sum(len(rows[row]) for row in group) - reused * (1 - budget.shared_token_cost)

    packs: list[list[Group]] = []
    cost = 0.0
    for group in groups:
        overlaps = _compute_overlaps(rows, group, packs[-1][-1][-1] if packs else None, cached)
        max_cost = budget.max_tokens + min(overlaps[0], budget.prefix_tokens)
        if not packs or cost + compute_cost(group, overlaps) > max_cost or len(packs[-1]) == max_groups:
            packs.append([])
            cost, overlaps[0] = 0.0, 0
        packs[-1].append(group)
        cost += compute_cost(group, overlaps)
    return packs


def build_pack(rows: Rows, row_indices: list[int], cached: Cached = NO_CACHE) -> Pack:
    pack = Pack(row_indices)
    for row, overlap in zip(row_indices, _compute_overlaps(rows, row_indices, None, cached), strict=True):
        prefix = max(pack.token_indices[-1][:overlap] if overlap else [], cached.get(row, []), key=len)
        suffix = rows[row][len(prefix) :]
        pack.token_indices.append(prefix + list(range(len(pack.tokens), len(pack.tokens) + len(suffix))))
        pack.suffix_lengths.append(len(suffix))
        pack.positions.extend(range(len(prefix), len(rows[row])))
        pack.tokens.extend(suffix)
    return pack


def _compute_overlaps(rows: Rows, indices: Group, previous: int | None, cached: Cached) -> list[int]:
    """Skips prefix sharing if the previous row has more cached tokens: their outputs would not be computed."""
    overlaps = []
    for row in indices:
        if previous is None or len(cached.get(previous, ())) > len(cached.get(row, ())):
            overlaps.append(0)
        else:
            overlaps.append(get_common_prefix_length(rows[row], rows[previous]))
        previous = row
    return overlaps


def get_common_prefix_length(first: Row, second: Row) -> int:
    """By bisection, so that tokens are compared in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
