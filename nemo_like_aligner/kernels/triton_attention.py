"""Paged attention as Triton kernels. They read the cache's address from a tensor, so a CUDA graph can outlive it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from nemo_like_aligner.kernels.kv_cache import PAGE_TOKENS

TARGET_PROGRAM_COUNT = 512  # a few for each multiprocessor of a large GPU
MAX_SPLITS = 16
NO_WINDOW = 2**30
MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts


@dataclass(frozen=True)
class TritonAttention:
    """Equivalent to `PagedAttention`. A sequence of length 0 is padding: it stores nothing, and its output is zero."""

    cache_pointer: Tensor
    first_layer: int
    lengths: Tensor
    table: Tensor

    def __call__(self, layer: int, window: int | None, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        batch_size, group_count, head_count, size = queries.shape
        # A small batch would leave most of the GPU idle, so a sequence's pages are split between programs.
        target_split_count = triton.cdiv(TARGET_PROGRAM_COUNT, batch_size * group_count)
        split_count = min(MAX_SPLITS, triton.next_power_of_2(target_split_count))
        paging = self.cache_pointer, layer - self.first_layer, self.lengths, self.table, self.table.stride(0)
        padded_heads, padded_size = (max(MIN_DOT_SIZE, triton.next_power_of_2(x)) for x in (head_count, size))
        sizes = {"G": group_count, "D": size, "PADDED_D": padded_size, "PAGE": PAGE_TOKENS}
        _store_kv[batch_size, group_count](*paging, keys, *keys.stride(), values, *values.stride(), **sizes)

        # For each split: the attention output, then the logsumexp of its scores.
        partials = queries.new_empty(batch_size, group_count, head_count, split_count, size + 1, dtype=torch.float32)
        args = *paging, queries, *queries.stride(), partials, window or NO_WINDOW, size**-0.5
        split_sizes = sizes | {"R": head_count, "PADDED_R": padded_heads, "SPLITS": split_count}
        _attend_split[batch_size, group_count, split_count](*args, **split_sizes)
        output, grid = queries.new_empty(queries.shape), (batch_size * group_count * head_count,)
        _merge_splits[grid](partials, output, D=size, PADDED_D=padded_size, SPLITS=split_count)
        return output


@triton.jit
def _locate_pages(cache_pointer: T, layer: T, like: T, group: T, G: tl.constexpr, AREA: tl.constexpr) -> tuple[T, T]:
    """Returns the addresses of one KV group's keys and values in a layer's first page."""
    start = tl.load(cache_pointer).to(tl.pointer_type(like.dtype.element_ty))
    half = tl.load(cache_pointer + 1) * G * AREA
    keys = tl.multiple_of(start, 16) + 2 * layer * half + group * AREA  # alignment allows wide loads
    return keys, keys + half


@triton.jit(do_not_specialize=["layer"])
def _store_kv(
    cache_pointer: T, layer: T, lengths: T, table: T, table_stride: T,
    keys: T, k_row: T, k_group: T, k_dim: T, values: T, v_row: T, v_group: T, v_dim: T,
    G: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    row, group, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED_D)
    last = tl.load(lengths + row) - 1
    if last >= 0:
        key_pages, value_pages = _locate_pages(cache_pointer, layer, keys, group, G, PAGE * D)
        page = tl.load(table + row * table_stride + last // PAGE) * G * PAGE * D
        key = tl.load(keys + row * k_row + group * k_group + dims * k_dim, dims < D)
        value = tl.load(values + row * v_row + group * v_group + dims * v_dim, dims < D)
        tl.store(key_pages + page + dims * PAGE + last % PAGE, key, dims < D)
        tl.store(value_pages + page + last % PAGE * D + dims, value, dims < D)


@triton.jit(do_not_specialize=["layer", "window"])
def _attend_split(
    cache_pointer: T, layer: T, lengths: T, table: T, table_stride: T,
    queries: T, q_row: T, q_group: T, q_head: T, q_dim: T, partials: T, window: T, scale: T,
    G: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr, PAGE: tl.constexpr,
    R: tl.constexpr, PADDED_R: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, group, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    heads, dims, offsets = tl.arange(0, PADDED_R), tl.arange(0, PADDED_D), tl.arange(0, PAGE)
    in_bounds = (heads < R)[:, None] & (dims < D)[None, :]
    query_start = queries + row * q_row + group * q_group
    query = tl.load(query_start + heads[:, None] * q_head + dims[None, :] * q_dim, in_bounds, 0.0)
    key_pages, value_pages = _locate_pages(cache_pointer, layer, queries, group, G, PAGE * D)
    length = tl.load(lengths + row).to(tl.int32)
    first = tl.maximum(length - window, 0)

    # Online softmax. Every page of the loop has a visible key, so the maximum is finite after the first.
    maximum = tl.full([PADDED_R], -1e30, tl.float32)
    total, output = tl.zeros([PADDED_R], tl.float32), tl.zeros([PADDED_R, PADDED_D], tl.float32)
    for column in range(first // PAGE + split, (length + PAGE - 1) // PAGE, SPLITS):
        page = tl.load(table + row * table_stride + column) * G * PAGE * D
        key = tl.load(key_pages + page + dims[:, None] * PAGE + offsets[None, :], (dims < D)[:, None], 0.0)
        value = tl.load(value_pages + page + offsets[:, None] * D + dims[None, :], (dims < D)[None, :], 0.0)
        positions = column * PAGE + offsets
        scores = tl.dot(query, key, input_precision="ieee") * scale
        scores = tl.where(((positions >= first) & (positions < length))[None, :], scores, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        output = output * rescale[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        maximum, total = new_maximum, total * rescale + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # a split may have had no page
    partial_rows = partials + (((row * G + group) * R + heads) * SPLITS + split) * (D + 1)
    tl.store(partial_rows[:, None] + dims[None, :], output / total[:, None], in_bounds)
    tl.store(partial_rows + D, maximum + tl.log(total), heads < R)


@triton.jit
def _merge_splits(partials: T, output: T, D: tl.constexpr, PADDED_D: tl.constexpr, SPLITS: tl.constexpr) -> None:
    head, dims = tl.program_id(0), tl.arange(0, PADDED_D)
    partial_rows = partials + (head * SPLITS + tl.arange(0, SPLITS)) * (D + 1)
    log_totals = tl.load(partial_rows + D)
    weights = tl.exp(log_totals - tl.max(log_totals, 0))
    weighted = tl.load(partial_rows[:, None] + dims[None, :], (dims < D)[None, :], 0.0) * weights[:, None]
    result = tl.sum(weighted, 0) / tl.sum(weights, 0)
    tl.store(output + head * D + dims, result.to(output.dtype.element_ty), dims < D)
