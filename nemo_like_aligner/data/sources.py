"""Records from files and Hub datasets, each with its location for error messages."""

import ast
import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import LFS_POINTER, get_first_line, translate_read_errors

Record = dict[str, Any]
ReadNext = Callable[[], Record]  # consumes the next record, for a format whose example spans two
PREPARED_DATA_HINT = (
    "pre-packed and mmap data are not supported, because rows are packed at run time: name the JSONL file that they "
    "were made from, and omit data_impl and packed_sequence"
)
LIST_OF_TURNS = re.compile(r"""\[\s*{\s*["'](role|content|from|value)["']\s*:""")
FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".gz", ".parquet", ".txt")


@dataclass(frozen=True)
class Source:
    path: str  # a file, or a dataset's directory or Hub id
    weight: float | None = None
    max_samples: int | None = None
    fields: Mapping[str, str] = field(default_factory=dict)  # the format's field name -> the record's
    split: str = "train"  # `split` and `name` apply only to a dataset
    name: str | None = None


def read_records(source: Source) -> Iterator[tuple[str, Record]]:
    """Drops null fields, because tables store missing values as null."""
    is_empty = True
    for location, record in _read_source(source):
        if not isinstance(record, dict):
            raise UserError(f"{location}: a record must be an object with named fields, not {type(record).__name__}")
        for key in source.fields.values():
            if key not in record:
                raise UserError(f"{location}: `fields` names `{key}`, but the record has only {', '.join(record)}")
        unmapped = {name: x for name, x in record.items() if name not in source.fields.values()}
        renamed = unmapped | {name: record[key] for name, key in source.fields.items()}
        yield location, {name: x for name, x in renamed.items() if x is not None}
        is_empty = False
    if is_empty:
        raise UserError(f"{source.path} has no records")


def _read_source(source: Source) -> Iterator[tuple[str, Any]]:
    """Text files are not read by `datasets`, which reports no line numbers and converts "007" to 7."""
    name, path = source.path, Path(source.path).expanduser()
    if path.suffix in (".npy", ".bin", ".idx") or Path(f"{path}.idx").exists() > path.exists():
        raise UserError(f"{name}: {PREPARED_DATA_HINT}")
    if path.suffix == ".parquet":
        import pyarrow.parquet

        with translate_read_errors(path, "a Parquet file"):
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
            yield from _add_locations(name, "row", (row for batch in batches for row in batch.to_pylist()))
    elif path.is_dir() or not (path.exists() or path.suffix in FILE_SUFFIXES or name.startswith(("/", ".", "~"))):
        yield from _add_locations(name, "row", _load_dataset(source, path))
    else:
        try:
            with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
                is_csv = Path(path.name.lower().removesuffix(".gz")).suffix in (".csv", ".tsv")
                yield from (_read_csv if is_csv else _read_json)(name, file)
        except UnicodeDecodeError as error:
            raise UserError(f"{name} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _add_locations(name: str, unit: str, records: Any) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, {unit} {index}", record) for index, record in enumerate(records, 1))


def _load_dataset(source: Source, path: Path) -> Any:
    import datasets  # takes a second, and most runs do not need it

    try:
        if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(str(path))
            return dataset[source.split] if isinstance(dataset, dict) else dataset
        return datasets.load_dataset(str(path) if path.is_dir() else source.path, source.name, split=source.split)
    except Exception as error:  # `datasets` raises many exception types
        message = f"{source.path} is neither a file nor a reachable dataset with a split `{source.split}`"
        raise UserError(f"{message}: {get_first_line(error)}") from error


def _read_json(name: str, file: TextIO) -> Iterator[tuple[str, Any]]:
    """Reads JSON Lines, or one array."""
    is_first = True
    for line_number, line in enumerate(file, 1):
        if not line.strip():
            continue
        is_array, is_first = is_first and line.lstrip().startswith("["), False
        try:
            value = json.loads(line + file.read() if is_array else line.rstrip("\n"))
        except (json.JSONDecodeError, RecursionError) as error:
            if line.startswith(LFS_POINTER.decode()):
                raise UserError(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull`") from error
            reason, offset = getattr(error, "msg", "nested too deeply"), getattr(error, "lineno", 1) - 1
            hint = "a file must have one object on each line, or one array"
            raise UserError(f"{name}, line {line_number + offset}: not JSON ({reason}); {hint}") from error
        yield from _add_locations(name, "record", value) if is_array else [(f"{name}, line {line_number}", value)]


def _read_csv(name: str, file: TextIO) -> Iterator[tuple[str, Record]]:
    csv.field_size_limit(2**31 - 1)
    first_lines = [file.readline()]  # up to the header
    while first_lines[-1].isspace():
        first_lines.append(file.readline())
    delimiter = max(",;\t", key="".join(first_lines).count)
    has_spaces = f"{delimiter} " in "".join(first_lines)  # otherwise a cell's leading space is part of its text
    rows = csv.reader(itertools.chain(first_lines, file), delimiter=delimiter, strict=True, skipinitialspace=has_spaces)
    header: list[str] = []
    line_number = 1
    try:
        for cells in rows:
            location, line_number = f"{name}, line {line_number}", rows.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if len(names := list(filter(None, header))) > len(set(names)):
                    raise UserError(f"{location}: the header has a duplicate column name")
            elif any(cells[len(header) :]):
                raise UserError(f"{location}: {len(cells)} cells, but the header has {len(header)}: {header}")
            else:
                cells += [""] * (len(header) - len(cells))
                record = {key: _parse_cell(cell, location) for key, cell in zip(header, cells, strict=False) if key}
                yield location, {key.lower(): x for key, x in record.items()} | record  # `Prompt` also defines `prompt`
    except csv.Error as error:
        raise UserError(f"{name}, line {line_number}: not CSV ({error})") from error


def _parse_cell(text: str, location: str) -> Any:
    """Returns text, except for a list of turns: in JSON, or as pandas or NumPy (without commas) prints it."""
    if not LIST_OF_TURNS.match(text):
        return text or None
    for parse in (json.loads, lambda x: ast.literal_eval(re.sub(r"}\s+{(?=')", "}, {", x))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    raise UserError(f"{location}: a cell starts like a list of turns, but is not JSON")
