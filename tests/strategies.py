"""Hypothesis strategies that several test files share."""

from hypothesis import strategies as st

# With three token ids, rows often share a prefix.
ROWS = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=14)
