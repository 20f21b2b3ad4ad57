"""Imports of the user's Python files and modules."""

import importlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nemo_like_aligner.common.errors import UserError


def import_object(target: str) -> Any:
    """`target` is path/to/file.py:name or module:name."""
    location, _, name = target.rpartition(":")
    path = _extend_search_path(location)
    if location.endswith(".py") and getattr(module := sys.modules.get(path.stem), "__file__", None) == str(path):
        return getattr(module, name)  # a plugin must run only once
    return runpy.run_path(str(path))[name] if location.endswith(".py") else pkgutil.resolve_name(target)


def import_plugins(locations: Iterable[str]) -> None:
    """Import files as regular modules, so that each runs once and the ranks can unpickle its classes."""
    for location in locations:
        path, is_file = _extend_search_path(location), location.endswith(".py")
        try:
            module = importlib.import_module(path.stem if is_file else location)
            if is_file and not path.samefile(getattr(module, "__file__", None) or os.devnull):
                raise ImportError(f"another module is named {path.stem}; rename the file")
        except Exception as error:
            raise UserError(f"plugins: cannot import {location}: {type(error).__name__}: {error}") from error


def _extend_search_path(location: str) -> Path:
    """As `python` does: a file can import from its directory, and a module from the working directory."""
    path = Path(location).expanduser().absolute()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    return path
