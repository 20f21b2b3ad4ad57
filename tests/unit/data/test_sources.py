"""Every file type yields the same records."""

import csv
import gzip
import json

import datasets
import pandas
import pytest

from nemo_like_aligner.data.sources import Source, read_records


def create_user_turn(text):
    return {"role": "user", "content": text}


def create_assistant_turn(text):
    return {"role": "assistant", "content": text}


DIALOGUE = [
    create_user_turn("hi"),
    create_assistant_turn("cat"),
    create_user_turn("more"),
    create_assistant_turn("dog"),
]


RECORDS = [{"q": 'é, "007"\nx\u2028', "a": "007", "turns": DIALOGUE[:1]}, {"q": "b;c", "a": "1.50", "turns": DIALOGUE}]


def write_csv(path, delimiter):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        rows = [RECORDS[0], *({**x, "turns": json.dumps(x["turns"])}.values() for x in RECORDS), ["", "", ""]]
        csv.writer(file, delimiter=delimiter).writerows(rows)


LINES = "\ufeff" + "\r\n\r\n  ".join(json.dumps(x, ensure_ascii=False) for x in RECORDS)
WRITERS = {
    "a.jsonl": lambda path: path.write_bytes(LINES.encode()),
    "lines.json": lambda path: path.write_bytes(LINES.encode()),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "a.json": lambda path: path.write_text("\n" + json.dumps(RECORDS, indent=2)),
    "a.csv": lambda path: write_csv(path, ","),
    "semicolons.csv": lambda path: write_csv(path, ";"),
    "a.tsv": lambda path: write_csv(path, "\t"),
    "pandas.csv.gz": lambda path: pandas.DataFrame(RECORDS).to_csv(path),
    "datasets.csv": lambda path: datasets.Dataset.from_list(RECORDS).to_csv(path),
    "a.parquet": lambda path: pandas.DataFrame(RECORDS).to_parquet(path),
    "saved": lambda path: datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)).save_to_disk(path),
    "repository": lambda path: (path.mkdir(), pandas.DataFrame(RECORDS).to_parquet(path / "train.parquet")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_source_type_yields_the_same_records(name, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    WRITERS[name](tmp_path / name)
    actual = [record for _, record in read_records(Source(str(tmp_path / name), fields={"prompt": "q"}))]
    assert actual == [{"prompt": x["q"], "a": x["a"], "turns": x["turns"]} for x in RECORDS]


@pytest.mark.parametrize("table", ['Prompt, Completion\na, " b"', "prompt,completion\na, b"])
def test_a_space_after_the_comma_is_text_unless_the_header_has_one(table, tmp_path):
    (tmp_path / "a.csv").write_text(table)
    ((_, record),) = read_records(Source(str(tmp_path / "a.csv")))
    assert (record["prompt"], record["completion"]) == ("a", " b")
