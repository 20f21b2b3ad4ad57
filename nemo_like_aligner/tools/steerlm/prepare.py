"""Converts OpenAssistant and HelpSteer to chat records, and chat records to a regression model's records."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from huggingface_hub import hf_hub_download

from nemo_like_aligner.common import UserError, files
from nemo_like_aligner.data import fields
from nemo_like_aligner.data import steerlm_attributes as attributes
from nemo_like_aligner.data.fields import InvalidRecordError
from nemo_like_aligner.data.jsonl_appender import encode_json_line
from nemo_like_aligner.data.sources import Record, Source, read_records
from nemo_like_aligner.data.steerlm_attributes import create_chat_record, format_label

log = logging.getLogger(__name__)
SPEAKERS = {"prompter": "User", "assistant": "Assistant"}
TRAIN_FRACTION, SPLIT_SEED = 0.95, 10
Turn = tuple[str, str, str | None]  # speaker, text, label


def convert_open_assistant(directory: Path, input_file: str | None) -> None:
    """Writes one record for each path from a prompt to a leaf. The file holds trees or flat messages."""
    if not input_file:
        path = directory / "2023-04-12_oasst_all.trees.jsonl.gz"
        input_file = str(path) if path.exists() else _download_file("OpenAssistant/oasst1", path.name, directory)
    turns: dict[object, Turn] = {}
    child_ids: dict[object, list[object]] = defaultdict(list)  # the prompts are the children of None

    def add_message(message: Record, parent_id: object, message_id: object) -> None:
        if message_id in turns:
            raise InvalidRecordError(f"`message_id` {message_id} is a duplicate")
        turns[message_id] = _parse_turn(message)
        child_ids[parent_id].append(message_id)
        for reply in fields.get_objects(message, "replies") if message.get("replies") else []:
            add_message(reply, message_id, object())

    def add_record(record: Record) -> None:
        if "prompt" in record:
            add_message(fields.get_objects({"prompt": [record["prompt"]]}, "prompt")[0], None, object())
        else:
            add_message(record, str(record.get("parent_id", "")) or None, fields.get_text(record, "message_id"))

    def pop_paths(message_id: object) -> list[list[Turn]]:
        turn = turns.pop(message_id)
        return [[turn, *tail] for child_id in child_ids[message_id] for tail in pop_paths(child_id)] or [[turn]]

    expected = "trees with `prompt`, or messages with `message_id`, `parent_id`, `role`, `text`"
    _map_records(add_record, Source(input_file), expected)
    message_count = len(turns)
    trees = [[create_chat_record(path) for path in pop_paths(root_id) if len(path) > 1] for root_id in child_ids[None]]
    if turns:
        log.warning("skipped %d of %d messages: an ancestor of each is not in the file", len(turns), message_count)
    _write_splits(directory, _split_groups(trees), [input_file])


def convert_helpsteer(
    directory: Path, dataset: str, input_files: Sequence[str], *, only_helpfulness: bool, preference: bool
) -> None:
    """`input_files` has 0 to 2 files: training, validation. One file is split by its `split`, or else by prompt."""
    label_fields = ("helpfulness",) if only_helpfulness else attributes.HELPSTEER
    response_fields = ["response_1", "response_2"] if preference else ["response"]

    def convert_record(record: Record) -> tuple[str | None, list[Record]]:
        if preference:  # both responses get the strength, which is negative if the first is better
            label = format_label({"quality": round(fields.get_number(record, "preference_strength"))})
        else:
            label = format_label({name: round(fields.get_number(record, name)) for name in label_fields})
        prompt: Turn = "User", fields.get_text(record, "prompt"), None
        texts = [fields.get_text(record, name) for name in response_fields]
        return record.get("split"), [create_chat_record([prompt, ("Assistant", text, label)]) for text in texts]

    if preference and not input_files:
        sources = [Source(_download_file(dataset, "preference/preference.jsonl.gz", directory))]
    else:
        sources = [*map(Source, input_files)] or [Source(dataset, split=split) for split in ("train", "validation")]
    expected = ", ".join(["prompt", *response_fields, *(["preference_strength"] if preference else label_fields)])
    groups, *validation_groups = (_map_records(convert_record, source, expected) for source in sources)
    if validation_groups:
        splits = [[record for _, records in split for record in records] for split in (groups, *validation_groups)]
    elif all(split for split, _ in groups):
        splits = [[], []]
        for split, records in groups:
            splits[split != "train"] += records
    else:
        records_by_prompt: dict[str, list[Record]] = defaultdict(list)
        for _, records in groups:
            records_by_prompt[records[0]["conversations"][0]["value"]] += records
        splits = _split_groups(list(records_by_prompt.values()))
    _write_splits(directory, splits, input_files)


def convert_to_regression_format(input_file: str, output_file: Path) -> None:
    def generate_records() -> Iterator[Record]:
        for source_location, record, texts in attributes.read_conversations(input_file):
            for index, text in texts.items():
                try:
                    yield {"text": text, "label": attributes.parse_label(record["conversations"][index]["label"])}
                except InvalidRecordError as error:
                    raise UserError(f"{source_location}: {error}") from error

    check_output_path(output_file, [input_file])
    _write_records(output_file, generate_records())


def check_output_path(path: Path, input_files: Sequence[str]) -> None:
    if any(Path(name).expanduser().resolve() == path.resolve() for name in input_files):
        raise UserError(f"the output path {path} is an input file: choose another")
    if path.is_dir():
        raise UserError(f"the output path {path} is a directory; expected a file")


def _parse_turn(message: Record) -> Turn:
    role, labels = fields.get_text(message, "role"), message.get("labels") or {}
    if role not in SPEAKERS:
        raise InvalidRecordError(f"`role` must be prompter or assistant, not {role!r}")
    try:
        if isinstance(labels.get("name"), list):
            values = dict(zip(labels["name"], labels["value"], strict=True))
        else:
            values = {name: label["value"] for name, label in labels.items() if label}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidRecordError("`labels` must have lists `name` and `value`, or a `value` under each name") from error
    fractions = {name: fields.get_number(values, name) for name in attributes.OPEN_ASSISTANT if name in values}
    label = format_label({name: round(attributes.MAX_ATTRIBUTE_VALUE * value) for name, value in fractions.items()})
    return SPEAKERS[role], fields.get_text(message, "text"), label if role == "assistant" else None


def _map_records[T](function: Callable[[Record], T], source: Source, expected: str) -> list[T]:
    results = []
    for source_location, record in read_records(source):
        try:
            results.append(function(record))
        except InvalidRecordError as error:
            raise UserError(f"{source_location}: {error}. Expected: {expected}") from error
    return results


def _split_groups(groups: list[list[Record]]) -> list[list[Record]]:
    """Returns the training and validation records. Each group goes to only one split."""
    random.Random(SPLIT_SEED).shuffle(groups)
    train_count = int(len(groups) * TRAIN_FRACTION)
    return [list(chain(*groups[:train_count])), list(chain(*groups[train_count:]))]


def _download_file(dataset: str, name: str, directory: Path) -> str:
    try:
        return hf_hub_download(dataset, name, repo_type="dataset", local_dir=directory)
    except OSError as error:
        cause = files.get_first_line(error)
        raise UserError(f"cannot download {name} of {dataset} ({cause}): use --input-file") from error


def _write_splits(directory: Path, splits: list[list[Record]], input_files: Sequence[str]) -> None:
    paths = directory / "train.jsonl", directory / "val.jsonl"
    for path in paths:
        check_output_path(path, input_files)
    for path, records in zip(paths, splits, strict=True):
        _write_records(path, records)


def _write_records(path: Path, records: Iterable[Record]) -> None:
    with files.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        record_count = sum(bool(file.write(encode_json_line(record))) for record in records)
    log.info("wrote %d records to %s", record_count, path)
