"""The keys of a command, derived from its config classes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import yaml

from nemo_like_aligner.common.config import Config, join_key


@dataclass(frozen=True)
class Option:
    default: Any
    description: str


@dataclass(frozen=True)
class Schema[C: Config]:
    root: type[C]
    # By field name, at any depth: the class of a section, or the value of a field that has no key.
    bindings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def options(self) -> dict[str, Option]:
        options, configs = {}, list(self._list_configs(self.root, ""))
        for config_class, parent_key in configs:
            for name, key in config_class.get_keys(parent_key).items():
                if not self._get_section_class(config_class, name):
                    info = config_class.model_fields[name]
                    options[key] = Option(info.default, info.description or "")
        for config_class, parent_key in configs:
            for base in reversed(config_class.__mro__):
                for relative_key, default in vars(base).get("DEFAULTS", {}).items():
                    key = join_key(parent_key, relative_key.format(block=config_class.BLOCK))
                    options[key] = replace(options[key], default=default)
        return dict(sorted(options.items()))

    def parse_values(self, values: Mapping[str, Any]) -> C:
        """`values` has a resolved value for every key."""

        def parse_section(config_class: Any, parent_key: str) -> Any:
            bindings = {**self.bindings, "key_prefix": parent_key and f"{parent_key}."}
            fields = {name: value for name, value in bindings.items() if name in config_class.model_fields}
            for name, key in config_class.get_keys(parent_key).items():
                if section_class := self._get_section_class(config_class, name):
                    fields[name] = parse_section(section_class, key)
                elif values[key] is not None or self.options[key].default is not None:
                    fields[name] = values[key]
            return config_class.validate_fields(fields, parent_key)

        return parse_section(self.root, "")

    def format_help(self) -> str:
        return "\n".join(f"{key}={format_value(x.default)}\n    {x.description}" for key, x in self.options.items())

    def _list_configs(self, config_class: type[Config], parent_key: str) -> Iterator[tuple[type[Config], str]]:
        """In post-order, so that an outer config's defaults replace an inner one's."""
        for name, key in config_class.get_keys(parent_key).items():
            if section_class := self._get_section_class(config_class, name):
                yield from self._list_configs(section_class, key)
        yield config_class, parent_key

    def _get_section_class(self, config_class: type[Config], name: str) -> type[Config] | None:
        info = config_class.model_fields[name]
        return self.bindings.get(name, info.annotation) if info.is_required() else None


def format_value(value: Any) -> str:
    """Format as in an override."""
    text = yaml.safe_dump([value], default_flow_style=True, width=2**16).strip()[1:-1]
    return value if isinstance(value, str) and value.startswith("${") else text
