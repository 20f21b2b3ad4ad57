"""A JSONL file that a long job appends to, and resumes after it is killed."""

import fcntl
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import translate_os_errors
from nemo_like_aligner.data.sources import Record


class JsonlAppender:
    def __init__(self, name: str) -> None:
        self.path = Path(name).expanduser()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b")
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"another job is writing {name}") from error
        except OSError as error:
            raise UserError(f"cannot write {name}: {error.strerror}") from error
        self._valid_size: int | None = None  # in bytes

    def read_existing_records(self) -> Iterator[Record]:
        """The existing records, without an incomplete last line. Exhaust the iterator before calling `append`."""
        self._file.seek(0)
        size = 0
        for line_number, line in enumerate(self._file, 1):
            if line.startswith(b"{") and not line.endswith(b"\n"):
                break
            try:
                record = dict(**json.loads(line)) if line.strip() else None
            except (ValueError, TypeError) as error:
                raise UserError(f"{self.path}, line {line_number} is not the output of an earlier run") from error
            size += len(line)
            yield from [] if record is None else [record]
        self._valid_size = size

    def append(self, records: Iterable[Record]) -> None:
        with translate_os_errors(f"write {self.path}"):
            if self._valid_size is not None:
                self._file.truncate(self._valid_size)
                self._valid_size = None
            self._file.writelines(encode_json_line(record) for record in records)
            self._file.flush()


def encode_json_line(record: Record) -> bytes:
    return json.dumps(record, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
