"""The checks that run on every rank."""

import importlib
import logging
import socket
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from nemo_like_aligner.common import UserError
from nemo_like_aligner.core import Batch, LogProbsHead, Outputs
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.distributed.parallel_config import ModelOptions, ParallelConfig
from nemo_like_aligner.engine import backends
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.memory import get_default_dtype
from nemo_like_aligner.engine.optimizer import OptimizerOptions
from nemo_like_aligner.tools.doctor import node, results
from nemo_like_aligner.tools.doctor.results import FAILED, OK, REINSTALL_HINT, WARNING, CheckReport, CheckResult

ELEMENT_COUNT = 2**22  # 16 MiB, enough to go through the same buffers as a model's gradients
NETWORK_HINT = "Between nodes, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME; NCCL_DEBUG=INFO logs details."
ENGINE_HINT = "If `doctor --no-transformer-engine` passes, set model.transformer_engine=false."
VOCAB_SIZE, ROW_LENGTHS, MAX_TP = 301, (45, 18, 31, 7), 8
# With the default eps, the first step depends only on the gradient's signs, which would hide an error in its magnitude.
ADAM = OptimizerOptions(lr=1e-2, total_steps=1, eps=1e-2, max_gradient_norm=0)


def run_rank_checks(config: tuple[bool, CheckReport], distributed: DistributedContext) -> None:
    def record_check(name: str, check: Callable[[], CheckResult], hint: str) -> bool:
        result = _reduce_results(results.run_check(check, hint), distributed)
        report.add_result(name, result, verbose=distributed.rank == 0)
        return result.status != FAILED

    transformer_engine, report = config
    logging.getLogger("nemo_like_aligner").setLevel(logging.ERROR)
    is_connected = record_check(results.COLLECTIVE, lambda: check_collective(distributed), NETWORK_HINT)
    record_check(results.BACKENDS, lambda: check_backends(distributed, transformer_engine), REINSTALL_HINT)
    if is_connected:
        hint = ENGINE_HINT if transformer_engine and distributed.device.type == "cuda" else REINSTALL_HINT
        record_check(results.LOGPROBS, lambda: check_model(distributed, transformer_engine, train=False), hint)
        record_check(results.TRAINING, lambda: check_model(distributed, transformer_engine, train=True), hint)


def check_collective(distributed: DistributedContext) -> CheckResult:
    host_count = len(set(distributed.all_gather_objects(socket.gethostname())))
    pattern = torch.arange(ELEMENT_COUNT, device=distributed.device).remainder(7).float()
    for _ in range(2):  # the first all-reduce also connects the ranks
        total, start_time = pattern * (distributed.rank + 1), time.monotonic()
        dist.all_reduce(total)
        is_correct = torch.equal(total, pattern * sum(range(distributed.size + 1)))
        elapsed_s = time.monotonic() - start_time
    text = f"an all-reduce of {total.nbytes >> 20} MiB by {dist.get_backend()}"
    text += f" over {distributed.size} rank(s) on {host_count} host(s)"
    if not is_correct:
        return CheckResult(FAILED, f"{text} is incorrect. Try NCCL_P2P_DISABLE=1, and test the GPU interconnect.")
    return CheckResult(OK, f"{text} takes {1000 * elapsed_s:.0f} ms")


def check_backends(distributed: DistributedContext, transformer_engine: bool) -> CheckResult:
    selected = backends.select_backends(distributed.device, transformer_engine)
    if transformer_engine and distributed.device.type == "cuda" and node.get_installed_version("transformer-engine"):
        try:  # megatron-core ignores a failed import
            importlib.import_module("transformer_engine.pytorch")
        except ImportError as error:
            cause = results.format_failure(error, "Install a build that matches this torch.")
            return CheckResult(WARNING, f"{selected}, because Transformer Engine fails to import: {cause}")
    return CheckResult(OK, str(selected))


def check_model(distributed: DistributedContext, transformer_engine: bool, *, train: bool) -> CheckResult:
    """Compares with transformers: log-probs (mean absolute error), or one optimizer step (maximum relative error)."""
    from nemo_like_aligner.checkpoints.loader import open_checkpoint

    default_dtype = distributed.run_on_rank_zero(lambda: get_default_dtype(distributed.device.type))
    layout = ParallelConfig(distributed.size, max(tp for tp in range(1, MAX_TP + 1) if distributed.size % tp == 0))
    errors = {}
    with tempfile.TemporaryDirectory(prefix="nemo_like_aligner-") as directory:
        model = _create_model(directory, layout.tp)
        batch = Batch.from_rows(torch.randint(VOCAB_SIZE, (length,)).tolist() for length in ROW_LENGTHS)
        batch = batch.with_token_columns(loss_mask=batch.positions > 0)
        expected = _run_reference_step(model, batch) if train else _compute_logprobs(model, batch).detach()
        for dtype in dict.fromkeys([torch.float32, default_dtype]):
            options = ModelOptions(
                layout, dtype, sequence_parallel=True, transformer_engine=transformer_engine, micro_batch_size=1
            )
            engine = Engine(distributed, open_checkpoint(directory), options, ADAM if train else None)
            actual = _run_engine_step(engine, batch) if train else engine.forward(batch, LogProbsHead())["logprobs"]
            errors[dtype] = (actual / expected - 1).abs().max() if train else (actual - expected).abs().mean()

    # On a GPU, Transformer Engine and NGC's PyTorch multiply fp32 in TF32, which has 3 bits more than bf16.
    tolerances = {torch.float32: 5e-3 if distributed.device.type == "cuda" else 1e-4, torch.bfloat16: 5e-2}
    subject = "the gradient norm and loss decrease" if train else "a tiny model's log-probs"
    summary = ", ".join(f"{error:.0e} in {str(dtype).removeprefix('torch.')}" for dtype, error in errors.items())
    if exceeded := [f"{tolerances[dtype]:.0e}" for dtype in errors if not errors[dtype] <= tolerances[dtype]]:  # or NaN
        raise UserError(f"{subject} differ from transformers' by {summary}; the tolerance is {' and '.join(exceeded)}")
    return CheckResult(OK, f"{subject} match transformers' within {summary}, at {layout}")


def _create_model(directory: str, tp: int) -> nn.Module:
    """Each rank creates the same random model, and saves it. Qwen3 with biases uses every module of a backend."""
    sizes: dict = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    sharded_sizes: dict = {"intermediate_size": 32 * tp, "num_attention_heads": 2 * tp, "num_key_value_heads": tp}
    config = transformers.Qwen3Config(**sizes, **sharded_sizes, attention_bias=True, initializer_range=0.1)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # constant norm weights and biases would hide swapped tensors
            parameter.data += 0.1 * torch.randn_like(parameter)
    config.save_pretrained(directory)
    save_file(model.state_dict(), f"{directory}/model.safetensors")  # save_pretrained writes only on rank 0
    return model


def _compute_logprobs(model: nn.Module, batch: Batch) -> Tensor:
    logprobs = torch.cat([model(row[None]).logits[0, :-1].log_softmax(1) for row in batch.get_rows()])
    return logprobs.gather(1, batch.tokens[batch.loss_mask, None]).squeeze(1)


def _run_reference_step(model: nn.Module, batch: Batch) -> Tensor:
    """Returns the gradient norm, and the decrease in loss after one update."""
    loss = -_compute_logprobs(model, batch).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    torch.optim.Adam(model.parameters(), ADAM.lr, ADAM.betas, ADAM.eps).step()
    return torch.stack([norm, loss + _compute_logprobs(model, batch).mean()]).detach()


def _run_engine_step(engine: Engine, batch: Batch) -> Tensor:
    def compute_loss(outputs: Outputs, _: Batch) -> dict[str, Tensor]:
        return {"loss": -outputs["logprobs"].sum() / batch.loss_mask.sum()}

    before, _ = engine.train_step(batch, LogProbsHead(), compute_loss)
    after = engine.evaluate(batch, LogProbsHead(), compute_loss)
    return torch.tensor([before["grad_norm"], before["loss"] - after["loss"]])


def _reduce_results(local_result: CheckResult, distributed: DistributedContext) -> CheckResult:
    """Returns the most severe result, from the lowest rank that has it."""
    try:
        rank_results = distributed.all_gather_objects(local_result)
    except RuntimeError:
        if local_result.status != FAILED:
            raise
        raise UserError(f"rank {distributed.rank}: {local_result.text}") from None  # its peers are still in the check
    worst = max(rank_results, key=lambda result: (result.status == FAILED, result.status != OK))
    names_rank = worst.status != OK and len(set(rank_results)) > 1
    return CheckResult(worst.status, f"rank {rank_results.index(worst)}: {worst.text}") if names_rank else worst
