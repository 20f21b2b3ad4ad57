"""Attention over a pack, against the formula for each row."""

import itertools
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from nemo_like_aligner.engine.packing import build_pack
from nemo_like_aligner.kernels import cuda, tiled_attention
from tests.reference import compute_reference_attention
from tests.strategies import ROWS


def pack_rows(rows):
    pack = build_pack(rows, list(range(len(rows))))
    return pack, [row for row in zip(pack.token_indices, pack.suffix_lengths, strict=True) if row[1]]


@given(ROWS, st.none() | st.integers(1, 5), st.sampled_from([3, 128]), st.sampled_from([0, 384]))
def test_tiled_attention_and_its_gradient_equal_those_of_each_row(rows, window, tile_query_count, max_saved_keys):
    table = torch.randn(3, 12, 2, 4, 8, generator=torch.manual_seed(0), requires_grad=True)  # by token and position
    pack, packed_rows = pack_rows(rows)
    heads, attention = table[pack.tokens, pack.positions], tiled_attention.TiledAttention(packed_rows, tile_query_count)
    with patch.object(tiled_attention, "MAX_SAVED_KEYS", max_saved_keys):
        output = attention(0, window, heads[:, :, :2], heads[:, :, 2], heads[:, :, 3])
    actual = torch.cat([output[indices] for indices in pack.token_indices])
    expected = torch.cat([compute_reference_attention(table[row, range(len(row))], window) for row in rows])
    assert_close(*([x, *torch.autograd.grad(x.sin().sum(), table)] for x in (actual, expected)), atol=1e-4, rtol=1e-4)


def emulate_varlen(queries, keys, values, query_starts, key_starts, max_queries, max_keys, *, window_size, **_):
    """`varlen_attn` as PyTorch documents it, with FlashAttention's alignment of the last query and the last key."""
    assert (query_starts.diff().max(), key_starts.diff().max(), window_size[1]) == (max_queries, max_keys, 0)
    outputs = []
    for query_span, key_span in zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts), strict=True):
        q, k, v = queries[slice(*query_span)], keys[slice(*key_span)], values[slice(*key_span)]
        padded = torch.cat([q.new_zeros(len(k) - len(q), *q.shape[1:]), q]).unflatten(1, (keys.shape[1], -1))
        heads = torch.cat([padded, k[:, :, None], v[:, :, None]], 2)
        outputs.append(compute_reference_attention(heads, window_size[0] + 1)[-len(q) :].flatten(1, 2))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("rows", [[[1, 2, 3], [4, 5]], [[1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 5, 6, 7], [8]]])
def test_flash_attention_receives_each_row_with_its_shared_prefix(rows, window):
    pack, packed_rows = pack_rows(rows)
    heads = torch.randn(len(pack.tokens), 2, 5, 8, generator=torch.manual_seed(0))
    args = 0, window, heads[:, :, :3], *heads[:, :, 3:].unbind(2)
    with patch.object(cuda, "varlen_attn", emulate_varlen):
        actual = cuda.FlashAttention(packed_rows, heads.device)(*args)
    assert_close(actual, tiled_attention.TiledAttention(packed_rows, 128)(*args))
