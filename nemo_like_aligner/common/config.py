"""The base class of all configs: frozen pydantic models whose fields are bound to Hydra keys."""

from collections.abc import Mapping
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from nemo_like_aligner.common.errors import UserError

Text = Annotated[str, Field(min_length=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
AtLeastTwo = Annotated[int, Field(ge=2)]
Port = Annotated[int, Field(ge=1, le=65535)]


def option(default: Any, description: str, *, key: str | None = None) -> Any:
    """Declare a field that a key sets. `default` may be an interpolation; `key` replaces `prefix.field_name`."""
    return Field(default, description=description, json_schema_extra={"key": key})


def section(key: str | None = None) -> Any:
    """Declare a nested config, whose keys are under `key`. "" adds no level, and "/name" starts at the root."""
    return Field(json_schema_extra={"key": key})


class Config(BaseModel):
    """The class argument `prefix` precedes the keys of the fields that the class declares."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    BLOCK: ClassVar[str] = ""  # replaces {block} in keys
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}  # by key; they replace the defaults of inherited and nested fields
    KEYS: ClassVar[Mapping[str, str]] = {}  # by field name

    def __init_subclass__(cls, prefix: str = "") -> None:
        super().__init_subclass__()

    @classmethod
    def __pydantic_init_subclass__(cls, prefix: str = "", **_: Any) -> None:
        keys = {name: key for base in cls.__mro__[:0:-1] for name, key in vars(base).get("KEYS", {}).items()}
        for name, field in cls.model_fields.items():
            if name in get_annotations(cls) and isinstance(extra := field.json_schema_extra, dict):
                keys[name] = join_key(prefix, name) if extra["key"] is None else str(extra["key"])
        cls.KEYS = keys

    @classmethod
    def get_keys(cls, parent_key: str = "") -> dict[str, str]:
        """Map field names to full keys, for this config nested under `parent_key`."""
        return {name: join_key(parent_key, key.format(block=cls.BLOCK)) for name, key in cls.KEYS.items()}

    @classmethod
    def validate_fields(cls, fields: Mapping[str, Any], parent_key: str) -> Self:
        """Construct the config, or raise a UserError with the key, the value and the accepted values."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            if not (first := error.errors()[0])["loc"]:  # a ValueError from a check of several fields
                raise UserError(f"{parent_key or 'the config'}: {first['msg'].removeprefix('Value error, ')}") from None
            name = str(first["loc"][0])
            key, field = cls.get_keys(parent_key).get(name, join_key(parent_key, name)), cls.model_fields.get(name)
            if field is None:
                raise UserError(f"unknown key {key}; expected one of {', '.join(cls.model_fields)}") from None
            causes = dict.fromkeys(x["msg"][0].lower() + x["msg"][1:] for x in error.errors() if x["loc"][0] == name)
            message = f"{key}={fields.get(name)!r} is invalid: {', or '.join(causes)}\n  {key}: {field.description}"
            raise UserError(message) from None

    def get_values(self, parent_key: str = "") -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, key in self.get_keys(parent_key).items():
            value = getattr(self, name)
            values |= value.get_values(key) if isinstance(value, Config) else {key: value}
        return values

    def replace_values(self, values: Mapping[str, Any], parent_key: str = "") -> Self:
        update = {}
        for name, key in self.get_keys(parent_key).items():
            value = getattr(self, name)
            update[name] = value.replace_values(values, key) if isinstance(value, Config) else values.get(key, value)
        return self.model_copy(update=update)


def join_key(parent_key: str, key: str) -> str:
    return key[1:] if key.startswith("/") else ".".join(filter(None, (parent_key, key)))


def nest_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """{"a.b": 1} -> {"a": {"b": 1}}"""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        node, (*parents, name) = tree, key.split(".")
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree


def require_value[T](value: T | None, key: str, description: str) -> T:
    if value is None:
        raise UserError(f"{key} is not set: set it to {description}")
    return value


class BatchConfig(Config):
    global_batch_size: PositiveInt = option(64, "Examples in an optimizer step; a pair counts once")
    micro_batch_size: PositiveInt | None = option(None, "Maximum examples in a micro-batch; null: sized by tokens")

    def model_post_init(self, _: object) -> None:
        if (size := self.micro_batch_size or 0) > self.global_batch_size:
            raise ValueError(f"micro_batch_size={size} must not exceed global_batch_size={self.global_batch_size}")
