"""The fake CUDA device, and the host synchronizations of the engine on it."""

import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.core.heads import TopKHead
from nemo_like_aligner.distributed.context import DistributedContext, Supervisor
from nemo_like_aligner.engine.engine import Engine
from tests.fake_cuda import run_on_fake_cuda
from tests.fake_cuda.dispatch import state
from tests.harness import LAYOUTS
from tests.reference import ADAM, OUTPUT_HEAD, create_sample_batch


def collect_errors():
    def capture(function):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            function()

    dist.init_process_group("nccl", "env://")
    with torch.cuda.device(0):
        host, device = torch.ones(2), torch.ones(2, device="cuda")
        operations = {
            "mixed devices": lambda: host + device,
            "device index on the host": lambda: host[device.long()],
            "item in a capture": lambda: capture(device.sum().item),
            "tolist in a capture": lambda: capture(device.tolist),
            "copy in a capture": lambda: capture(device.cpu),
            "host tensor in NCCL": lambda: dist.all_reduce(host),
            "host scalar": lambda: device * host.sum(),
            "device tensor in NCCL": lambda: dist.all_reduce(device),
            "host tensor in gloo": lambda: dist.all_reduce(host, group=dist.new_group(backend="gloo")),
        }
        errors = {}
        for name, operation in operations.items():
            try:
                operation()
            except RuntimeError as error:
                errors[name] = str(error).partition(":")[0]
    return errors


def test_the_fake_device_rejects_what_a_gpu_rejects():
    errors, _ = run_on_fake_cuda(1, collect_errors)
    assert errors == {
        **dict.fromkeys(["mixed devices", "device index on the host"], "Expected all tensors to be on the same device"),
        **dict.fromkeys(
            ["item in a capture", "tolist in a capture", "copy in a capture"],
            "operation not permitted when stream is capturing",
        ),
        "host tensor in NCCL": "No backend type associated with device type cpu",
    }


def compute_loss(outputs, batch):
    """Calls every method of a micro-batch that must not synchronize."""
    weights = batch.expand_to_tokens(batch.per_row["weight"] / batch.trained_lengths.clamp(min=1))
    row_sums = batch.sum_by_row(outputs["logprobs"] * weights * batch.get_trained("scale"))
    group_count = row_sums.new_ones(()) * len(batch.get_groups())
    return {"loss": -row_sums.sum(), "groups": group_count, "rows": batch.per_token["scale"].sum() * 0 + len(batch)}


def reduce_top_k(logprobs, candidate_logprobs, ids, batch):
    return {"logprobs": logprobs + (candidate_logprobs * batch.top_k_columns["weights"]).sum(1)}


def fetch_top_k_columns(batch):
    ids = batch.tokens[batch.loss_mask].unsqueeze(1) // torch.arange(1, 4)
    return {"ids": ids, "weights": ids / 100}


def count_synchronizations(directory):
    """By dtype and micro-batch size: the synchronization count, the terms, and the loss computed on the host."""
    distributed = DistributedContext(0, 1, torch.device("cuda:0"), "env://", Supervisor(sys.exit))
    batch, results = create_sample_batch(), {}
    batch = batch.with_row_columns(weight=torch.arange(len(batch)) / 10, group=torch.arange(len(batch)) // 2)
    batch = replace(batch.with_token_columns(scale=batch.positions / 100), fetch_top_k_columns=fetch_top_k_columns)
    with distributed.activate():
        for dtype, head in [(torch.float32, TopKHead("ids", reduce_top_k)), (torch.bfloat16, OUTPUT_HEAD)]:
            for size in (1, 4):
                options = replace(LAYOUTS["one"], dtype=dtype, micro_batch_size=size, forward_micro_batch_size=size)
                engine = Engine(distributed, open_checkpoint(str(directory)), options, ADAM)
                state.counts.clear()
                outputs = engine.forward(batch, head)
                terms, _ = engine.train_step(batch, head, compute_loss)
                assert outputs["logprobs"].is_cpu and all(type(value) is float for value in terms.values())
                expected = compute_loss(outputs, batch)["loss"].item()
                results[dtype, size] = state.counts["synchronizations"], terms, expected
    return results


def test_synchronizations_do_not_grow_with_the_micro_batch_count(policy):
    results, _ = run_on_fake_cuda(1, count_synchronizations, policy)
    for dtype in (torch.float32, torch.bfloat16):
        assert results[dtype, 1][0] == results[dtype, 4][0]
    for _, terms, expected_loss in results.values():
        assert (terms["groups"], terms["rows"]) == (7, 13)
        assert terms["loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert_close(results[torch.float32, 1][1], results[torch.float32, 4][1], atol=0, rtol=1e-4)
