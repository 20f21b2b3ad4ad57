"""The engine against transformers, in every layout."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from nemo_like_aligner.checkpoints import tensor_files
from nemo_like_aligner.checkpoints.loader import open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.distributed.parallel_config import ModelOptions, ParallelConfig
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.optimizer import OptimizerOptions
from nemo_like_aligner.kernels import get_kernels
from nemo_like_aligner.rewards.scorer import create_reward_head
from tests.harness import LAYOUTS, ON_GPU, mark_slow_except, run_on_ranks
from tests.models import compute_reference_rewards
from tests.reference import (
    ADAM,
    CLOSE,
    OUTPUT_HEAD,
    compute_loss,
    compute_reference_outputs,
    create_sample_batch,
    create_training_batches,
    train_reference_model,
)


def run_all_forward_passes(distributed, options, policies, reward_model):
    batch = create_sample_batch()
    outputs = [
        Engine(distributed, open_checkpoint(str(directory)), options).forward(batch, OUTPUT_HEAD)
        for directory in policies
    ]
    scorer = Engine(distributed, open_checkpoint(str(reward_model)), options, head_width=1)
    order = torch.randperm(len(batch))
    rewards = [
        scorer.forward(x, create_reward_head(scorer.checkpoint.pad_id))["scores"]
        for x in (batch, batch.select(order), batch.select([3]))
    ]
    return outputs, rewards, order


@pytest.mark.parametrize("layout", mark_slow_except(LAYOUTS, "one", "dp2", "tp2_pp2_sp"))
def test_logprobs_entropy_and_rewards_equal_transformers(layout, policy, untied_policy, reward_model):
    options, batch, policies = LAYOUTS[layout], create_sample_batch(), [policy, untied_policy]
    outputs, (rewards, reordered, single), order = run_on_ranks(
        options.layout.rank_count, run_all_forward_passes, options, policies, reward_model
    )
    for directory, actual in zip(policies, outputs, strict=True):
        assert_close(actual, compute_reference_outputs(AutoModelForCausalLM.from_pretrained(directory), batch), **CLOSE)
    assert_close(rewards, compute_reference_rewards(reward_model, batch.get_rows()), **CLOSE)
    assert_close(reordered, rewards[order], **CLOSE)
    assert_close(single, rewards[3:4], **CLOSE)


def train_and_save(distributed, options, adam, directory, output_directory):
    get_kernels(distributed.device.type).block_logit_count = 1  # several blocks, as in a large model
    tensor_files.SHARD_BYTES = 30_000  # several files
    engine = Engine(distributed, open_checkpoint(str(directory)), options, adam)
    metrics = []
    for batch in create_training_batches():
        engine.forward(batch, OUTPUT_HEAD)  # offloads the optimizer, if enabled
        metrics.append(engine.train_step(batch, OUTPUT_HEAD, compute_loss)[0])
    engine.save(output_directory)
    return metrics


TRAINING_LAYOUTS = LAYOUTS | {
    "recompute_uniform": replace(LAYOUTS["tp2_pp2_sp"], recompute_method="uniform", micro_batch_size=2),
    "recompute_block": replace(LAYOUTS["pp3"], recompute_method="block", recompute_layer_count=1, micro_batch_size=1),
}
TRAINING_CASES = mark_slow_except(
    [(layout, model) for layout in TRAINING_LAYOUTS for model in ("policy", "untied_policy")],
    *[(layout, "policy") for layout in ("one", "dp2", "recompute_uniform")],
    *[(layout, "untied_policy") for layout in ("tp2", "recompute_block")],
)


@pytest.mark.parametrize(("layout", "model"), TRAINING_CASES)
def test_two_steps_and_the_export_equal_transformers_with_adamw(layout, model, request, tmp_path):
    options, directory = TRAINING_LAYOUTS[layout], request.getfixturevalue(model)
    adam = replace(ADAM, offload=model == "policy")
    metrics = run_on_ranks(options.layout.rank_count, train_and_save, options, adam, directory, tmp_path / "hf")
    expected, expected_metrics = train_reference_model(AutoModelForCausalLM.from_pretrained(directory))
    assert_close(metrics, expected_metrics, atol=1e-5, rtol=1e-4)
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values())
    assert_close(exported.state_dict(), expected.state_dict(), **CLOSE)


@pytest.mark.parametrize("layout", mark_slow_except(["dp2", "tp2_pp2_sp"], "dp2"))
def test_bf16_approximates_fp32(layout, policy, tmp_path):
    options = replace(LAYOUTS[layout], dtype=torch.bfloat16)
    metrics = run_on_ranks(options.layout.rank_count, train_and_save, options, ADAM, policy, tmp_path / "hf")
    assert_close(metrics, train_reference_model(AutoModelForCausalLM.from_pretrained(policy))[1], atol=0, rtol=0.05)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "hf").dtype == torch.bfloat16


def score_before_and_after_reordering(distributed, options, directory):
    scorer = Engine(distributed, open_checkpoint(str(directory)), options, head_width=1)
    before = scorer.forward(create_sample_batch(), create_reward_head(scorer.checkpoint.pad_id))
    return before, scorer.optimize_for_inference().forward(
        create_sample_batch(), create_reward_head(scorer.checkpoint.pad_id)
    )


@pytest.mark.parametrize("layout", mark_slow_except(["one", "tp2_pp2_sp"], "one"))
def test_a_reward_model_with_reordered_weights_equals_the_original(layout, reward_model):
    options = replace(LAYOUTS[layout], dtype=torch.bfloat16)
    before, after = run_on_ranks(options.layout.rank_count, score_before_and_after_reordering, options, reward_model)
    assert_close(after, before, atol=0.02 * before["scores"].abs().max().item(), rtol=0)


def train_many_small_steps(distributed, directory, output_directory):
    adam = OptimizerOptions(lr=1e-3, min_lr=1e-3, total_steps=20)
    engine = Engine(distributed, open_checkpoint(str(directory)), replace(LAYOUTS["one"], dtype=torch.bfloat16), adam)
    for _ in range(20):
        engine.train_step(create_training_batches()[1], OUTPUT_HEAD, compute_loss)
    engine.save(output_directory)


def test_master_weights_keep_steps_that_bf16_would_round_away(policy, tmp_path):
    """Norm weights are near 1, where bf16's spacing of 0.004 or more rounds away a step of 0.001."""
    run_on_ranks(1, train_many_small_steps, policy, tmp_path / "hf")
    before, after = (AutoModelForCausalLM.from_pretrained(x, dtype=torch.bfloat16) for x in (policy, tmp_path / "hf"))
    assert (after.model.norm.weight - before.model.norm.weight).abs().max() > 0.01


def step_with_nan(distributed, directory):
    engine = Engine(distributed, open_checkpoint(str(directory)), LAYOUTS["pp2"], ADAM)
    batch = create_sample_batch()
    before = engine.forward(batch, OUTPUT_HEAD)
    with pytest.raises(UserError, match="not finite"):
        engine.train_step(batch, OUTPUT_HEAD, lambda outputs, _: {"loss": outputs["logprobs"].sum() * torch.nan})
    return before, engine.forward(batch, OUTPUT_HEAD)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(policy):
    assert_close(*run_on_ranks(2, step_with_nan, policy), atol=0, rtol=0)


def measure_largest_collective(distributed, directory):
    class CollectiveRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "c10d":
                sizes.extend(leaf.numel() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            return op(*args, **(kwargs or {}))

    engine, sizes = Engine(distributed, open_checkpoint(str(directory)), LAYOUTS["one"], ADAM), []
    with CollectiveRecorder():
        engine.train_step(create_training_batches()[1], OUTPUT_HEAD, compute_loss)
    return max(sizes)


@pytest.mark.skipif(ON_GPU, reason="the copy is gloo's, and a dispatch mode disables torch.compile")
def test_a_single_rank_passes_neither_weights_nor_gradients_through_a_collective(policy):
    assert run_on_ranks(1, measure_largest_collective, policy) == 1  # the gradient norm


def train_with_saved_logits(distributed, directory, byte_limits):
    kernels, batch, results = get_kernels(distributed.device.type), create_training_batches()[0], []
    kernels.block_logit_count = 1  # two blocks
    for byte_limit in byte_limits:
        kernels.saved_logit_bytes = byte_limit
        engine = Engine(distributed, open_checkpoint(str(directory)), LAYOUTS["one"], ADAM)
        results.append([engine.train_step(batch, OUTPUT_HEAD, compute_loss)[0] for _ in range(2)])
    return results


def test_saved_logits_give_the_gradient_of_recomputed_logits(policy):
    first_block_bytes = 4 * 256 * int(create_training_batches()[0].loss_mask.sum())
    none, first_block, both = run_on_ranks(1, train_with_saved_logits, policy, (0, first_block_bytes, 2**30))
    assert_close([first_block, both], [none, none], atol=0, rtol=1e-5 * ON_GPU)


def train_with_and_without_equal_counts(distributed, directory, layout):
    """The batches leave a rank with fewer micro-batches that can be split, that cannot be split, and with none."""
    batch, results = create_sample_batch(), []
    grouped = batch.with_row_columns(group=torch.arange(len(batch)).clamp(min=6))
    for equalize in (False, True):
        options = replace(layout, equalize_micro_batches=equalize, micro_batch_size=2)
        engine = Engine(distributed, open_checkpoint(str(directory)), options, ADAM)
        calls, counts, steps = [], [], []
        engine.model.register_forward_pre_hook(lambda *_, calls=calls: calls.append(None))
        for rows in (batch, grouped, batch.select([1])):
            step = engine.train_step(rows, OUTPUT_HEAD, compute_loss)
            steps.append([step, [parameter.detach().cpu().clone() for parameter in engine.model.parameters()]])
            counts.append(len(set(distributed.all_gather_objects(len(calls)))))
            calls.clear()
        results.append((steps, counts))
    return results


@pytest.mark.parametrize("pp", mark_slow_except([1, 2], 1))
def test_equalized_micro_batch_counts_give_the_same_gradients(pp, policy):
    options = ModelOptions(ParallelConfig(2 * pp, pp=pp))
    default, equalized = run_on_ranks(2 * pp, train_with_and_without_equal_counts, policy, options)
    assert (default[1], equalized[1]) == ([2, 2, 2], [1, 1, 1])  # distinct counts among the ranks
    assert_close(equalized[0], default[0], **CLOSE)
