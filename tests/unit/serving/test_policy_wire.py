"""The validation of a policy's calls."""

import json
import re

import pytest

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.serving.policy_service import GenerateTextRequest, ScoreRequest, UpdateRequest
from nemo_like_aligner.serving.policy_wire import CallReader
from nemo_like_aligner.serving.wire import RequestReader

SEED, VOCAB_SIZE, CONTEXT_LENGTH = 7, 301, 16
SCORE = {"call": "score", "contexts": [[1, 2]], "candidates": [[[3], [4, 5]]]}
GENERATE = {"call": "generate", "contexts": [[1, 2]]}
UPDATE = SCORE | {"call": "update", "actions": [1], "advantages": [2], "old_logprobs": [-1]}
INVALID_CALLS = {
    "`call` must be one of score, generate, update, save, not ['score']": SCORE | {"call": ["score"]},
    "the argument `candidates` is required": GENERATE | {"call": "score"},
    "unknown argument `do_sample`; expected one of contexts, ": GENERATE | {"do_sample": True},
    "text that is valid Unicode": GENERATE | {"contexts": ["\ud800"]},
    "`contexts` must have at least 1 item, not []": GENERATE | {"contexts": []},
    "`contexts` must have at most 65536 items, not ['a', 'a', ": GENERATE | {"contexts": ["a"] * 65537},
    "`contexts[1]` must be text, chat messages or a non-empty list": GENERATE | {"contexts": ["a", 5]},
    "token ids, not [{'role': 'user'}]": GENERATE | {"contexts": [[{"role": "user"}]]},
    "token ids, not [1, True]": GENERATE | {"contexts": [[1, True]]},
    "token ids, not [-1, -1, ": GENERATE | {"contexts": [[-1] * 10**5]},
    "`contexts[0]` must have token ids below 301, not [301]": GENERATE | {"contexts": [[VOCAB_SIZE]]},
    "has 17 tokens; expected at most model.encoder_seq_length=16": GENERATE | {"contexts": [[1] * CONTEXT_LENGTH]},
    "`top_k` must be a valid integer, not 1.0": GENERATE | {"top_k": 1.0},
    "`top_p` must be less than or equal to 1, not 2": GENERATE | {"top_p": 2},
    "`temperature` must be greater than or equal to 0.000001, not 0": GENERATE | {"temperature": 0},
    "`greedy` must be a valid boolean, not 1": GENERATE | {"greedy": 1},
    "`seed` must be less than 9223372036854775808": GENERATE | {"seed": 2**63},
    "`stop[0]` must have at least 1 character, not ''": GENERATE | {"stop": ""},
    "`min_new_tokens` must be at most max_new_tokens=32, not 33": GENERATE | {"min_new_tokens": 33},
    "has 65537 samples; expected at most 65536": GENERATE | {"num_samples": 65537},
    "`candidates` must have one entry for each of the 1 contexts": SCORE | {"candidates": [["a"], ["b"]]},
    "`candidates[0]` must be a valid list, not 'a'": SCORE | {"candidates": ["a"]},
    "`candidates[0][1]` must have at least 1 token, not ''": SCORE | {"candidates": [["a", ""]]},
    "`actions[0]` must be less than the candidate count, 2, not 2": UPDATE | {"actions": [2]},
    "`advantages[0]` must be a finite number, not nan": UPDATE | {"advantages": [float("nan")]},
    "`old_logprobs[0]` must be less than or equal to 0.001, not 1": UPDATE | {"old_logprobs": [1]},
    "with its candidates has 34 tokens; expected at most 32": UPDATE | {"candidates": [[[3] * 8] * 4]},
    "pass normalize=False": UPDATE | {"candidates": [[[3]]], "actions": [0]},
    "`path` must be below inference.save_dir=": {"call": "save", "path": "../other"},
    "`path` must have no NUL character": {"call": "save", "path": "a\0"},
}


@pytest.fixture(scope="module")
def tokenizer(policy):
    return Tokenizer(open_checkpoint(str(policy)))


@pytest.fixture
def read_call(tokenizer, tmp_path):
    reader = CallReader(RequestReader(tokenizer, VOCAB_SIZE, CONTEXT_LENGTH), SEED, tmp_path)
    return lambda call: reader.read(json.dumps(call).encode())[1]


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_an_error_names_the_argument_its_value_and_the_requirement(message, read_call):
    with pytest.raises(UserError, match=re.escape(message)) as error:
        read_call(INVALID_CALLS[message])
    assert len(str(error.value)) < 300


def test_generate_has_defaults_and_only_valid_unseeded_calls_advance_the_seed(read_call):
    sampling = {"max_new_tokens": 32, "min_new_tokens": 1, "greedy": False, "temperature": 1.0, "top_k": 0}
    sampling |= {"top_p": 1.0, "repetition_penalty": 1.0}
    assert read_call(GENERATE) == GenerateTextRequest([[1, 2]], 1, (SEED, 1), (), tuple(sampling.items()))
    with pytest.raises(UserError):
        read_call(GENERATE | {"contexts": [[VOCAB_SIZE]]})
    assert read_call(GENERATE | {"seed": 0}).seed == (0,)
    request = read_call(GENERATE | {"stop": "end"})
    assert request.seed == (SEED, 2) and request.stop == ("end",)


def test_update_has_defaults_and_converts_integers_to_floats(read_call):
    request = read_call(UPDATE)
    assert request == UpdateRequest([ScoreRequest([1, 2], [[3], [4, 5]])], [1], [2], [-1], True, 0.2, 0, 1, None)
    assert type(request.advantages[0]) is type(request.old_logprobs[0]) is float
