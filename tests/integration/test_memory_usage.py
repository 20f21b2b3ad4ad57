"""The memory plan on real ranks, and the error when a rank runs out of memory."""

import resource
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch

from nemo_like_aligner import cli
from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.heads import LogProbsHead
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.memory import Device, Workload, estimate_footprint
from nemo_like_aligner.jobs.commands import get_commands
from nemo_like_aligner.jobs.model_setup import prepare_rank_model
from nemo_like_aligner.jobs.planning import fit_context_length
from nemo_like_aligner.launch.rank import PRELOAD_MODULE
from nemo_like_aligner.training.memory_plan import RUNTIME_BYTES
from tests.harness import LAYOUTS, run_on_ranks
from tests.models import FAMILIES, make_model
from tests.reference import ADAM, OUTPUT_HEAD, compute_loss, create_sample_batch


def compute_context_lengths(distributed, configs):
    setups = [fit_context_length(prepare_rank_model(config, distributed), distributed) for config in configs]
    return [setup.get_context_length() for setup in setups]


def test_a_server_limits_its_context_length_to_what_fits(tmp_path):
    model = make_model(tmp_path, labels=1, max_position_embeddings=2**24)
    command = get_commands()["serve_reward_model"]
    configs = [command.load_config([f"rm_model_file={model}", f"plan.device_memory_gib={x}"])[0] for x in (9999, 4)]
    full_length, limited_length = run_on_ranks(1, compute_context_lengths, configs)
    assert full_length == 2**24 and 4096 < limited_length < 2**22


def test_a_run_that_does_not_fit_stops_before_its_weights_load(policy, prompts, tmp_path, capfd):
    overrides = [f"model.restore_from_path={policy}", f"model.data.train_ds.file_path={prompts}"]
    overrides += ["model.global_batch_size=4", "plan.device_memory_gib=0.05", f"exp_manager.exp_dir={tmp_path}"]
    with pytest.raises(UserError, match="does not fit"):
        cli.run("train_gpt_sft", overrides)
    assert "rank 0 on" not in capfd.readouterr().err and not any(tmp_path.iterdir())


def test_the_runtime_estimate_covers_the_imports_of_a_rank():
    code = f"import {PRELOAD_MODULE}, psutil; print(psutil.Process().memory_info().rss)"
    assert int(subprocess.check_output([sys.executable, "-c", code])) < sum(RUNTIME_BYTES["cpu"])


def measure_allocations(distributed, options, directories):
    """Returns the bytes of the weights, the gradients and the optimizer state, by rank and then by model."""
    sizes = []
    for directory in directories:
        engine = Engine(distributed, open_checkpoint(str(directory)), options, ADAM)
        engine.train_step(create_sample_batch().select([1]), OUTPUT_HEAD, compute_loss)
        parameters = [shard.parameter for shard in engine._shards]
        gradients = [parameter.main_grad for parameter in parameters]
        states = [x for parameter in parameters for x in engine._optimizer.get_state(parameter)[1].values() if x.ndim]
        sizes.append([sum(x.nbytes for x in tensors) for tensors in (parameters, gradients, states)])
    return distributed.all_gather_objects(sizes)


def test_the_planned_weights_gradients_and_optimizer_state_match_the_allocations(families):
    options = replace(LAYOUTS["tp2_pp2_sp"], dtype=torch.bfloat16)
    directories = [families[name][0] for name in FAMILIES]
    for rank, sizes in enumerate(run_on_ranks(4, measure_allocations, options, directories)):
        for directory, measured in zip(directories, sizes, strict=True):
            workload = Workload(open_checkpoint(str(directory)).spec, options, 9, 9, is_trainable=True)
            planned = estimate_footprint(workload, Device("cpu", 0), stage=rank // 2)
            assert [planned.weights, planned.gradients, planned.optimizer] == pytest.approx(measured, rel=0.01)


def train_with_memory_limit(distributed, directory):
    engine = Engine(distributed, open_checkpoint(str(directory)), LAYOUTS["pp2"], ADAM)
    engine.train_step(create_sample_batch(), OUTPUT_HEAD, compute_loss)
    batch = Batch.from_rows(torch.randint(300, (10_000, 200))).with_row_columns(group=torch.zeros(10_000))
    batch = batch.with_token_columns(loss_mask=batch.positions > 0)
    if distributed.rank == 0:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, resource.RLIM_INFINITY))
    engine.train_step(batch, LogProbsHead(), compute_loss)


def test_an_out_of_memory_error_names_the_phase_and_the_key(policy):
    with pytest.raises(UserError, match=r"^test: rank 0 ran out of memory in a training step: lower model\.micro"):
        run_on_ranks(2, train_with_memory_limit, policy)
