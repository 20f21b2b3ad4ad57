"""`nemo-like-aligner NAME OVERRIDES`, and the scripts under examples/."""

import logging
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import Any

import yaml

from nemo_like_aligner.common import UserError, import_plugins
from nemo_like_aligner.common.config import nest_values
from nemo_like_aligner.config.loader import compose_values, parse_arguments, read_plugins
from nemo_like_aligner.launch.processes import prepare_environment
from nemo_like_aligner.launch.rank import configure_logging
from nemo_like_aligner.tools.steerlm import command as steerlm

log = logging.getLogger(__name__)
SLOW_IMPORTS = ("torch", "numpy", "safetensors")
# These commands take flags instead of overrides.
STEERLM_TOOLS = {
    "preprocess_openassistant_data": "Convert OpenAssistant to SteerLM's chat records.",
    "preprocess_helpsteer_data": "Convert HelpSteer to SteerLM's chat records.",
    "preprocess_helpsteer2_data": "Convert HelpSteer2 to SteerLM's chat records.",
    "process_to_regression_format": "Convert labelled chat records to a regression model's records.",
    "attribute_annotate": "Label chat records with a regression reward server.",
}
TOOLS = {"doctor": "Check that this installation works.", "report": "Write one HTML page about one or more runs."}


def run(name: str, arguments: Sequence[str]) -> None:
    """Run a command. An invalid override raises UserError."""
    prepare_environment(shares_cores="ppo" in name)  # an actor and its critic work concurrently
    configure_logging(name, verbose=True)
    if name in STEERLM_TOOLS:
        steerlm.run_command(name, STEERLM_TOOLS[name], arguments)
    elif name in TOOLS:
        pkgutil.resolve_name(f"{__package__}.tools.{name}.command:main")(TOOLS[name], arguments)
    else:
        _run_hydra_command(name, arguments)


def main(name: str | None = None) -> None:
    arguments = sys.argv[1:]
    name = name or (arguments.pop(0).removesuffix(".py") if arguments else "")
    if name in ("", "-h", "--help"):
        print(f"usage: nemo-like-aligner NAME [key=value ...]\n\n{_format_commands()}\n\n`NAME --help` lists its keys.")
        sys.exit(0 if name else 2)
    # A background job inherits an ignored SIGINT, but Triton handles it regardless, so the launcher must too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run(name, arguments)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run_hydra_command(name: str, arguments: Sequence[str]) -> None:
    if name not in _load_commands():
        import_plugins(read_plugins(arguments))
    if not (command := _load_commands().get(name)):
        raise UserError(f"unknown command {name}; expected one of these:\n{_format_commands()}")
    if (flags := parse_arguments(arguments)).help:
        print(f"usage: nemo-like-aligner {name} [--config-path DIR --config-name NAME] [key=value ...]\n")
        return print(f"{command.description}\n\n{command.schema.format_help()}")
    config, unused_keys = command.load_config(arguments)
    if flags.cfg:
        _, values = compose_values(command.schema, command.config_name, arguments, resolve=flags.resolve)
        return print(yaml.safe_dump(nest_values(values)))
    if unused_keys:
        log.info("these keys have no effect here: %s", ", ".join(unused_keys))
    pkgutil.resolve_name(f"{__package__}.jobs.commands:start_job")(name, config)


def _load_commands() -> dict[str, Any]:
    """Importing torch takes seconds, which --help and config errors should not. It must follow prepare_environment."""
    if sys.version_info < (3, 15):
        return pkgutil.resolve_name(f"{__package__}.jobs.commands:get_commands")()
    mode, import_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda parent, name, _: name.startswith(SLOW_IMPORTS) and __package__ in str(parent))
    sys.set_lazy_imports("all")
    try:
        return pkgutil.resolve_name(f"{__package__}.jobs.commands:get_commands")()
    finally:
        sys.set_lazy_imports(mode)
        sys.set_lazy_imports_filter(import_filter)


def _format_commands() -> str:
    descriptions = {name: command.description for name, command in _load_commands().items()} | STEERLM_TOOLS | TOOLS
    return "\n".join(f"  {name:33} {description}" for name, description in descriptions.items())
