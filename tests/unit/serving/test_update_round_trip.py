import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.serving.wire import RequestReader, write_update
from tests.strategies import ROWS


@given(ROWS, st.randoms())
def test_an_update_is_unchanged_by_encoding_and_decoding(rows, random):
    batch = Batch.from_rows(rows)
    mask = torch.tensor([random.random() < 0.6 for _ in batch.tokens]) | (batch.positions == 1)
    batch = batch.with_token_columns(loss_mask=mask & (batch.positions > 0))
    values = torch.arange(float(batch.loss_mask.sum()))
    batch = batch.with_trained_columns(returns=values, old_values=-values)
    decoded = RequestReader(None, vocab_size=3, context_length=12).read_update(write_update(batch))
    assert decoded.get_trained("returns").tolist() == (-decoded.get_trained("old_values")).tolist() == values.tolist()
    assert decoded.tokens[decoded.logits_mask].tolist() == batch.tokens[batch.logits_mask].tolist()
    assert decoded.positions[decoded.loss_mask].tolist() == batch.positions[batch.loss_mask].tolist()
