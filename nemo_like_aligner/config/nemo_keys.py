"""NeMo-Aligner's keys that no config class declares: aliases, unsupported features, and keys with no effect."""

import difflib
import fnmatch
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nemo_like_aligner.common import UserError

TABLES = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
ALIASES, DUPLICATES, BLOCKS = TABLES["aliases"], TABLES["duplicates"], TABLES["dataset_blocks"]
SUPPORTED_VALUES = {key.format(dataset=x): values for key, values in TABLES["supported_values"].items() for x in BLOCKS}
UNUSED = {pattern.format(dataset=block) for pattern in TABLES["unused"].split() for block in BLOCKS}
PREPACKED_HINT = "rows are packed on the fly, so remove this key and name the original JSONL file"
HINTS = {"data_impl": PREPACKED_HINT, "packed_sequence": PREPACKED_HINT}


def resolve_aliases(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    resolved = {key: value for key, value in values.items() if key in defaults}
    for key, value in values.items():
        if key not in defaults and value != "???":
            prefix, name = _split_role_prefix(key)
            matches = (x for pattern in ALIASES.get(name, []) for x in fnmatch.filter(defaults, prefix + pattern))
            target = next(matches, key)
            if target != key and resolved.get(target) not in (defaults[target], value):
                raise UserError(f"{key}={value} is an alias of {target}={resolved.get(target)}: set only one")
            resolved[target] = value
    return resolved


def find_unused_keys(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """Return the accepted keys that have no effect. Raise for an unknown key or an unsupported value."""
    unused_keys = []
    for key, value in ((key, value) for key, value in values.items() if key not in defaults):
        prefix, name = _split_role_prefix(key)
        if children := fnmatch.filter(defaults, f"{key}.*"):
            raise UserError(f"{key}={value!r} is invalid: set a key under it, such as {children[0]}")
        if name in DUPLICATES and (originals := fnmatch.filter(defaults, prefix + DUPLICATES[name])):
            if str(value) != str(values.get(originals[0])):
                raise UserError(f"{key}={value} only repeats {originals[0]}={values.get(originals[0])}: set that key")
        elif name == "model.output_sequence" and value == (f"{prefix}model.loss_clip_val" in defaults):
            pass  # true in a critic, false in a reward model
        elif name in SUPPORTED_VALUES:
            if value in SUPPORTED_VALUES[name]:
                continue
            hint = HINTS.get(name.rpartition(".")[2], f"expected {' or '.join(map(str, SUPPORTED_VALUES[name]))}")
            raise UserError(f"{key}={value} is not supported: {hint}")
        elif not any(fnmatch.fnmatchcase(name, pattern) for pattern in UNUSED):
            (closest,) = difflib.get_close_matches(key, defaults, n=1, cutoff=0)
            raise UserError(f"unknown key {key}; the nearest is {closest}, and --help lists all keys")
        unused_keys.append(key)
    return unused_keys + _find_unused_critic_keys(values, defaults)


def _find_unused_critic_keys(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """An in-process critic uses the actor's layout, and a separately started critic has its own config."""
    if values.get("remote_critic_rm.in_process") or values.get("actor.remote_critic_rm.in_process"):
        pattern = r"critic\.(trainer\.(devices|num_nodes)|model\.(tensor|pipeline)_model_parallel_size)"
    elif "remote_critic_rm.in_process" in values:
        pattern = r"critic\..*"
    else:
        return []
    return [key for key, value in values.items() if re.fullmatch(pattern, key) and defaults.get(key, value) != value]


def _split_role_prefix(key: str) -> tuple[str, str]:
    name = key.removeprefix("actor.").removeprefix("critic.")
    return key.removesuffix(name), name
