from hypothesis import given

from nemo_like_aligner.algorithms.advantages import compute_gae
from nemo_like_aligner.core.batch import Batch
from tests.strategies import ROWS


@given(ROWS)
def test_undiscounted_returns_are_the_sums_of_future_rewards(rows):
    batch = Batch.from_rows(rows)
    _, returns = compute_gae(batch.tokens.float(), batch.positions.float(), batch.lengths, 1.0, 1.0)
    assert returns.tolist() == [sum(row[t:]) for row in rows for t in range(len(row))]
