"""The members of a .nemo, read in place from its tar file or from the directory that it was extracted to."""

import io
import tarfile
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import yaml

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import translate_read_errors

CONFIG_FILE = "model_config.yaml"
GZIP_MAGIC = b"\x1f\x8b"


class Member(NamedTuple):
    label: str  # for error messages
    path: Path
    offset: int
    size: int

    def map_bytes(self, start: int = 0, length: int | None = None) -> np.ndarray:
        length = self.size if length is None else length
        if start < 0 or start + length > self.size:
            raise UserError(f"{self.label} is truncated: it has {self.size} bytes of {start + length}")
        return np.memmap(self.path, np.uint8, "c", self.offset + start, (length,)) if length else np.empty(0, np.uint8)

    def read(self) -> bytes:
        return self.map_bytes().tobytes()

    def translate_read_errors(self, expected: str) -> AbstractContextManager[None]:
        return translate_read_errors(self.path, expected, self.label, self.offset)


class Archive:
    def __init__(self, source: str) -> None:
        self.source, path = source, Path(source).expanduser()
        if path.is_dir():
            self.members = self._list_directory(path)
        else:
            with translate_read_errors(path, "a .nemo file (for a Hugging Face model, pass its directory)"):
                self.members = self._list_tar(path)
        with self[CONFIG_FILE].translate_read_errors("YAML"):
            self.config: dict[str, Any] = dict(**yaml.safe_load(self[CONFIG_FILE].read()))

    def __getitem__(self, name: str) -> Member:
        if name not in self.members:
            raise UserError(f"{self.source} has no {name}")
        return self.members[name]

    def _list_directory(self, directory: Path) -> dict[str, Member]:
        paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
        return {name: Member(f"{self.source}/{name}", path, 0, path.stat().st_size) for name, path in paths.items()}

    def _list_tar(self, path: Path) -> dict[str, Member]:
        with path.open("rb") as file:
            is_compressed = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        with tarfile.open(path, "r:gz" if is_compressed else "r:") as tar:
            if is_compressed or any(entry.issparse() for entry in tar):
                self._extracted = tempfile.TemporaryDirectory(prefix="nemo-")  # deleted with this object
                try:
                    tar.extractall(self._extracted.name, filter="data")
                except tarfile.FilterError as error:
                    raise UserError(f"{self.source} is unsafe to unpack: {error}") from error
                except OSError as error:
                    raise UserError(f"cannot unpack {self.source} in {self._extracted.name}: {error}") from error
                return self._list_directory(Path(self._extracted.name))
            if tar.offset + tarfile.BLOCKSIZE > path.stat().st_size:  # tarfile treats truncation as the archive's end
                raise ValueError("the archive has no end marker")
            entries = {PurePosixPath(entry.name).as_posix(): entry for entry in tar if entry.isfile()}
        return {name: Member(f"{name} in {self.source}", path, x.offset_data, x.size) for name, x in entries.items()}


class ArchiveWriter(tarfile.TarFile):
    def add_member(self, name: str, content: bytes | io.BytesIO) -> None:
        stream = io.BytesIO(content) if isinstance(content, bytes) else content
        entry = tarfile.TarInfo(f"./{name}")
        entry.size = stream.getbuffer().nbytes
        stream.seek(0)
        self.addfile(entry, stream)

    def add_config(self, config: dict[str, Any]) -> None:
        self.add_member(CONFIG_FILE, yaml.safe_dump(config, sort_keys=False).encode())
