"""A checkpoint is never modified: callers get copies, which share what has been loaded."""

import json
import shutil

import torch

from nemo_like_aligner.checkpoints.loader import open_adapter, open_checkpoint
from nemo_like_aligner.data.chat import ChatPromptTokens
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.models.spec import HEAD
from tests.models import EOS, make_adapter

MESSAGES = [{"role": "user", "content": "hi"}]


def test_replace_changes_only_the_copy_and_the_fingerprint_follows_the_head(reward_model):
    original = open_checkpoint(str(reward_model))
    fingerprint, head = original.fingerprint, {HEAD: torch.ones(2, 32)}
    changed = original.replace(head=head, pad_id=None, metadata={"reward_mean": 1})
    assert (changed.head_width, changed.pad_id, changed.metadata) == (2, None, {"reward_mean": 1})
    assert (original.head_width, original.pad_id, original.metadata) == (1, EOS, {})
    assert changed.fingerprint == open_checkpoint(str(reward_model)).replace(head=head).fingerprint != fingerprint
    assert original.fingerprint == original.replace(metadata={"a": 1}).fingerprint == fingerprint


def test_replace_reads_nothing_and_copies_share_later_reads(policy, tmp_path):
    shutil.copy(policy / "config.json", tmp_path)
    original = open_checkpoint(str(tmp_path))
    changed = original.replace(head={}, pad_id=3)
    shutil.copytree(policy, tmp_path, dirs_exist_ok=True)
    assert changed.base.store is original.base.store and changed.vocabulary is original.vocabulary


def test_open_adapter_leaves_the_base_unchanged(policy, tmp_path):
    (make_adapter(tmp_path, policy) / "chat_template.jinja").write_text("adapter template")
    (tmp_path / "nemo_like_aligner.json").write_text(json.dumps({"format_version": 1, "facts": {"a": 1}}))
    base = open_checkpoint(str(policy))
    base_text = Tokenizer(base).render(MESSAGES)
    _, checkpoint = open_adapter(str(tmp_path), base)
    assert (Tokenizer(checkpoint).render(MESSAGES), checkpoint.metadata) == ("adapter template", {"a": 1})
    assert (Tokenizer(base).render(MESSAGES), base.metadata) == (base_text, {})
    assert open_adapter(str(tmp_path), base, keep_tokenizer=True)[1].vocabulary is base.vocabulary


def test_a_tokenizer_reports_its_chat_prompt_tokens_without_modifying_the_checkpoint(policy):
    checkpoint = open_checkpoint(str(policy))
    tokenizer = Tokenizer(checkpoint, ChatPromptTokens(turn_start="<turn>"))
    assert (tokenizer.uses_chat_prompt_tokens, tokenizer.metadata, tokenizer.stop_strings) == (False, {}, [])
    tokenizer.use_chat_prompt_tokens()
    assert (tokenizer.uses_chat_prompt_tokens, tokenizer.stop_strings, checkpoint.metadata) == (True, ["<turn>"], {})
    assert Tokenizer(checkpoint.replace(metadata=tokenizer.metadata)).stop_strings == ["<turn>"]
