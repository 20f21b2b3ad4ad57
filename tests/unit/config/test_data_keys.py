"""The config keys that select the data."""

from collections import Counter

import pytest

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.data import formats
from nemo_like_aligner.data.dataset import Dataset
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.jobs.commands import get_commands
from tests.models import write_records, write_texts


@pytest.fixture(scope="module")
def tokenizer(policy):
    return Tokenizer(open_checkpoint(str(policy)))


@pytest.mark.parametrize("key", ["model.data.data_impl=mmap", "model.data.train_ds.packed_sequence=true"])
def test_prepared_data_is_rejected_with_a_hint_to_use_jsonl(key):
    with pytest.raises(UserError, match="name the original JSONL file"):
        get_commands()["train_gpt_sft"].load_config([key])


def test_sources_are_mixed_by_weight_with_separate_fields_and_max_samples(tokenizer, tmp_path):
    many = write_records(tmp_path / "many.jsonl", [{"q": f"a{n}"} for n in range(50)])
    few = write_texts(tmp_path / "few.jsonl", ["b0", "b1"])
    entries = f"[{{path: {many}, weight: 3, max_samples: 10, fields: {{prompt: q}}}}, 1, {few}]"
    config, _ = get_commands()["train_gpt_grpo"].load_config([f"model.data.data_prefix.train={entries}"])
    split = config.algorithm.data.create_splits(formats.PromptFormat(tokenizer=tokenizer))["train"]
    mixed = Dataset(split.sources, split.record_format, tokenizer, 9)
    batches = mixed.iterate_epochs(4, [0], 3)
    sampled = [[record["prompt"] for record in next(batches).records] for _ in range(30)]
    assert all(sum(text[0] == "b" for text in batch) == 1 for batch in sampled)
    counts = Counter(text for batch in sampled for text in batch)
    assert counts == {f"a{n}": 9 for n in range(10)} | {
        "b0": 15,
        "b1": 15,
    }
    assert [record["prompt"] for record in next(mixed.iterate_epochs(4, [0], 3, skip=7)).records] == sampled[7]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("[{path: a, weight: 0}]", r"train\.weight=0 is invalid: input should be greater than 0"),
        ("[{path: a, max_samples: 1.5}]", r"train\.max_samples=1\.5 is invalid"),
        ("[{path: a, wieght: 1}]", r"unknown key .*train\.wieght; expected one of path, weight"),
        ("[{weight: 1}]", r"train\.path=None is invalid: field required"),
        ("[2, a, b]", "a weight for every source, or for none"),
    ],
)
def test_an_invalid_source_names_its_key(entries, message):
    config, _ = get_commands()["train_gpt_dpo"].load_config([f"model.data.data_prefix.train={entries}"])
    with pytest.raises(UserError, match=message):
        config.algorithm.data.create_splits(None)


def test_numbers_that_the_resume_fingerprint_hashes_keep_their_type():
    config, _ = get_commands()["train_reward_model"].load_config(["model.data.data_prefix.train=[3, a, 0.5, b]"])
    weights = [source.weight for source in config.algorithm.data.create_splits(None)["train"].sources]
    assert repr((weights, config.algorithm.loss_mask_val)) == "([3, 0.5], -100)"
