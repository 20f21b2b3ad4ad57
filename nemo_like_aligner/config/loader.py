"""Composes a command line with Hydra, and validates the result against a schema."""

import argparse
import copy
import operator
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.config import Config, nest_values
from nemo_like_aligner.config import nemo_keys
from nemo_like_aligner.config.schema import Schema

# NeMo-Aligner's config files use these.
RESOLVERS = {"multiply": operator.mul, "int_div": operator.floordiv, "subtract": operator.sub}


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Separate Hydra's flags from the overrides."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--cfg", "-c")
    for flags in (["--help", "-h"], ["--multirun", "-m"], ["--resolve"]):
        parser.add_argument(*flags, action="store_true")
    try:
        args, overrides = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from error
    if args.multirun:
        raise UserError("--multirun is not supported: start one run for each setting")
    if flag := next((override for override in overrides if override.startswith("-")), None):
        raise UserError(f"unknown flag {flag}: write overrides as key=value, and see --help for the keys")
    return argparse.Namespace(**vars(args), overrides=overrides)


def load_config[C: Config](schema: Schema[C], config_name: str, arguments: Sequence[str]) -> tuple[C, list[str]]:
    """Return the config, and the keys that were accepted but have no effect."""
    default_values, values = compose_values(schema, config_name, arguments)
    values = nemo_keys.resolve_aliases(values, default_values)
    unused_keys = nemo_keys.find_unused_keys(values, default_values)
    return schema.parse_values(values), unused_keys


def compose_values(schema: Schema, config_name: str, arguments: Sequence[str], *, resolve: bool = True) -> list[dict]:
    """Return the default and the actual value of each key. Without `resolve`, interpolations are kept."""
    args = parse_arguments(arguments)
    # A prompt is literal text, but Hydra's grammar would parse its commas, brackets and ${...}.
    prompts = [x for x in args.overrides if x.lstrip("+").startswith("prompt=") and "prompt" in schema.options]
    args.overrides = [override for override in args.overrides if override not in prompts]
    defaults = OmegaConf.create(nest_values({key: option.default for key, option in schema.options.items()}))
    with _isolate_hydra():
        trees = defaults, OmegaConf.merge(defaults, _compose_config(args, config_name, defaults))
        values = [dict(_flatten_tree(OmegaConf.to_container(x, resolve=resolve), schema.options)) for x in trees]
    if prompts:
        values[1]["prompt"] = _strip_quotes(prompts[-1].partition("=")[2])
    return values


def read_plugins(arguments: Sequence[str]) -> list[str]:
    """Read this key alone, for a command that a plugin defines."""
    with _isolate_hydra():
        plugins = _compose_config(parse_arguments(arguments), "config", OmegaConf.create()).get("plugins")
        return list(map(str, plugins if OmegaConf.is_list(plugins) else filter(None, [plugins])))


@contextmanager
def _isolate_hydra() -> Iterator[None]:
    """Restore Hydra's global state afterwards, since the caller may be a Hydra program too."""
    state = copy.deepcopy(Singleton.get_state())
    try:
        GlobalHydra.instance().clear()
        for name, resolver in RESOLVERS.items():
            OmegaConf.register_new_resolver(name, resolver, replace=True)
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except OverrideParseException as error:
        raise UserError(f"cannot parse the override {error.override.lstrip('+')}: {error}") from error
    except (HydraException, yaml.YAMLError, ValueError, OSError) as error:
        raise UserError("\n".join(filter(None, (str(error), str(error.__cause__ or ""))))) from error
    finally:
        Singleton.set_state(state)


def _compose_config(args: argparse.Namespace, config_name: str, defaults: DictConfig) -> DictConfig:
    # With "++" Hydra accepts any key. Unknown keys are reported afterwards, with the closest match.
    overrides = [x if x.startswith(("~", "hydra")) else "++" + x.lstrip("+") for x in args.overrides]
    name, path = args.config_name or config_name, args.config_path and os.path.abspath(args.config_path)
    if not path or name.removesuffix(".yaml") != config_name:  # a file may inherit them, but they must not replace it
        ConfigStore.instance().store(config_name, defaults)
    with hydra.initialize_config_dir(path, version_base="1.3") if path else hydra.initialize(version_base="1.3"):
        return hydra.compose(name, overrides)


def _flatten_tree(tree: Any, leaf_keys: Container[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value and f"{prefix}{name}" not in leaf_keys:
            yield from _flatten_tree(value, leaf_keys, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _strip_quotes(text: str) -> str:
    """Remove the one pair of quotes that Hydra's users put around a value."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
    return text[1:-1] if is_quoted else text
