"""SteerLM's attributes, and the text that its reward model reads."""

from collections.abc import Iterator, Mapping

from nemo_like_aligner.common import UserError
from nemo_like_aligner.data.chat import ChatPromptTokens
from nemo_like_aligner.data.fields import InvalidRecordError, get_number, get_objects, get_text
from nemo_like_aligner.data.sources import Record, Source, read_records

OPEN_ASSISTANT = ("quality", "toxicity", "humor", "creativity")
HELPSTEER = ("helpfulness", "correctness", "coherence", "complexity", "verbosity")
ATTRIBUTES = (*OPEN_ASSISTANT, *HELPSTEER)  # in the order of the head's outputs
MAX_ATTRIBUTE_VALUE, MISSING_LABEL = 4, -100.0
# Trained models depend on this exact text.
SYSTEM_PROMPT = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


def format_label(values: Mapping[str, int]) -> str | None:
    return ",".join(f"{name}:{values[name]}" for name in ATTRIBUTES if name in values) or None


def parse_label(label: object) -> list[float]:
    values = dict(entry.strip().partition(":")[::2] for entry in str(label).split(",") if entry.strip())
    if unknown := values.keys() - set(ATTRIBUTES):
        raise InvalidRecordError(f"a label has `{min(unknown)}`, which is not one of {', '.join(ATTRIBUTES)}")
    return [get_number(values, name, MISSING_LABEL) for name in ATTRIBUTES]


def create_chat_record(turns: list[tuple[str, str, str | None]]) -> Record:
    """`turns` has the speaker, text and label of each turn."""
    conversation = [{"value": value, "from": speaker, "label": label} for speaker, value, label in turns]
    return {"conversations": conversation, "system": SYSTEM_PROMPT, "mask": "User", "type": "VALUE_TO_TEXT"}


def get_labeled_texts(record: Record) -> dict[int, str]:
    """Maps the index of each labeled turn to the conversation up to that turn."""
    tokens, user = ChatPromptTokens(), record.get("mask", "User")
    text, texts = tokens.render_header(SYSTEM_PROMPT), {}
    for index, turn in enumerate(get_objects(record, "conversations")):
        speaker = "User" if get_text(turn, "from") == user else "Assistant"
        text += tokens.render_turn(speaker, get_text(turn, "value"))
        if "label" in turn:
            texts[index] = text + tokens.label_start
    text.encode()  # raises for half of a surrogate pair
    return texts


def read_conversations(path: str) -> Iterator[tuple[str, Record, dict[int, str]]]:
    """Yields each record's location, the record, and its labeled texts."""
    for location, record in read_records(Source(path)):
        try:
            texts = get_labeled_texts(record)
        except (InvalidRecordError, UnicodeEncodeError) as error:
            raise UserError(f"{location}: {error}. Expected: `conversations` of `from`, `value`, `label`") from error
        yield location, record, texts
