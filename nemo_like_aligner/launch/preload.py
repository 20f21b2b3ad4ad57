"""Importing this module does a rank's slow imports, in two thirds of their normal time."""

import atexit
import gc
import importlib
import sys

gc.disable()  # each collection would traverse millions of long-lived objects
sys.modules["wandb"] = None  # type: ignore[assignment]  # megatron-core would import it for an unused feature
try:
    importlib.import_module("nemo_like_aligner.engine.engine")
    # TransformerConfig imports this on first use, which would take half a second in every forked rank.
    importlib.import_module("megatron.core.models.gpt.experimental_attention_variant_module_specs")
finally:
    del sys.modules["wandb"]
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # otherwise the Triton compiler's bindings report the frozen objects as leaks
