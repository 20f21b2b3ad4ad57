"""The paged KV cache, and decode attention in portable PyTorch, which reads its pages in place."""

import torch
from torch import Tensor

PAGE_TOKENS = 32
SlotIndex = tuple[Tensor, Tensor]  # pages, and offsets in them


def count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_TOKENS)


class KVCache:
    """A page's keys are stored transposed, so that both matmuls of attention are weighted sums of rows."""

    def __init__(self, buffer: Tensor, layers: range, group_count: int, head_size: int) -> None:
        """`buffer` is flat, holds a multiple of the page size, and may be uninitialized."""
        self.device, self._zeroed_page_count = buffer.device, 0
        self.storage = buffer.view(len(layers), 2, -1, group_count, PAGE_TOKENS * head_size)
        self.keys = dict(zip(layers, self.storage[:, 0].unflatten(3, (head_size, PAGE_TOKENS)), strict=True))
        self.values = dict(zip(layers, self.storage[:, 1].unflatten(3, (PAGE_TOKENS, head_size)), strict=True))
        # For the kernels in a CUDA graph, which outlives the cache.
        self.pointer = torch.tensor([self.storage.data_ptr(), self.storage.shape[2]], device=self.device)

    def zero_pages(self, page_count: int) -> None:
        """An unused slot has weight 0, which does not cancel a NaN. On a CPU, untouched pages take no memory."""
        if page_count > self._zeroed_page_count:
            self.storage[:, :, self._zeroed_page_count : page_count] = 0
            self._zeroed_page_count = page_count

    def index_slots(self, slots: list[int] | Tensor) -> SlotIndex:
        slots = torch.as_tensor(slots, dtype=torch.long, device=self.device)
        return slots // PAGE_TOKENS, slots % PAGE_TOKENS

    def write(self, layer: int, index: SlotIndex, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` are [n, G, d]."""
        self.keys[layer][index[0], :, :, index[1]] = keys
        self.values[layer][index[0], :, index[1]] = values

    def read(self, layer: int, index: SlotIndex) -> tuple[Tensor, Tensor]:
        return self.keys[layer][index[0], :, :, index[1]], self.values[layer][index[0], :, index[1]]


class PagedAttention:
    def __init__(self, cache: KVCache, lengths: Tensor, table: Tensor) -> None:
        """`lengths` [B] include the new token, which a call also stores. `table` [B, W] has each sequence's pages."""
        self._cache, self._table, last = cache, table, lengths.unsqueeze(1) - 1
        self._slots = table.gather(1, last // PAGE_TOKENS)[:, 0], last[:, 0] % PAGE_TOKENS
        self._distances = last - torch.arange(table.shape[1] * PAGE_TOKENS, device=table.device)
        self._bags: dict[int | None, _EmbeddingBags] = {}  # by window

    def __call__(self, layer: int, window: int | None, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self._cache.write(layer, self._slots, keys, values)
        if window not in self._bags:
            attention_mask = (self._distances >= 0) & (self._distances < (window or self._distances.shape[1]))
            self._bags[window] = _EmbeddingBags(self._table, attention_mask, queries)
        return self._bags[window].compute_attention(queries, self._cache.keys[layer], self._cache.values[layer])


class _EmbeddingBags:
    """`embedding_bag` computes weighted sums of a table's rows, which is a paged matmul in one call.

    A (query head, page) pair with no visible key is an empty bag, and costs nothing.
    """

    def __init__(self, table: Tensor, attention_mask: Tensor, queries: Tensor) -> None:
        batch_size, group_count, head_count, head_size = queries.shape
        self.bias = queries.new_zeros(attention_mask.shape).masked_fill_(~attention_mask, -torch.inf)[:, None]
        # [B, G * R, W]
        used = attention_mask.view(batch_size, 1, -1, PAGE_TOKENS).any(3).expand(-1, group_count * head_count, -1)
        self.pairs = used.flatten().nonzero()[:, 0]
        self.heads, columns = self.pairs // table.shape[1], self.pairs % table.shape[1]
        pages = table[self.heads // (group_count * head_count), columns] * group_count
        pages += self.heads // head_count % group_count

        def create_bags(row_count: int, page_counts: Tensor) -> tuple[Tensor, Tensor]:
            indices = pages.unsqueeze(1) * row_count + torch.arange(row_count, device=table.device)
            return indices.flatten(), (page_counts.cumsum(0) - page_counts) * row_count

        self.key_bags = create_bags(head_size, used.flatten().long())
        self.value_bags = create_bags(PAGE_TOKENS, used.sum(2).flatten())

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        head_size = queries.shape[-1]
        scores = _sum_rows(keys, self.key_bags, queries.reshape(-1, head_size).index_select(0, self.heads))
        weights = self.bias.add(scores.view(len(queries), -1, self.bias.shape[2]), alpha=head_size**-0.5).softmax(2)
        weights = weights.view(scores.shape).index_select(0, self.pairs)
        return _sum_rows(values, self.value_bags, weights).view_as(queries)


def _sum_rows(pages: Tensor, bags: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
    return torch.embedding_bag(pages.view(-1, pages.shape[-1]), *bags, False, 0, False, weights.view(-1))[0]
