"""Typed access to a record's fields. In a CSV file, every value is a string."""

import json
import math
from contextlib import suppress
from typing import Any

from nemo_like_aligner.common import Messages, UserError
from nemo_like_aligner.data.sources import Record

Content = str | Messages
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class InvalidRecordError(UserError):
    """The reader adds the record's location and the expected fields to the message."""


def get_required(record: Record, name: str) -> Any:
    if name not in record:
        raise InvalidRecordError(f"`{name}` is missing, and {_describe_fields(record)}")
    return record[name]


def find_first_name(record: Record, *names: str) -> str:
    if record.keys().isdisjoint(names):
        raise InvalidRecordError(_describe_fields(record))
    return next(name for name in names if name in record)


def get_text(record: Record, name: str) -> str:
    if type(value := get_required(record, name)) not in (str, int, float):
        raise InvalidRecordError(f"`{name}` must be text, not {type(value).__name__}")
    return str(value)


def get_number(record: Record, name: str, default: float | None = None) -> float:
    return _parse_number(get_required(record, name) if default is None else record.get(name, default), name)


def get_numbers(record: Record, name: str, default: float) -> list[float]:
    """A scalar becomes a list of length 1. `default` replaces null entries."""
    value = get_required(record, name)
    with suppress(TypeError, ValueError):
        value = json.loads(value)
    return [default if x is None else _parse_number(x, name) for x in (value if isinstance(value, list) else [value])]


def get_bool(record: Record, name: str) -> bool:
    if (value := str(get_required(record, name)).strip().lower()) not in ("true", "false", "1", "0", "1.0", "0.0"):
        raise InvalidRecordError(f"`{name}` must be true or false, not {record[name]!r}")
    return value in ("true", "1", "1.0")


def get_content(record: Record, name: str) -> Content:
    return get_messages(record, name) if isinstance(get_required(record, name), list | dict) else get_text(record, name)


def get_messages(record: Record, name: str) -> Messages:
    value = get_required(record, name)
    if not is_chat(turns := [value] if isinstance(value, dict) else value):
        raise InvalidRecordError(f'`{name}` must be a list of {{"role": ..., "content": text}}')
    turns = [{"content": "", **{key: x for key, x in turn.items() if x is not None}} for turn in turns]
    for turn in turns:
        turn["role"] = turn["role"].strip().lower()
        if turn["role"] not in ROLES:  # a template would render the turn, but it would silently not be trained
            raise InvalidRecordError(f"`{name}` has the role {turn['role']!r}, which is not one of {', '.join(ROLES)}")
    return turns


def is_chat(value: object) -> bool:
    def is_turn(turn: object) -> bool:
        if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
            return False
        return isinstance(turn.get("content"), str) or (turn.get("content") is None and bool(turn.get("tool_calls")))

    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def get_objects(record: Record, name: str) -> list[Record]:
    value = get_required(record, name)
    if not isinstance(value, list) or not value or not all(isinstance(x, dict) for x in value):
        raise InvalidRecordError(f"`{name}` must be a list of objects")
    return [{key: x for key, x in entry.items() if x is not None} for entry in value]


def _describe_fields(record: Record) -> str:
    return f"the record has {', '.join(f'`{name}`' for name in record) or 'no fields'}"


def _parse_number(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(result := float(value)):
            return result
    raise InvalidRecordError(f"`{name}` must be a finite number, not {value!r}")
