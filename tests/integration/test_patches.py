"""The patches of megatron-core must not be visible to user code."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from megatron.core.tensor_parallel import layers

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.inference import SamplingParams, StopCriteria
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.distributed import patches
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from tests.harness import LAYOUTS, ON_GPU, run_on_ranks
from tests.reference import ADAM, OUTPUT_HEAD, compute_loss, create_sample_batch


def list_replaced_functions():
    """Those that PyTorch itself did not define."""
    functions = {"zeros": torch.zeros, "tensor": torch.tensor, **vars(torch.cuda)}
    names = [name for name, x in functions.items() if str(getattr(x, "__module__", "")).startswith("nemo_like")]
    names += [name for name in ("zeros", "tensor") if functions[name] is not getattr(torch._C._VariableFunctions, name)]
    return names + [x for x in ("cuda", "type") if getattr(torch.Tensor, x) is not getattr(torch._C.TensorBase, x)]


def inspect_pytorch_around_engine_calls(distributed, directory):
    def inspect_and_compute_loss(outputs, _):
        results["in a loss function"] = list_replaced_functions()
        with ThreadPoolExecutor(1) as pool:
            results["in a thread during a step"] = pool.submit(list_replaced_functions).result()
        return compute_loss(outputs)

    engine, results = Engine(distributed, open_checkpoint(str(directory)), LAYOUTS["one"], ADAM), {}
    engine.train_step(create_sample_batch().select([1]), OUTPUT_HEAD, inspect_and_compute_loss)
    results["between calls"] = list_replaced_functions()
    sampling = SamplingParams(StopCriteria(Tokenizer(engine.checkpoint)), 2, 32)
    with ColocatedInferenceEngine(engine).open_multi_turn_session(1, sampling, ()) as session:
        session.generate({0: [5, 6]})
        results["in a session"] = list_replaced_functions()
    return results, {parameter.type() for parameter in engine.model.parameters()}


@pytest.mark.skipif(ON_GPU, reason="only a CPU rank is patched")
def test_user_code_in_a_cpu_rank_sees_an_unmodified_pytorch(policy):
    results, parameter_types = run_on_ranks(1, inspect_pytorch_around_engine_calls, policy)
    assert len(results) == 4 and not any(results.values()), results
    assert parameter_types == {"torch.FloatTensor"}


def test_megatron_is_restored_when_the_context_exits():
    original = dict(vars(layers))
    with pytest.raises(KeyError), patches.redirect_megatron_to_cpu():
        assert layers.torch.cuda.current_device() == "cpu"
        raise KeyError
    assert vars(layers) == original


def test_tensors_can_be_pickled_if_megatron_was_imported_first():
    code = "import megatron.core, nemo_like_aligner.distributed.context, pickle, torch"
    code += "; data = pickle.dumps(torch.arange(3)); print(pickle.loads(data).tolist(), b'nemo_like' in data)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[0, 1, 2] False\n"
