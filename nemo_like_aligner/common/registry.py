"""A table of named implementations, which register themselves when their module is imported."""

import pkgutil
from functools import cached_property
from importlib import import_module

from nemo_like_aligner.common.errors import UserError


class Registry[T]:
    """The first lookup imports every module of `builtin_package`, so no list names the built-in entries."""

    def __init__(self, kind: str, builtin_package: str) -> None:
        """`kind` names an entry in error messages, for example "model family"."""
        self._kind, self._builtin_package = kind, builtin_package
        self._entries: dict[str, T] = {}

    def register(self, name: str, value: T) -> None:
        if self._entries.setdefault(name, value) != value:
            raise UserError(f"the {self._kind} {name!r} is registered twice: use another name for one of them")

    def get(self, name: str) -> T:
        if name not in self:
            raise UserError(f"unknown {self._kind} {name!r}: use one of {', '.join(self.get_all())}")
        return self._entries[name]

    def get_all(self) -> dict[str, T]:
        """Sorted by name, so that the order does not depend on the order of imports."""
        return dict(sorted(self._entries_with_builtins.items()))

    def __contains__(self, name: object) -> bool:
        return name in self._entries_with_builtins

    @cached_property
    def _entries_with_builtins(self) -> dict[str, T]:
        for module in pkgutil.iter_modules(import_module(self._builtin_package).__path__):
            import_module(f"{self._builtin_package}.{module.name}")
        return self._entries
