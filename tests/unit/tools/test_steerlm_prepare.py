"""The SteerLM scripts that convert datasets to chat records and regression records."""

import gzip
import json

import pytest

from nemo_like_aligner import cli
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.data.steerlm_attributes import HELPSTEER, SYSTEM_PROMPT, create_chat_record
from tests.harness import read_jsonl
from tests.models import write_records

HEADER = f"<extra_id_0>System\n{SYSTEM_PROMPT}\n"


def create_message(name, parent, role, **labels):
    lists = {"name": [*labels, "spam"], "value": [*labels.values(), 1.0]} if labels else None
    return {"message_id": name, "parent_id": parent, "role": role, "text": name.upper(), "labels": lists}


def run_preprocess(command, directory, *flags):
    cli.run(command, ["-dir", str(directory), *map(str, flags)])
    return [read_jsonl(directory / name) for name in ("train.jsonl", "val.jsonl")]


def test_open_assistant_as_flat_messages_and_as_trees(tmp_path):
    flat = [
        create_message("d", "c", "assistant"),  # before its parent
        create_message("a", None, "prompter", quality=1.0),
        create_message("b", "a", "assistant", humor=0.3, quality=0.9),
        create_message("c", "b", "prompter"),
        create_message("e", "a", "assistant", toxicity=0.0),
        create_message("orphan", "missing", "assistant", quality=0.5),
        create_message("no replies", None, "prompter"),
    ]

    def create_tree(node):
        labels = node["labels"] and {k: {"value": x} for k, x in zip(*node["labels"].values(), strict=True)}
        return node | {
            "labels": labels,
            "replies": [create_tree(x) for x in flat if x["parent_id"] == node["message_id"]],
        }

    trees = "\n".join(json.dumps({"prompt": create_tree(x)}) for x in flat if not x["parent_id"])
    (tmp_path / "2023-04-12_oasst_all.trees.jsonl.gz").write_bytes(gzip.compress(trees.encode()))
    from_trees = run_preprocess("preprocess_openassistant_data", tmp_path)
    splits = run_preprocess(
        "preprocess_openassistant_data", tmp_path, "--input-file", write_records(tmp_path / "flat", flat)
    )
    turns = [
        ("User", "A", None),
        ("Assistant", "B", "quality:4,humor:1"),
        ("User", "C", None),
        ("Assistant", "D", None),
    ]
    assert splits == from_trees
    assert max(splits, key=len) == [
        create_chat_record(turns),
        create_chat_record([turns[0], ("Assistant", "E", "toxicity:0")]),
    ]

    chats = write_records(tmp_path / "chats", max(splits, key=len))
    cli.run("process_to_regression_format", ["--input-file", str(chats), "--output-file", str(tmp_path / "rated")])
    text = HEADER + "<extra_id_1>User\nA\n<extra_id_1>Assistant\n{}\n<extra_id_2>"
    assert read_jsonl(tmp_path / "rated") == [
        {"text": text.format("B"), "label": [4, -100, 1] + [-100] * 6},
        {"text": text.format("E"), "label": [-100, 0] + [-100] * 7},
    ]


def test_helpsteer_from_local_files(tmp_path):
    rated = [
        {"prompt": f"p{row // 2}", "response": "r", **dict(zip(HELPSTEER, range(5), strict=True))} for row in range(80)
    ]
    source = write_records(tmp_path / "rated.jsonl", rated)
    train, validation = run_preprocess("preprocess_helpsteer_data", tmp_path, "--input-file", source)
    assert train[0]["conversations"][1]["label"] == "helpfulness:0,correctness:1,coherence:2,complexity:3,verbosity:4"
    prompts = [{record["conversations"][0]["value"] for record in split} for split in (train, validation)]
    assert [len(x) for x in prompts] == [38, 2] and not set.intersection(*prompts)
    splits = run_preprocess(
        "preprocess_helpsteer2_data", tmp_path, "--input-file", source, "--validation-file", source, "-oh"
    )
    assert [len(split) for split in splits] == [80, 80] and splits[0][0]["conversations"][1]["label"] == "helpfulness:0"

    pair = {"prompt": "p", "response_1": "a", "response_2": "b", "preference_strength": -2}
    write_records(source, [pair | {"split": "train"}, pair | {"split": "val"}])
    expected = [create_chat_record([("User", "p", None), ("Assistant", x, "quality:-2")]) for x in "ab"]
    assert run_preprocess("preprocess_helpsteer2_data", tmp_path, "--input-file", source, "-pref") == [expected] * 2
    with pytest.raises(UserError, match="is an input"):
        run_preprocess(
            "preprocess_helpsteer2_data", tmp_path, "--input-file", source.rename(tmp_path / "val.jsonl"), "-pref"
        )
