from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.inference import StopCriteria
from nemo_like_aligner.data.tokenizer import Tokenizer


def test_a_stop_string_may_end_inside_a_token_or_span_the_bytes_of_a_character(policy):
    tokenizer = Tokenizer(open_checkpoint(str(policy)))
    for stop, text in [("t qui", "cat quickly"), ("é✓", "the é✓")]:
        stops, row = StopCriteria(tokenizer, [stop]), tokenizer.encode([text])[0]
        assert [stops.is_met(row[:n]) for n in range(1, len(row) + 1)] == [False] * (len(row) - 1) + [True]
