"""Invalid files, skipped examples, epoch order and memory use."""

import gzip
import logging
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.data import formats
from nemo_like_aligner.data.dataset import Dataset, compute_epoch_order
from nemo_like_aligner.data.sources import Source
from nemo_like_aligner.data.tokenizer import Tokenizer
from tests.models import make_sentences, write_texts


@pytest.fixture(scope="module")
def tokenizer(policy):
    return Tokenizer(open_checkpoint(str(policy)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: not JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text"}]', "a.json, line 3: not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"question": "a"}', "line 2: the record has `question`. Expected: `messages`"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1: `completion` is missing, .*Expected: .*`prompt` and `completion`"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: `messages` must be a list of"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "bot", "content": ""}]}', "line 1: `messages` has the role 'bot'"),
        ("a.jsonl", b"3", "line 1: a record must be an object"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b"\n", "no records"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 9, mtime=0)[:-9], "cannot read .*a.jsonl.gz"),
        ("a.csv", b'input,output\n"a\nb",c\nd,e,f', "a.csv, line 4: 3 cells, but the header has 2"),
        ("a.csv", b'input,output\na,"b\n', "a.csv, line 2: not CSV"),
        ("a.parquet", b"PAR1", "a.parquet is truncated"),
        ("packed.npy", b"", "name the JSONL file"),
    ],
)
def test_invalid_files_are_rejected(name, content, message, tokenizer, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        Dataset([Source(str(tmp_path / name))], formats.SFTFormat(tokenizer=tokenizer), tokenizer, 99)


def test_a_pair_with_an_overlong_row_is_skipped_and_counted(tokenizer, tmp_path, caplog, monkeypatch):
    def load_pairs(texts):
        source = Source(str(write_texts(tmp_path / "a.jsonl", texts)))
        return Dataset([source], formats.RankingFormat(tokenizer=tokenizer), tokenizer, 3)

    monkeypatch.setattr(logging.getLogger("nemo_like_aligner"), "propagate", True)
    pairs = load_pairs(["1", "2", "3", "444", "5", "66", "7" * 10**6, "8"])
    assert [tokenizer.decode(row[1:].tolist()) for row in pairs.get_batch([1, 0]).get_rows()] == ["5", "66", "1", "2"]
    assert "of 4 examples, 2 are over 3 tokens" in caplog.text
    with pytest.raises(UserError, match=r"of 1 examples, 1 are over 3 tokens.*none is left"):
        load_pairs(["1", "444"])
    with pytest.raises(UserError, match="line 3: the last record is unpaired"):
        load_pairs(["1", "2", "3"])


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.01, 5)), min_size=1, max_size=4), st.integers(0, 5))
def test_an_epoch_samples_each_source_by_its_weight(sources, epoch):
    sizes, weights = zip(*sources, strict=True)
    order = compute_epoch_order(sizes, weights, [1], epoch)
    counts = np.bincount(np.searchsorted(np.cumsum(sizes), order, side="right"), minlength=len(sizes))
    assert len(order) == sum(sizes) and abs(counts - np.array(weights) / sum(weights) * sum(sizes)).max() <= 1


def test_examples_do_not_stay_in_memory(tokenizer, tmp_path):
    source = Source(str(write_texts(tmp_path / "a.jsonl", make_sentences(5000, 0))))
    tracemalloc.start()
    data = Dataset([source], formats.PromptFormat(tokenizer=tokenizer), tokenizer, 99)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(data) == 5000 and allocated_bytes < 100 * len(data)
