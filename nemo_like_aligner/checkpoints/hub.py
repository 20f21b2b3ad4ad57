"""Resolving a source, which is a local directory or a Hugging Face Hub id, to a directory."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, IncompleteSnapshotError
from huggingface_hub.utils import disable_progress_bars

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import get_first_line

METADATA_FILES = ("*.json", "*.jinja", "*.txt", "*.model")


def fetch_directory(source: str, patterns: Sequence[str] = METADATA_FILES, revision: str | None = None) -> Path:
    """For a Hub id, downloads the files that match `patterns` and returns the snapshot directory."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if source.startswith(("/", ".", "~")) or source.endswith((".nemo", ".model")) or source.count("/") > 1:
        raise UserError(f"{source} does not exist")
    try:
        with nullcontext() if patterns is not METADATA_FILES and sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(source, revision=revision, allow_patterns=list(patterns)))
    except IncompleteSnapshotError as error:  # offline, and the cache has only the files that transformers requested
        return Path(error.snapshot_path)
    except (OSError, HFValidationError) as error:
        reason = get_first_line(error)
        raise UserError(f"{source} is neither a directory nor a reachable Hub model: {reason}") from error
