"""Opening adapters: their base models, and the variants that are rejected."""

import pytest

from nemo_like_aligner.checkpoints.convert import convert_checkpoint
from nemo_like_aligner.checkpoints.loader import CheckpointOverrides, open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.data.tokenizer import Tokenizer
from tests.models import edit_json, make_adapter, make_model, read_weights


def test_base_model_overrides_the_path_of_an_adapter_s_base(policy, untied_policy, tmp_path):
    adapter = make_adapter(tmp_path, policy)
    expected = open_checkpoint(str(adapter)).fingerprint
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/missing")
    with pytest.raises(UserError, match=r"base model of .*/missing does not exist.*model\.base_model"):
        open_checkpoint(str(adapter))
    reopened = open_checkpoint(str(adapter), CheckpointOverrides(base_model=str(policy)))
    assert (reopened.fingerprint, len(reopened.vocabulary)) == (expected, 301)
    with pytest.raises(UserError, match="belongs to another base model"):
        open_checkpoint(str(adapter), CheckpointOverrides(base_model=str(untied_policy)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"alpha_pattern": {"q_proj": 3}}, "alpha_pattern="),
        ({"modules_to_save": ["norm"]}, "norm.weight is neither LoRA"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embed_tokens.* is neither LoRA"),
    ],
)
def test_adapters_with_unsupported_settings_are_rejected(settings, message, untied_policy, tmp_path):
    assert read_weights(make_adapter(tmp_path, untied_policy, **settings))
    with pytest.raises(UserError, match=message):
        open_checkpoint(str(tmp_path))


def test_a_nemo_adapter_keeps_its_template_and_detects_a_changed_base(tmp_path):
    base = make_model(tmp_path / "base")
    (make_adapter(tmp_path / "peft", base) / "chat_template.jinja").write_text("adapter template")
    converted = tmp_path / "adapter.nemo"
    convert_checkpoint(open_checkpoint(str(tmp_path / "peft")), converted, merge=False)
    assert Tokenizer(open_checkpoint(str(converted))).render([{"role": "user", "content": ""}]) == "adapter template"
    make_model(base, seed=8)
    with pytest.raises(UserError, match="has changed since"):
        open_checkpoint(str(converted))
