"""One-line errors for unreadable files, atomic writes, and the format version of the files of this package."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nemo_like_aligner.common.errors import UserError

LFS_POINTER = b"version https://git-lfs"
FORMAT_VERSION = 1
RESUME_DIRECTORY = "resume"
HEADER_KEY = "nemo_like_aligner"  # the key of the format header in a checkpoint's config


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def translate_os_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {action}: {error.strerror or error}") from error


@contextmanager
def translate_read_errors(path: Path, expected: str, label: str | None = None, offset: int = 0) -> Iterator[None]:
    """Libraries raise any exception type for a corrupt file. `label` and `offset` identify an archive's member."""
    with translate_os_errors(f"read {path}"), path.open("rb") as file:
        file.seek(offset)
        first_bytes = file.read(len(LFS_POINTER))
    if first_bytes == LFS_POINTER:
        raise UserError(f"{label or path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"{label or path} is truncated, damaged or not {expected}: {get_first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    with translate_read_errors(path, "a JSON object"):
        return dict(**json.loads(path.read_bytes()))


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True))


def get_temporary_path(target: Path) -> Path:
    """Where `target` is written before `commit_temporary_path`. Readers ignore this path."""
    return target.with_name(target.name + ".partial")


def remove_temporary_path(target: Path) -> None:
    shutil.rmtree(get_temporary_path(target), ignore_errors=True)
    get_temporary_path(target).unlink(missing_ok=True)


def commit_temporary_path(target: Path) -> None:
    """Syncs the temporary path and renames it to `target`. An existing directory is deleted only after that."""
    temporary_path, replaced = get_temporary_path(target), target.with_name(target.name + ".replaced")
    for path in [*temporary_path.rglob("*"), temporary_path]:
        _sync_path(path)
    remove_temporary_path(replaced)
    if target.is_dir():
        target.rename(get_temporary_path(replaced))
    temporary_path.replace(target)
    _sync_path(target.parent)
    remove_temporary_path(replaced)


def delete_directory(directory: Path) -> None:
    """Renames first, so that an interrupted deletion leaves no incomplete checkpoint at `directory`."""
    remove_temporary_path(directory)
    directory.rename(get_temporary_path(directory))
    remove_temporary_path(directory)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yields the temporary path of a file or directory, and commits it unless the block raises."""
    try:
        with translate_os_errors(f"write {target}"):
            remove_temporary_path(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            yield get_temporary_path(target)
            commit_temporary_path(target)
    finally:
        with suppress(OSError):
            remove_temporary_path(target)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_format_header(**entries: object) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **entries}


def read_format_header(header: dict[str, Any] | None, source: object) -> dict[str, Any]:
    """Empty for a checkpoint that another program wrote."""
    if header and header["format_version"] > FORMAT_VERSION:
        raise UserError(f"{source} was saved by a later release of nemo_like_aligner: upgrade to open it")
    return header or {}
