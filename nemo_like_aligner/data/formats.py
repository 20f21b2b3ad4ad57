"""The record formats of the trainers: NeMo-Aligner's, and those that are conventional on the Hugging Face Hub."""

from dataclasses import dataclass, replace
from os.path import commonprefix
from string import Formatter

from nemo_like_aligner.common import Messages
from nemo_like_aligner.data import fields
from nemo_like_aligner.data.fields import Content, InvalidRecordError, find_first_name, get_content
from nemo_like_aligner.data.rows import Example, Row
from nemo_like_aligner.data.sources import ReadNext, Record
from nemo_like_aligner.data.tokenizer import Tokenizer

SHAREGPT_ROLES = {"system": "system", "human": "user", "gpt": "assistant", "user": "user", "assistant": "assistant"}
PROMPT_SYNONYMS = ("question", "instruction", "input", "query")


@dataclass(frozen=True, kw_only=True)
class TextFormat:
    tokenizer: Tokenizer
    as_chat: bool = False  # converts plain prompts and answers to chat turns
    add_bos: bool = False
    add_eos: bool | None = None  # after plain text; None selects the convention of the record's format

    def create_answer_row(self, record: Record, prompt: Content, answer: Content, *, default_eos: bool = True) -> Row:
        """Only the answer is trained."""
        if isinstance(prompt, str) and isinstance(answer, str) and not self.as_chat:
            add_eos = default_eos if self.add_eos is None else self.add_eos
            return Row(prompt + answer, [(len(prompt), len(prompt) + len(answer))], self.add_bos, add_eos)
        prompt_turns, answer_turns = _to_messages(prompt, "user") if prompt else [], _to_messages(answer, "assistant")
        if answer_turns[0]["role"] != "assistant":  # the answer is the full conversation, including the prompt
            prompt_turns, answer_turns = answer_turns[:-1], answer_turns[-1:]
        return self.create_chat_row(record, prompt_turns + answer_turns, len(prompt_turns))

    def create_chat_row(self, record: Record, turns: Messages, first_trained_index: int = 0) -> Row:
        system = _get_system_turn(record, turns)
        first_index = len(system) + first_trained_index
        return Row(*self.tokenizer.get_reply_spans(system + turns, first_index, record.get("tools")), self.add_bos)

    def create_scored_row(self, record: Record, name: str) -> Row:
        """For a reward model, which scores a text and has no per-token loss."""
        if isinstance(value := get_content(record, name), str):
            return Row(value, None, self.add_bos, bool(self.add_eos))
        return Row(self.tokenizer.render(value, tools=record.get("tools")), None, self.add_bos)

    def create_pair(self, record: Record, *, default_eos: bool) -> Example:
        is_nemo = find_first_name(record, "chosen", "chosen_response") != "chosen"
        chosen, rejected = (get_content(record, name + "_response" * is_nemo) for name in ("chosen", "rejected"))
        if isinstance(chosen, str) != isinstance(rejected, str):
            raise InvalidRecordError("the chosen and the rejected answer must both be text, or both be messages")
        if "prompt" in record or is_nemo:
            prompt = get_content(record, "prompt")
        else:
            prompt = _find_shared_prompt(chosen, rejected)
            if isinstance(prompt, str) and (not prompt or self.as_chat or record.keys() & PROMPT_SYNONYMS):
                fields.get_required(record, "prompt")  # raises: the common prefix of the answers is not a prompt
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        default_eos = default_eos and not is_nemo
        return [self.create_answer_row(record, prompt, x, default_eos=default_eos) for x in (chosen, rejected)]


class PromptFormat(TextFormat):
    """A row keeps its record, as `prompt`, `messages` (for a chat) and the other `fields`."""

    expected_fields = "`text`, `prompt` (text or messages) or `messages`"

    def __call__(self, record: Record, read_next: ReadNext) -> list[Example]:
        has_chat_prompt = isinstance(record.get("prompt"), list)
        name = "prompt" if has_chat_prompt else find_first_name(record, "messages", "prompt", "text")
        prompt = (fields.get_messages if name == "messages" else get_content)(record, name)
        if name == "messages" and len(prompt) > 1 and _to_messages(prompt, "")[-1]["role"] == "assistant":
            prompt = prompt[:-1]  # an SFT record without its answer
        if not prompt:
            raise InvalidRecordError(f"`{name}` is empty")
        turns = _to_messages(prompt, "user") if self.as_chat or not isinstance(prompt, str) else None
        turns = turns and _get_system_turn(record, turns) + turns
        tools = record.get("tools")
        text = self.tokenizer.render(turns, add_generation_prompt=True, tools=tools) if turns else str(prompt)
        other_fields = {key: x for key, x in record.items() if key != name}
        return [[Row(text, None, self.add_bos, record={"prompt": prompt, "messages": turns, "fields": other_fields})]]


@dataclass(frozen=True, kw_only=True)
class SFTFormat(TextFormat):
    template: str = "{input} {output}"
    label_key: str = "output"
    last_answer_only: bool = False

    @property
    def expected_fields(self) -> str:
        return f"`messages`; `prompt` and `completion`; `conversations`; the fields of {self.template!r}; or `text`"

    def __call__(self, record: Record, read_next: ReadNext) -> list[Example]:
        row = self._create_row(record)
        if self.last_answer_only and row.loss_spans:
            row = replace(row, text=(row.text or "")[: row.loss_spans[-1][1]], loss_spans=row.loss_spans[-1:])
        return [[row]]

    def _create_row(self, record: Record) -> Row:
        name = find_first_name(record, "conversations", "messages", self.label_key, "completion", "prompt", "text")
        if name == "messages":
            return self.create_chat_row(record, fields.get_messages(record, name))
        if name == "conversations":
            turns = fields.get_objects(record, name)
            if "mask" in record or not all(turn.get("from") in list(SHAREGPT_ROLES) for turn in turns):
                return Row(*self.tokenizer.use_chat_prompt_tokens().render_conversation(record, turns), self.add_bos)
            messages = [{"role": SHAREGPT_ROLES[x["from"]], "content": fields.get_text(x, "value")} for x in turns]
            return self.create_chat_row(record, messages)
        if name == "text":
            return Row(text := fields.get_text(record, name), [(0, len(text))], self.add_bos, self.add_eos is not False)
        if name == self.label_key and not (name == "completion" and "prompt" in record):
            return self.create_answer_row(record, self._fill_prompt(record), fields.get_text(record, name))
        return self.create_answer_row(record, get_content(record, "prompt"), get_content(record, "completion"))

    def _fill_prompt(self, record: Record) -> str:
        """Formats the template up to its last field, which is the answer."""
        parts = list(Formatter().parse(self.template))
        if "instruction" in record:  # Alpaca's records, in which `input` is optional
            record = {"input": "", **record}
            if all(name != "instruction" for _, name, _, _ in parts):
                texts = [fields.get_text(record, name) for name in ("instruction", "input")]
                record["input"] = "\n\n".join(filter(None, texts))
        prompt = "".join(text + (fields.get_text(record, name) if name else "") for text, name, _, _ in parts[:-1])
        return prompt if self.as_chat else prompt + parts[-1][0]


@dataclass(frozen=True, kw_only=True)
class PreferenceFormat(TextFormat):
    default_rewards: tuple[float, float] = (1.0, 0.0)
    expected_fields = "`chosen` and `rejected`, or `chosen_response` and `rejected_response`, with any `prompt`"

    def __call__(self, record: Record, read_next: ReadNext) -> list[Example]:
        pair = self.create_pair(record, default_eos=True)
        for row, name, default in zip(pair, ("chosen", "rejected"), self.default_rewards, strict=True):
            row.values["reward"] = fields.get_number(record, f"{name}_reward", default)
        return [pair]


class KTOFormat(TextFormat):
    expected_fields = "`prompt`, `completion`, `label`; `prompt`, `response`, `preference`; or `chosen` and `rejected`"

    def __call__(self, record: Record, read_next: ReadNext) -> list[Example]:
        name = find_first_name(record, "completion", "response", "chosen", "chosen_response")
        if name.startswith("chosen"):
            rows, labels = self.create_pair(record, default_eos=True), [True, False]
        else:
            prompt, answer = get_content(record, "prompt"), get_content(record, name)
            rows = [self.create_answer_row(record, prompt, answer, default_eos=name == "completion")]
            if find_first_name(record, "preference", "label") == "label":
                labels = [fields.get_bool(record, "label")]
            else:
                labels = [fields.get_text(record, "preference").strip().lower() == "chosen"]
        return [[replace(row, values={"desirable": label})] for row, label in zip(rows, labels, strict=True)]


@dataclass(frozen=True, kw_only=True)
class RankingFormat(TextFormat):
    """Two rows, the preferred one first, with the `strength` of the preference."""

    signed_labels: bool = False  # the first record's label orders two adjacent texts; otherwise their file order does
    missing_label: float = -100  # the value of a missing label

    @property
    def expected_fields(self) -> str:
        order = "with `label`, whose first number is below 0 if the first is better" * self.signed_labels
        return f"`chosen` and `rejected`, with any `prompt`; or two `text` records, {order or 'the better first'}"

    def __call__(self, record: Record, read_next: ReadNext) -> list[Example]:
        if find_first_name(record, "chosen", "chosen_response", "text") != "text":
            pair, strength = self.create_pair(record, default_eos=False), fields.get_number(record, "margin", 1.0)
        else:
            if "label" in record and not self.signed_labels:
                raise InvalidRecordError("`label` is read only with model.reward_model_type=regression")
            labels = fields.get_numbers(record, "label", self.missing_label) if self.signed_labels else [-1.0]
            if self.signed_labels and labels[:1] in ([], [self.missing_label]):
                raise InvalidRecordError("the first number of `label`, the strength of the preference, is missing")
            pair = [self.create_scored_row(record, "text"), self.create_scored_row(read_next(), "text")]
            pair, strength = pair if labels[0] < 0 else pair[::-1], labels[0]
        return [[replace(row, loss_spans=None, values={"strength": abs(strength)}) for row in pair]]


@dataclass(frozen=True, kw_only=True)
class RegressionFormat(TextFormat):
    attribute_count: int
    missing_label: float  # the value of a missing label
    expected_fields = "`text` or `messages`, and `label`, a list of numbers"

    def __call__(self, record: Record, read_next: ReadNext) -> list[Example]:
        row = self.create_scored_row(record, find_first_name(record, "text", "messages"))
        if len(labels := fields.get_numbers(record, "label", self.missing_label)) != self.attribute_count:
            raise InvalidRecordError(f"`label` has {len(labels)} numbers, but num_attributes={self.attribute_count}")
        return [[replace(row, values={"labels": labels, "labelled": [x != self.missing_label for x in labels]})]]


class SteerLM2Format(TextFormat):
    expected_fields = "`prompt_turns`, `label`, `responses` (`value`, `log(P(a|x,y))`, `log(P(y|x))`, `log(Q(y|a,x))`)"

    def __call__(self, record: Record, read_next: ReadNext) -> list[Example]:
        prompt, label, rows = fields.get_objects(record, "prompt_turns"), fields.get_text(record, "label"), []
        if len(prompt) % 2 == 0:
            raise InvalidRecordError("`prompt_turns` must have an odd length, and end with the user's turn")
        record = {"mask": prompt[-1].get("from"), **record, "type": "VALUE_TO_TEXT"}
        for response in fields.get_objects(record, "responses"):
            turns = [*prompt, {"from": "Assistant", **response, "label": label}]
            text, spans = self.tokenizer.use_chat_prompt_tokens().render_conversation(record, turns)
            log_target = fields.get_number(response, "log(P(a|x,y))") + fields.get_number(response, "log(P(y|x))")
            values = {"log_target": log_target, "log_proposal": fields.get_number(response, "log(Q(y|a,x))")}
            rows.append(Row(text, spans[-1:], values=values))
        return [rows]


def _to_messages(value: Content, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _get_system_turn(record: Record, turns: Messages) -> Messages:
    is_needed = record.get("system") and turns[0]["role"] != "system"
    return [{"role": "system", "content": fields.get_text(record, "system")}] if is_needed else []


def _find_shared_prompt(chosen: Content, rejected: Content) -> Content:
    if isinstance(chosen, str) and isinstance(rejected, str):
        return "".join((commonprefix([chosen, rejected]) + ".").rsplit(maxsplit=1)[:-1])  # ends at a word boundary
    length = next((n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), len(chosen))
    length = min(length, len(chosen) - 1, len(rejected) - 1)
    while length and _to_messages(chosen, "")[length]["role"] != "assistant":
        length -= 1
    return chosen[:length]
