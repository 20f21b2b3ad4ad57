"""Attention as matmuls over tiles of queries. In bf16 on a CPU, PyTorch's fused kernel is slower."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_like_aligner.core import copy_to_device

PackedRow = tuple[list[int], int]  # the index of each token's key, and the number of trailing tokens that are queries
TILE_COST, KEY_COST = 4000, 16  # the CPU overhead of a tile and of gathering a key, in query-key pairs
MAX_MERGED_QUERIES = 128
MAX_SAVED_KEYS = 384  # a tile with up to this many keys saves its attention weights for the backward pass


class TiledAttention:
    """All layers with the same window share the tiles."""

    def __init__(self, rows: Sequence[PackedRow], tile_query_count: int) -> None:
        self._rows, self._tile_query_count = rows, tile_query_count
        self._tiles: dict[int | None, list[Tile]] = {}

    def __call__(self, layer: int, window: int | None, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if window not in self._tiles:
            self._tiles[window] = [x.build(window, queries) for x in _plan_tiles(self._rows, self._tile_query_count)]
        return _Attention.apply(queries, keys, values, self._tiles[window])


@dataclass(frozen=True)
class Tile:
    query_count: int  # its queries follow those of the previous tile
    key_indices: slice | Tensor
    mask: Tensor  # [queries, 1, the last keys] -inf for keys of another row, after the query, or before its window

    def gather(self, keys: Tensor) -> Tensor:
        indices = self.key_indices
        return keys[:, indices] if isinstance(indices, slice) else keys.index_select(1, indices)

    def scatter_add(self, total: Tensor, gradient: Tensor) -> None:
        if isinstance(self.key_indices, slice):
            total[self.key_indices].add_(gradient.transpose(0, 1))
        else:
            total.index_add_(0, self.key_indices, gradient.transpose(0, 1).to(total.dtype))

    def compute_weights(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[G, queries * R, d], [G, keys, d] -> [G, queries * R, keys]: a group's heads are folded into the queries."""
        scores = torch.bmm(queries, keys.mT)
        scores.unflatten(1, (self.query_count, -1))[..., -self.mask.shape[-1] :].add_(self.mask)
        return torch.softmax(scores, -1, out=scores)


class _TileBuilder:
    """Adjacent queries of one or more rows. A key that the rows share is stored once."""

    def __init__(self, key_indices: list[int], query_count: int) -> None:
        self.rows, self.query_count = [(key_indices, query_count)], query_count
        self.keys = dict(zip(key_indices, range(len(key_indices)), strict=True))  # index -> position in its row

    def try_merge(self, other: "_TileBuilder", max_queries: int) -> bool:
        """Adds the rows of `other` if one tile is cheaper than two."""
        keys, query_count = self.keys | other.keys, self.query_count + other.query_count
        separate_cost = sum(_estimate_cost(x.query_count, len(x.keys)) for x in (self, other))
        if query_count > max_queries or _estimate_cost(query_count, len(keys)) > separate_cost:
            return False
        self.rows, self.keys, self.query_count = self.rows + other.rows, keys, query_count
        return True

    def build(self, window: int | None, queries: Tensor) -> Tile:
        indices, positions = (torch.tensor(list(x)) for x in (self.keys, self.keys.values()))
        row_masks = []
        for row, query_count in self.rows:
            last = torch.arange(len(row) - query_count, len(row)).unsqueeze(1)  # each query's last visible position
            in_row = torch.tensor(row)[positions.clamp(max=len(row) - 1)] == indices
            row_masks.append(in_row & (positions <= last) & (positions > last - (window or len(row))))
        visible = torch.cat(row_masks)
        used = visible.any(0)
        indices, visible = indices[used], visible[:, used]
        visible = visible[:, None, int(visible.all(0).cumprod(0)[:-1].sum()) :]  # keys visible to all need no mask
        mask = torch.zeros(visible.shape, dtype=queries.dtype).masked_fill_(~visible, -torch.inf)
        is_range = (indices.diff() == 1).all()
        keys = slice(int(indices[0]), int(indices[-1]) + 1) if is_range else copy_to_device(indices, queries.device)
        return Tile(self.query_count, keys, copy_to_device(mask, queries.device))


def _plan_tiles(rows: Sequence[PackedRow], max_queries: int) -> Iterator[_TileBuilder]:
    """Splits a long row, so that a tile skips most masked keys, and merges adjacent short rows."""
    current = None
    for key_indices, query_count in rows:
        tile_count, prefix_length = -(-query_count // max_queries), len(key_indices) - query_count
        for index in range(tile_count):
            start, end = (prefix_length + query_count * x // tile_count for x in (index, index + 1))
            builder = _TileBuilder(key_indices[:end], end - start)
            if current is None or not current.try_merge(builder, min(max_queries, MAX_MERGED_QUERIES)):
                yield from [current] if current else []
                current = builder
    yield from [current] if current else []


class _Attention(torch.autograd.Function):
    """[P, G, R, d], [K, G, d], [K, G, d] -> [P, G, R, d]. The backward pass recomputes the weights of large tiles."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, tiles: list[Tile]) -> Tensor:
        output, scale = queries.new_empty(queries.shape), queries.shape[-1] ** -0.5
        queries, keys, values = (x.transpose(0, 1).contiguous() for x in (queries, keys * scale, values))
        saved_weights = []
        for tile, q, out in zip(tiles, *_split_by_tile(tiles, queries, output.transpose(0, 1)), strict=True):
            weights = tile.compute_weights(q.flatten(1, 2), tile.gather(keys))
            out.copy_(torch.bmm(weights, tile.gather(values)).view(out.shape))
            saved_weights.append(weights if any(ctx.needs_input_grad) and weights.shape[-1] <= MAX_SAVED_KEYS else None)
        ctx.save_for_backward(queries, keys, values, *saved_weights)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (queries, keys, values, *saved_weights), tiles = ctx.saved_tensors, ctx.tiles
        grad_queries = grad_output.new_empty(grad_output.shape)
        grad_keys, grad_values = keys.new_zeros(2, *keys.transpose(0, 1).shape, dtype=torch.float32)
        chunks = _split_by_tile(tiles, queries, grad_output.transpose(0, 1), grad_queries.transpose(0, 1))
        for tile, saved, q, grad_out, grad_q in zip(tiles, saved_weights, *chunks, strict=True):
            q, grad_out, k = q.flatten(1, 2), grad_out.flatten(1, 2), tile.gather(keys)
            weights = tile.compute_weights(q, k) if saved is None else saved
            grad_scores = torch.bmm(grad_out, tile.gather(values).mT)  # of the weights, until the next line
            torch._softmax_backward_data(grad_scores, weights, -1, weights.dtype, grad_input=grad_scores)
            grad_q.copy_(torch.bmm(grad_scores, k).view(grad_q.shape))
            tile.scatter_add(grad_keys, torch.bmm(grad_scores.mT, q))
            tile.scatter_add(grad_values, torch.bmm(weights.mT, grad_out))
        return grad_queries, grad_keys.mul_(ctx.scale).to(keys.dtype), grad_values.to(values.dtype), None


def _split_by_tile(tiles: list[Tile], *tensors: Tensor) -> list[Sequence[Tensor]]:
    return [x.split([tile.query_count for tile in tiles], dim=1) for x in tensors]


def _estimate_cost(query_count: int, key_count: int) -> int:
    return TILE_COST + (query_count + KEY_COST) * key_count
