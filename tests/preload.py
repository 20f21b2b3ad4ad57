"""The fork server of a test process imports this module, so that its ranks do not repeat these imports."""

import gc
import importlib

from nemo_like_aligner.jobs.commands import get_commands
from tests.models import FAMILIES

MODULES = [
    *(f"nemo_like_aligner.jobs.{name}" for name in ("train", "generate", "compute_topk_logits", "serve")),
    *(f"nemo_like_aligner.models.{name}" for name in ("gpt2", "llama")),
    *(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES),
    "megatron.core.models.mimo.model.base",
    "tests.harness",
    "tests.reference",
    "zarr",
]

for module in MODULES:
    importlib.import_module(module)
get_commands()  # imports the algorithms
gc.freeze()  # a collection in a forked rank would copy the pages of these objects


def do_nothing(config, distributed):
    pass
