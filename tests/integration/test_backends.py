"""The selection of backends, with Transformer Engine and Apex importable. Their kernels need a GPU, and are not run."""

import importlib
import importlib.machinery
import multiprocessing
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.reference import train_reference_model

APEX = ["apex", "amp_C", "fused_weight_gradient_mlp_cuda"]


class CudaOnlyClass(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return CudaOnlyClass(name, (), {"__module__": cls.__module__})

    def __call__(cls, *args, **kwargs):
        raise RuntimeError(f"{cls.__module__}.{cls.__name__} needs CUDA")


class StubModule(types.ModuleType):
    """Every attribute is a class that can be subclassed, and that raises when it is called."""

    __version__ = "2.11.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("pytorch", "common", "recipe", "distributed", "ops"):
            return importlib.import_module(f"{self.__name__}.{name}")
        return CudaOnlyClass(name, (), {"__module__": self.__name__})


class StubFinder:
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, *_):
        if name.partition(".")[0] in self.packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return StubModule(spec.name)

    def exec_module(self, module):
        pass


def select_backends_and_train(packages, policy, rendezvous):
    """megatron-core looks for the packages at import, so it is imported again."""
    sys.meta_path.insert(0, StubFinder(packages))
    stale_prefixes = "megatron", "nemo_like_aligner", "tests.reference", *packages
    for name in [x for x in sys.modules if x.startswith(stale_prefixes)]:
        del sys.modules[name]
    with patch.object(torch.cuda, "device_count", lambda: 1):  # with no GPU, this import hides both packages
        importlib.import_module("nemo_like_aligner.distributed")
    backends, engine, layout, distributed = (
        importlib.import_module(f"nemo_like_aligner.{name}")
        for name in ("engine.backends", "engine.engine", "distributed.parallel_config", "distributed.context")
    )
    reference = importlib.import_module("tests.reference")
    from nemo_like_aligner.checkpoints.loader import open_checkpoint

    cases = [("cuda", True), ("cuda", False), ("cpu", True)]
    descriptions = [
        str(backends.select_backends(torch.device(device_type), use_extensions))
        for device_type, use_extensions in cases
    ]
    rank = distributed.DistributedContext(0, 1, torch.device("cpu"), rendezvous, distributed.Supervisor(sys.exit))
    with rank.activate():
        model = engine.Engine(
            rank, open_checkpoint(str(policy)), layout.ModelOptions(layout.ParallelConfig(1)), reference.ADAM
        )
        steps = [
            model.train_step(x, reference.OUTPUT_HEAD, reference.compute_loss)[0]
            for x in reference.create_training_batches()
        ]
        return descriptions, steps


def test_a_cpu_rank_and_the_opt_out_get_pytorch_where_the_fused_packages_are_importable(policy, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        arguments = ["transformer_engine", "transformer_engine_torch", *APEX], policy, (tmp_path / "store").as_uri()
        (on_gpu, opted_out, on_cpu), steps = process.submit(select_backends_and_train, *arguments).result()
    assert on_gpu == "Transformer Engine layers, Transformer Engine Adam, fused gradient accumulation"
    assert opted_out == on_cpu == "PyTorch layers, PyTorch Adam"
    _, expected = train_reference_model(AutoModelForCausalLM.from_pretrained(policy))
    assert steps == [pytest.approx(step, rel=1e-4) for step in expected]
