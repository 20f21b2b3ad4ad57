"""Installs a package on top of the base image's PyTorch stack, and fails if that stack would change."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

# Compiled against one another, so that PyPI's build of one breaks the rest.
STACK = re.compile(r"torch|torchvision|numpy|(pytorch-)?triton|transformer-engine(-.+)?|apex|flash-attn")
# These import protobuf and other packages that the install may upgrade.
FUSED_MODULES = ("transformer_engine.pytorch", "apex.optimizers")


def get_installed_versions() -> dict[str, str]:
    packages = reversed(list(distributions()))  # the first on sys.path takes precedence, as in an import
    return {re.sub(r"[-_.]+", "-", package.name or "").lower(): package.version for package in packages}


def get_stack_pins() -> dict[str, str]:
    return {name: f"{name}=={version}" for name, version in get_installed_versions().items() if STACK.fullmatch(name)}


def get_import_error(module: str) -> str | None:
    result = subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True, text=True)
    return result.stderr if result.returncode else None


def run_pip_install(pins: list[str], *arguments: str) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*pins, sep="\n", file=file, flush=True)
        # Replaces NGC's PIP_CONSTRAINT, whose pins may exclude the versions in constraints.txt.
        environment = os.environ | {"PIP_CONSTRAINT": file.name}
        command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", *arguments]
        return subprocess.run(command, env=environment).returncode == 0


def install_requirement(constraints: Path, torch_index: str, requirement: str) -> None:
    tested_pins = constraints.read_text().splitlines()
    if "torch" not in get_stack_pins() and not run_pip_install(tested_pins, "--index-url", torch_index, "torch"):
        sys.exit("error: the base image has no torch, and pip could not install one from TORCH_INDEX_URL")
    base_pins = get_stack_pins()
    summary = ", ".join(sorted(base_pins.values()))
    importable = [module for module in FUSED_MODULES if get_import_error(module) is None]  # a build has no GPU
    print(f"keeping {summary}", flush=True)

    pins = [*base_pins.values(), *(pin for pin in tested_pins if pin.partition("==")[0] not in base_pins)]
    if not run_pip_install(pins, requirement):
        sys.exit(f"error: pip could not install {requirement} with {summary}. If they conflict, change BASE_IMAGE.")
    if changed := set(get_stack_pins().values()) ^ set(base_pins.values()):
        sys.exit(f"error: the install changed the base image's PyTorch stack: {', '.join(sorted(changed))}")
    for module in importable:
        if (error := get_import_error(module)) is not None:
            sys.exit(f"{error}error: the install broke the base image's {module}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("constraints", type=Path, help="tested versions; the base image's stack overrides them")
    parser.add_argument("torch_index", help="the index for torch, if the base image lacks it")
    parser.add_argument("requirement")
    install_requirement(**vars(parser.parse_args()))
