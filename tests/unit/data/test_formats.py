"""The text and the trained tokens that each record format produces."""

import shutil

import pytest

from nemo_like_aligner.checkpoints.loader import CheckpointOverrides, open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.data import formats
from nemo_like_aligner.data.rows import format_example, tokenize_rows
from nemo_like_aligner.data.tokenizer import Tokenizer
from tests.nemo_files import train_sentencepiece_model


def create_user_turn(text):
    return {"role": "user", "content": text}


def create_assistant_turn(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def tokenizer(policy):
    return Tokenizer(open_checkpoint(str(policy)))


def format_records(record_format, *records):
    remaining = iter(records[1:])
    examples = record_format(records[0], remaining.__next__)
    tokenize_rows([row for example in examples for row in example], record_format.tokenizer, 999)
    return [line[2:] for example in examples for line in format_example(example, record_format.tokenizer).splitlines()]


DIALOGUE = [
    create_user_turn("hi"),
    create_assistant_turn("cat"),
    create_user_turn("more"),
    create_assistant_turn("dog"),
]
STEERLM = [
    {"from": "User", "value": "hi", "label": None},
    {"from": "Assistant", "value": "cat", "label": "quality:4"},
    {"from": "User", "value": "more"},
    {"from": "Assistant", "value": "dog"},
]
HEADER = r"<s><extra_id_0>System\nbe\n<extra_id_1>User\nhi\n<extra_id_1>Assistant\n"
SECOND_EXCHANGE = r"User\nmore\n<extra_id_1>Assistant\n⟦dog\n<extra_id_1>⟧"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input": "the", "output": "cat"}, "<s>the⟦ cat</s>⟧"),
        ({"input": "1+1", "output": 2}, "<s>1+1 ⟦2</s>⟧"),
        ({"prompt": "é", "completion": "中"}, "<s>é⟦中</s>⟧"),
        ({"prompt": "a", "completion": "b</s>"}, "<s>a⟦b</s>⟧"),
        ({"instruction": "the", "output": "cat"}, "<s>the⟦ cat</s>⟧"),
        ({"instruction": "a", "input": "b", "output": "cat"}, r"<s>a\n\nb⟦ cat</s>⟧"),
        ({"system": "s", "messages": DIALOGUE[:2]}, "<s>[system] s</s>[user] hi</s>[assistant]⟦ cat</s>⟧"),
        ({"text": "the cat"}, "<s>⟦the cat</s>⟧"),
        ({"messages": DIALOGUE}, "<s>[user] hi</s>[assistant]⟦ cat</s>⟧[user] more</s>[assistant]⟦ dog</s>⟧"),
        (
            {"prompt": DIALOGUE[:3], "completion": DIALOGUE[3:]},
            "<s>[user] hi</s>[assistant] cat</s>[user] more</s>[assistant]⟦ dog</s>⟧",
        ),
        (
            {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "cat"}]},
            "<s>[user] hi</s>[assistant]⟦ cat</s>⟧",
        ),
        ({"conversations": STEERLM, "system": "be"}, HEADER + r"⟦cat\n<extra_id_1>⟧" + SECOND_EXCHANGE),
        (
            {"conversations": STEERLM, "system": "be", "type": "VALUE_TO_TEXT"},
            HEADER + r"<extra_id_2>quality:4\n⟦cat\n<extra_id_1>⟧" + SECOND_EXCHANGE,
        ),
        (
            {"conversations": STEERLM[:2], "system": "be", "type": "TEXT_TO_VALUE"},
            HEADER + r"cat\n<extra_id_2>⟦quality:4\n<extra_id_1>⟧",
        ),
    ],
)
def test_sft_loss_spans(record, expected, policy):
    assert format_records(formats.SFTFormat(tokenizer=Tokenizer(open_checkpoint(str(policy)))), record) == [expected]


CHAT_PAIR = ["<s>[user] hi</s>[assistant]⟦ cat</s>⟧", "<s>[user] hi</s>[assistant]⟦ dog</s>⟧"]
FULL_CONVERSATIONS = {
    "chosen": [create_user_turn("hi"), create_assistant_turn("cat")],
    "rejected": [create_user_turn("hi"), create_assistant_turn("dog")],
}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "the", "chosen": " cat", "rejected": " dog"}, ["<s>the⟦ cat</s>⟧", "<s>the⟦ dog</s>⟧"]),
        ({"chosen": "the sat", "rejected": "the stone"}, ["<s>the⟦ sat</s>⟧", "<s>the⟦ stone</s>⟧"]),
        ({"prompt": "the ", "chosen_response": "cat", "rejected_response": "dog"}, ["<s>the⟦ cat⟧", "<s>the⟦ dog⟧"]),
        (
            {
                "prompt": [create_user_turn("hi")],
                "chosen": [create_assistant_turn("cat")],
                "rejected": [create_assistant_turn("dog")],
            },
            CHAT_PAIR,
        ),
        (
            {
                "prompt": [create_user_turn("hi")],
                "chosen_response": create_assistant_turn("cat"),
                "rejected_response": create_assistant_turn("dog"),
            },
            CHAT_PAIR,
        ),
        ({"prompt": [create_user_turn("hi")], "chosen": "cat", "rejected": "dog"}, CHAT_PAIR),
        (FULL_CONVERSATIONS, CHAT_PAIR),
        ({"prompt": "hi", **FULL_CONVERSATIONS}, CHAT_PAIR),
    ],
)
def test_preference_pair_loss_spans(record, expected, tokenizer):
    assert format_records(formats.PreferenceFormat(tokenizer=tokenizer), record) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a", "chosen": "It is b", "rejected": "It is c"}, "`prompt` is missing"),
        ({"promt": "a", "chosen_response": "b b", "rejected_response": "b c"}, "`prompt` is missing"),
        ({"chosen": "b", "rejected": "c"}, "`prompt` is missing"),
        ({"text": "a", "label": [3]}, "reward_model_type=regression"),
    ],
)
def test_ambiguous_pairs_are_rejected(record, message, tokenizer):
    with pytest.raises(UserError, match=message):
        format_records(formats.RankingFormat(tokenizer=tokenizer), record, record)


def test_the_sign_of_a_label_orders_adjacent_texts(tokenizer):
    record_format = formats.RankingFormat(tokenizer=tokenizer, signed_labels=True)
    assert format_records(record_format, {"text": "a", "label": [-2, 0]}, {"text": "b"}) == ["<s>a", "<s>b"]
    assert format_records(record_format, {"text": "a", "label": [1, 0]}, {"text": "b"}) == ["<s>b", "<s>a"]


REASONING_TEMPLATE = (  # only the last turn keeps its reasoning, as in Qwen3
    "{% for m in messages %}<{{ m.role }}>{% if loop.last %}{{ m.content }}{% else %}{{ m.content.split('|')[-1] }}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
SYSTEM_MESSAGE_TEMPLATE = (  # the system message is moved to the last user turn, as in Mistral
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.revindex <= 2 %}{{ messages[0].content }}:"
    "{% endif %}{{ m.content }}]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        (
            REASONING_TEMPLATE,
            [create_user_turn("a"), create_assistant_turn("x|b"), create_user_turn("b"), create_assistant_turn("y|b")],
            "<s><user>a</s><assistant>⟦b</s>⟧<user>b</s><assistant>⟦y|b</s>⟧",
        ),
        (
            "{{ strftime_now('%Y') }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }};\n{% endfor %}<|end|>",
            DIALOGUE,
            r"<s>2024<|user|>hi;\n<|assistant|>⟦cat;\n⟧<|user|>more;\n<|assistant|>⟦dog;\n<|end|>⟧",
        ),
        (SYSTEM_MESSAGE_TEMPLATE, [{"role": "system", "content": "s"}, *DIALOGUE], "<s>[hi]⟦cat</s>⟧[s:more]⟦dog</s>⟧"),
    ],
)
def test_templates_that_rewrite_earlier_turns(template, turns, expected, policy, tmp_path):
    (shutil.copytree(policy, tmp_path / "a") / "chat_template.jinja").write_text(template)
    record_format = formats.SFTFormat(tokenizer=Tokenizer(open_checkpoint(str(tmp_path / "a"))))
    assert format_records(record_format, {"messages": turns}) == [expected]


def test_messages_with_sentencepiece_and_no_template(policy, tmp_path):
    (tmp_path / "a.model").write_bytes(train_sentencepiece_model())
    tokenizer = Tokenizer(open_checkpoint(str(policy), CheckpointOverrides(tokenizer=str(tmp_path / "a.model"))))
    turns = [{"role": "system", "content": "be"}, create_user_turn("hi"), create_assistant_turn("中é"), *DIALOGUE[2:]]
    expected = HEADER.removeprefix("<s>") + r"⟦中é\n<extra_id_1>⟧" + SECOND_EXCHANGE
    assert format_records(formats.SFTFormat(tokenizer=tokenizer), {"messages": turns}) == [expected]
    assert tokenizer.stop_strings == ["<extra_id_1>"]
