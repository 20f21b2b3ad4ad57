"""Seeded property tests of micro-batch planning."""

from os.path import commonprefix

import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.engine.packing import PackBudget, build_pack, get_common_prefix_length, plan_micro_batches
from tests.strategies import ROWS

PLAN_INPUTS = ROWS, st.integers(1, 3), st.integers(1, 4), st.integers(1, 40), st.none() | st.integers(1, 3)


def create_groups(rows, group_size):
    return Batch.from_rows(rows).with_row_columns(group=torch.arange(len(rows)) // group_size).get_groups()


@given(*PLAN_INPUTS, st.booleans())
def test_packs_hold_every_row_once_and_split_no_group(rows, group_size, rank_count, max_tokens, max_groups, equalize):
    groups, budget = create_groups(rows, group_size), PackBudget(max_tokens, 0, 0.1)
    plans = plan_micro_batches(rows, groups, rank_count, budget, max_groups, equalize=equalize)
    packs = [build_pack(rows, row_indices) for plan in plans for row_indices in plan]
    assert sorted(row for pack in packs for row in pack.rows) == list(range(len(rows)))
    for pack in packs:
        members = list(dict.fromkeys(row // group_size for row in pack.rows))
        assert pack.rows == [row for group in members for row in groups[group]]
        assert len(members) == 1 or (len(pack.tokens) <= max_tokens and len(members) <= (max_groups or len(rows)))
        prefixes = {}
        for row, indices in zip(pack.rows, pack.token_indices, strict=True):
            for position, index in enumerate(indices):
                assert (pack.tokens[index], pack.positions[index]) == (rows[row][position], position)
                assert prefixes.setdefault(index, rows[row][:position]) == rows[row][:position]


@given(*PLAN_INPUTS)
def test_equalizing_only_splits_packs_and_appends_empty_ones(rows, group_size, rank_count, max_tokens, max_groups):
    args = rows, create_groups(rows, group_size), rank_count, PackBudget(max_tokens), max_groups
    default, equalized = plan_micro_batches(*args), plan_micro_batches(*args, equalize=True)
    assert default == plan_micro_batches(*args) and all(pack for plan in default for pack in plan)
    assert [len(plan) for plan in equalized] == [max(map(len, default))] * rank_count
    for before, after in zip(default, equalized, strict=True):
        assert [row for pack in after for row in pack] == [row for pack in before for row in pack]
        assert all(any(set(pack) <= set(x) for x in before) for pack in after if pack)
        if [] in after:
            assert all(len(pack) <= group_size for pack in after) and not any(after[after.index([]) :])


@given(ROWS)
def test_the_common_prefix_length_equals_that_of_the_standard_library(rows):
    assert get_common_prefix_length(rows[0], rows[-1]) == len(commonprefix([rows[0], rows[-1]]))


def test_a_long_prompt_is_computed_once_for_its_samples_if_the_budget_allows():
    def get_pack_sizes(prefix_tokens):
        (plan,) = plan_micro_batches(rows, create_groups(rows, 1), 1, PackBudget(40, prefix_tokens), None)
        return [len(build_pack(rows, row_indices).tokens) for row_indices in plan]

    rows = [[1] * 100 + [sample] * 4 for sample in range(2, 10)]
    assert get_pack_sizes(0) == [104] * 8 and get_pack_sizes(100) == [132]
