"""--help and config errors import no library that takes seconds."""

import subprocess
import sys

SCRIPT = """
import contextlib, sys
from nemo_like_aligner import UserError, cli
cli.run("run_ppo", ["--help"])
with contextlib.suppress(UserError):
    cli.run("run_ppo", ["actor.model.global_batch_size=0"])
print("\\n", *sys.modules)
"""


def test_help_and_config_errors_import_no_slow_library():
    modules = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).splitlines()[-1].split()
    slow_modules = {"transformers", "huggingface_hub", "megatron"}
    if sys.version_info >= (3, 15):  # which has lazy imports
        slow_modules |= {"torch", "numpy"}
    assert "nemo_like_aligner.algorithms.ppo" in modules and not slow_modules.intersection(modules)
