__lazy_modules__ = ["torch", "tests.models"]  # xdist's controller imports this file, and needs neither

import atexit
import gc
import logging

import pytest
import torch
from hypothesis import settings

from tests.models import FAMILIES, LLAMA3_ROPE, make_model, make_sentences, write_texts

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Keep the garbage collector from traversing the millions of objects that the imports create."""
    # Hypothesis searches for the referrers of its RNG, and gc.get_referrers omits frozen objects.
    session.config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # otherwise the Triton compiler's bindings report the frozen objects as leaks


def pytest_collection_finish():
    torch.set_num_threads(1)  # the reference models are tiny, and other tests share the cores


@pytest.fixture(autouse=True)
def reset_logging():
    """`cli.run` sets the package's log level, and adds a handler for a stream that pytest closes after the test."""
    logger = logging.getLogger("nemo_like_aligner")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="session")
def untied_policy(tmp_path_factory):
    """Also sharded, with Llama 3 RoPE, biases, and a head size that is not hidden / heads."""
    return make_model(
        tmp_path_factory.mktemp("untied"),
        seed=1,
        shard_size="60KB",
        tie_word_embeddings=False,
        rope_parameters=LLAMA3_ROPE,
        attention_bias=True,
        mlp_bias=True,
        head_dim=16,
        num_attention_heads=8,
        num_key_value_heads=4,
    )


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("reward"), labels=1, seed=2)


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("data") / "prompts.jsonl", make_sentences(64, seed=3))


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """Family -> a language model and a reward model."""
    return {
        family: [make_model(tmp_path_factory.mktemp(family), family, labels=labels, seed=labels) for labels in (0, 1)]
        for family in FAMILIES
    }
