"""Rendering conversations in NeMo's format, with the spans that are trained."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemo_like_aligner.common import Messages, Span
from nemo_like_aligner.data.fields import InvalidRecordError, get_text
from nemo_like_aligner.data.sources import Record


@dataclass(frozen=True)
class ChatPromptTokens:
    """NeMo's `chat_prompt_tokens`."""

    system_turn_start: str = "<extra_id_0>"
    turn_start: str = "<extra_id_1>"
    label_start: str = "<extra_id_2>"
    end_of_turn: str = "\n"
    end_of_name: str = "\n"

    def render_header(self, system: str) -> str:
        return f"{self.system_turn_start}System{self.end_of_name}{system}{self.end_of_turn}"

    def render_turn(self, speaker: str, value: str) -> str:
        return f"{self.turn_start}{speaker}{self.end_of_name}{value}{self.end_of_turn}"

    def render_messages(self, turns: Messages, add_generation_prompt: bool) -> str:
        """For a model that has no chat template."""
        text = self.render_header("\n".join(turn["content"] for turn in turns if turn["role"] == "system"))
        text += "".join(self.render_turn(x["role"].capitalize(), x["content"]) for x in turns if x["role"] != "system")
        if add_generation_prompt:
            return f"{text}{self.turn_start}Assistant{self.end_of_name}"
        return text + self.turn_start * (turns[-1]["role"] == "assistant")

    def render_conversation(self, record: Record, turns: Sequence[Record]) -> tuple[str, list[Span]]:
        """A trained span includes the next `turn_start`, which is the model's stop string."""
        label_type, masked_speaker = record.get("type"), record.get("mask", "User")
        if label_type not in (None, "VALUE_TO_TEXT", "TEXT_TO_VALUE"):
            raise InvalidRecordError(f"`type` must be VALUE_TO_TEXT or TEXT_TO_VALUE, not {label_type!r}")
        speakers = [get_text(turn, "from") for turn in turns]
        if masked_speaker not in speakers:
            raise InvalidRecordError(f"`mask`, the untrained speaker, is {masked_speaker!r}, but no turn is `from` it")
        text, spans = self.render_header(str(record.get("system", ""))), []
        for index, (speaker, turn) in enumerate(zip(speakers, turns, strict=True)):
            value = get_text(turn, "value") + self.end_of_turn
            label = get_text(turn, "label") + self.end_of_name if label_type and "label" in turn else ""
            if label and label_type == "TEXT_TO_VALUE":
                context, target = value + self.label_start, label
            else:
                context, target = self.label_start + label if label else "", value
            text += self.turn_start + speaker + self.end_of_name + context
            if speaker != masked_speaker and (index > 0 or label_type == "TEXT_TO_VALUE"):
                spans.append((len(text), len(text) + len(target) + len(self.turn_start)))
            text += target
        return text + self.turn_start * (speakers[-1] != masked_speaker), spans
