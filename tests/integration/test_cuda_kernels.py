"""The CUDA kernels, as far as a CPU can check them: in Triton's interpreter, and compiled for an H100."""

import importlib
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.inference import SamplingParams, StopCriteria
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.engine import attention, logprobs
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.inference import sampler
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.inference.pipeline_communicator import PipelineCommunicator
from nemo_like_aligner.kernels import get_kernels
from nemo_like_aligner.kernels.interface import ACTIVATIONS, apply_swiglu
from nemo_like_aligner.kernels.kv_cache import KVCache, PagedAttention
from tests.fake_cuda.kernels import enable_triton_interpreter
from tests.harness import LAYOUTS, run_in_subprocess, run_on_ranks
from tests.models import make_sentences
from tests.reference import compute_reference_attention

TRITON_MODULE = "nemo_like_aligner.kernels.triton_attention"


def import_interpreted_kernels():
    """Irreversible, so call it in a separate process."""
    enable_triton_interpreter()
    sys.modules.pop(TRITON_MODULE, None)
    return importlib.import_module(TRITON_MODULE)


def run_both_attentions(head_count, head_size, window, split_count):
    kernels, lengths = import_interpreted_kernels(), [1, 32, 33, 150]
    kernels.MAX_SPLITS = split_count
    torch.manual_seed(0)
    table = torch.randperm(25).view(5, 5)
    rows = [torch.randn(length, 2, head_count + 2, head_size) for length in lengths]
    caches = [KVCache(torch.empty(2 * 2 * 25 * 2 * 32 * head_size), range(3, 5), 2, head_size) for _ in range(2)]
    for cache in caches:
        cache.zero_pages(25)
        for pages, row in zip(table, rows, strict=False):
            positions = torch.arange(len(row) - 1)
            cache.write(4, (pages[positions // 32], positions % 32), row[:-1, :, -2], row[:-1, :, -1])
    last_tokens = torch.stack([row[-1] for row in [*rows, rows[0]]])
    lengths = torch.tensor([*lengths, 0])  # the last row is padding
    qkv = last_tokens[:, :, :-2], last_tokens[:, :, -2], last_tokens[:, :, -1]
    portable = PagedAttention(caches[0], lengths[:4], table[:4])(4, window, *(x[:4] for x in qkv))
    triton = kernels.TritonAttention(caches[1].pointer, 3, lengths, table)(4, window, *qkv)
    expected = torch.stack([compute_reference_attention(row, window)[-1] for row in rows])
    return expected, portable, triton, [x.storage for x in caches]


@pytest.mark.parametrize(
    ("head_count", "head_size", "window", "split_count"),
    [(1, 64, None, 1), (3, 8, None, 4), (7, 48, 40, 2), (17, 16, 1, 2)],
)
def test_both_paged_attentions_equal_the_formula_and_store_the_same(head_count, head_size, window, split_count):
    expected, portable, triton, storages = run_in_subprocess(
        run_both_attentions, head_count, head_size, window, split_count
    )
    assert_close([portable, triton], [expected, torch.cat([expected, 0 * expected[:1]])])
    assert_close(*storages, atol=0, rtol=0)


@pytest.mark.parametrize(("dtype", "head_count", "head_size"), [("bf16", 4, 128), ("fp32", 3, 8)])
def test_the_kernels_compile_for_an_h100(dtype, head_count, head_size, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = importlib.import_module(TRITON_MODULE)
    sizes = {
        "G": 8,
        "R": head_count,
        "D": head_size,
        "PADDED_R": 16,
        "PADDED_D": max(head_size, 16),
        "PAGE": 32,
        "SPLITS": 4,
    }
    types = dict.fromkeys(["cache_pointer", "lengths", "table"], "*i64") | dict.fromkeys(sizes, "constexpr")
    types |= dict.fromkeys(["queries", "keys", "values", "output"], f"*{dtype}") | {
        "partials": "*fp32",
        "scale": "fp32",
    }
    code = {}
    for kernel in (kernels._store_kv, kernels._attend_split, kernels._merge_splits):
        names = kernel.arg_names
        signature, constants = {x: types.get(x, "i32") for x in names}, {x: sizes[x] for x in names if x in sizes}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        code[kernel] = triton.compile(source, GPUTarget("cuda", 90, 32)).asm
    assert all(x["cubin"] for x in code.values())
    if dtype == "bf16":  # uses tensor cores, and asynchronous 16-byte loads from the cache
        assert "mma.sync" in code[kernels._attend_split]["ptx"] and "cp.async.cg" in code[kernels._attend_split]["ptx"]


class SynchronizationRecorder(TorchDispatchMode):
    """Records the operators that would block a GPU's host or break a CUDA graph: reads, and copies from the host."""

    NAMES = ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select")

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.operators += [name for name in self.NAMES if name in str(function)]
        return function(*arguments, **(options or {}))


def use_cuda_decoding(kernels):
    """Gives the CPU kernels the decode path of CUDA: padded batches, Triton, and several steps per host read."""
    kernels.pads_decode_batch, kernels.decode_steps_per_sync = True, 4
    kernels.create_decode_attention = get_kernels("cuda").create_decode_attention


def generate_on_both_paths(distributed, directory, options):
    import_interpreted_kernels().MAX_SPLITS = 1
    checkpoint = open_checkpoint(str(directory))
    tokenizer, engine = Tokenizer(checkpoint), Engine(distributed, checkpoint, options)
    inference = ColocatedInferenceEngine(engine)
    prompts = Batch.from_rows(tokenizer.encode([*make_sentences(3, seed=5), "the cat sat " * 9]))
    prompts = prompts.with_row_columns(max_new_tokens=torch.tensor([3, 12, 99, 12]))
    stops = StopCriteria(tokenizer, list("aeioutrsn0123456789 "))
    sampling = SamplingParams(stops, 12, 99, min_new_tokens=5, top_k=50, repetition_penalty=1.3, max_running=3)

    def run_two_turns():
        first = inference.generate(prompts, sampling, (1,))
        with inference.open_multi_turn_session(1, replace(sampling, max_new_tokens=6), (2,)) as session:
            turn = session.generate({0: first.get_rows()[3].tolist()})[0]
            turn = session.generate({0: [*turn.tokens, 5]})[0]
        return first.lengths, first.tokens, first.per_token, first.per_row["ended"], turn.tokens, turn.logprobs

    portable = run_two_turns()
    use_cuda_decoding(get_kernels("cpu"))
    return portable, run_two_turns()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [("mistral", "one"), ("gpt2", "one"), ("qwen3", "tp2_pp2_sp")])
def test_padded_batches_and_multi_step_decoding_give_the_samples_of_the_cpu_path(family, layout, families):
    options = LAYOUTS[layout]
    portable, cuda_path = run_on_ranks(options.layout.rank_count, generate_on_both_paths, families[family][0], options)
    assert portable[3].any() and not portable[3].all()
    assert_close(cuda_path, portable, atol=1e-5, rtol=0)


def record_synchronizations(distributed, directory):
    """Triton's interpreter reads tensors on the host, so its kernels are skipped."""
    importlib.import_module(TRITON_MODULE).TritonAttention.__call__ = lambda self, layer, window, queries, *_: queries
    use_cuda_decoding(get_kernels("cpu"))
    get_kernels("cpu").top_p_candidate_count = get_kernels("cuda").top_p_candidate_count
    checkpoint, forward, synchronizations = open_checkpoint(str(directory)), PipelineCommunicator.forward, []

    def record_forward(self, micro_batches):
        with SynchronizationRecorder() as mode:
            results = forward(self, micro_batches)
        synchronizations.append((len(micro_batches), mode.operators))
        return results

    PipelineCommunicator.forward = record_forward
    sampling = SamplingParams(
        StopCriteria(Tokenizer(checkpoint)), 9, 99, 9, temperature=0.7, top_p=0.9, repetition_penalty=1.3
    )
    inference = ColocatedInferenceEngine(Engine(distributed, checkpoint, LAYOUTS["one"]))
    inference.generate(Batch.from_rows([[5, 6], [7], [8]]), sampling, ())
    return synchronizations


def test_decode_steps_never_synchronize_the_host(policy):
    prefill, *decoding = run_on_ranks(1, record_synchronizations, policy)
    assert prefill[1] and decoding == [(4, []), (4, [])]


def list_fused_calls(row_count):
    def create_random(*shape):
        return torch.randn(row_count, *shape)

    columns, integers = torch.randint(300, (row_count, 2)), torch.arange(row_count).unsqueeze(1)
    per_token = create_random(2), create_random(1) + 6, create_random(1), create_random(1)
    return [
        (ACTIVATIONS["swiglu"], [create_random(1, 12).requires_grad_()]),
        (ACTIVATIONS["relu2"], [create_random(1, 12).requires_grad_()]),
        *(
            (
                attention._rotate,
                [create_random(2, 3, 8).requires_grad_(), create_random(1, 1, x), create_random(1, 1, x)],
            )
            for x in (4, 8)
        ),
        *((logprobs._reduce_block, [create_random(300), *x]) for x in ((1.0, False), (0.7, True))),
        *(
            (logprobs._compute_grad_logits, [create_random(300), 0.7, columns, *per_token, x])
            for x in (None, create_random(1))
        ),
        (sampler._reduce_blocks, [create_random(300)]),
        (sampler._sample_tokens, [create_random(300), create_random(2), integers, integers]),
    ]


def test_each_fused_function_is_one_graph_and_equals_the_eager_function():
    def run_with_gradient(function, arguments):
        first = arguments[0].detach().clone().requires_grad_(arguments[0].requires_grad)
        output = function(first, *arguments[1:])
        return [output, *(torch.autograd.grad(output.sin().sum(), first) if first.requires_grad else ())]

    torch.manual_seed(0)
    trace = partial(torch.compile, dynamic=True, fullgraph=True, backend="aot_eager")
    for function, arguments in list_fused_calls(5):
        source = apply_swiglu if function is ACTIVATIONS["swiglu"] else getattr(function, "__wrapped__", function)
        assert_close(run_with_gradient(trace(source), arguments), run_with_gradient(function, arguments))
