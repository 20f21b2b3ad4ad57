"""LoRA training on real ranks, with peft as the reference."""

from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from nemo_like_aligner.algorithms.reward_model import create_head
from nemo_like_aligner.checkpoints.adapter import TARGET_MODULES, Adapter
from nemo_like_aligner.checkpoints.loader import open_adapter, open_checkpoint
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.lora import LoraOptions
from nemo_like_aligner.rewards.scorer import create_reward_head
from tests.harness import LAYOUTS, mark_slow_except, run_on_ranks
from tests.models import FAMILIES, compute_reference_rewards, make_adapter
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

LORA_LAYOUTS = LAYOUTS | {"recompute": replace(LAYOUTS["tp2_pp2_sp"], recompute_method="uniform", micro_batch_size=2)}


def train_existing_adapters(distributed, options, pairs, target):
    results = []
    for index, (base, adapter) in enumerate(pairs):
        initial_adapter, model = open_adapter(str(adapter), open_checkpoint(str(base)))
        engine = Engine(distributed, model, options, ADAM, lora=LoraOptions(initial_adapter))
        metrics = [engine.train_step(batch, OUTPUT_HEAD, compute_loss)[0] for batch in create_training_batches()]
        engine.save(target / str(index))
        merged = Engine(distributed, open_checkpoint(str(adapter)), options)
        results.append(
            (
                metrics,
                *(x.forward(create_sample_batch(), OUTPUT_HEAD) for x in (engine.create_reference_model(""), merged)),
            )
        )
    return results


def check_against_peft(options, pairs, target):
    results = run_on_ranks(options.layout.rank_count, train_existing_adapters, options, pairs, target)
    for index, ((base, adapter), (metrics, base_outputs, merged)) in enumerate(zip(pairs, results, strict=True)):
        model = AutoModelForCausalLM.from_pretrained(base)
        assert_close(base_outputs, compute_reference_outputs(model, create_sample_batch()), **CLOSE)
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
        assert_close(merged, compute_reference_outputs(model, create_sample_batch()), **CLOSE)
        expected, expected_metrics = train_reference_model(model)
        assert_close(metrics, expected_metrics, atol=1e-5, rtol=1e-4)
        exported = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), target / str(index))
        assert_close(exported.state_dict(), expected.state_dict(), **CLOSE)


@pytest.mark.parametrize("layout", mark_slow_except(["tp2", "tp2_pp2_sp"], "tp2"))
def test_training_a_peft_adapter_on_every_family(layout, families, tmp_path):
    pairs = [(families[name][0], make_adapter(tmp_path / name, families[name][0])) for name in FAMILIES]
    check_against_peft(LAYOUTS[layout], pairs, tmp_path)


@pytest.mark.parametrize("layout", mark_slow_except(LORA_LAYOUTS, "dp2", "tp2_pp2_sp"))
def test_adapters_on_parts_of_fused_layers_and_on_one_stage_in_every_layout(layout, untied_policy, policy, tmp_path):
    parts = {"target_modules": ["q_proj", "v_proj", "o_proj", "up_proj"], "use_rslora": True}
    settings = [(untied_policy, parts), (policy, {"target_modules": ["k_proj"], "layers_to_transform": [0]})]
    settings += [(policy, {"target_modules": ["down_proj"], "layers_to_transform": [3]})]
    pairs = [(base, make_adapter(tmp_path / f"a{n}", base, **x)) for n, (base, x) in enumerate(settings)]
    check_against_peft(LORA_LAYOUTS[layout], pairs, tmp_path)


def train_new_adapters(distributed, options, sources, target):
    results, batch = [], create_sample_batch()
    for index, (source, head_width) in enumerate(sources):
        model = open_checkpoint(str(source))
        lora = LoraOptions(Adapter.create(model.spec, TARGET_MODULES, range(4), 3, 2.0, "xavier", 0))
        engine = Engine(
            distributed, model, options, ADAM, lora=lora, head_width=head_width, new_head=create_head(1, 32, 0, None)
        )
        output_head = create_reward_head(engine.checkpoint.pad_id) if head_width else OUTPUT_HEAD
        before = engine.forward(batch, output_head)
        for _ in range(2):
            engine.train_step(batch, output_head, lambda outputs, _: {"loss": next(iter(outputs.values())).sum()})
        engine.save(target / str(index))
        if bool(head_width) == bool(model.head):
            assert_close(engine.create_reference_model("").forward(batch, output_head), before, atol=1e-6, rtol=0)
        after = engine.forward(batch, output_head)
        assert all((after[name] - before[name]).abs().max() > 0.1 for name in after)
        reopened = Engine(distributed, open_checkpoint(str(target / str(index))), options, head_width=head_width)
        assert_close(reopened.forward(batch, output_head), after, **CLOSE)
        results.append(after)
    return results


@pytest.mark.parametrize("layout", mark_slow_except(["one", "tp2_pp2_sp"], "one"))
@torch.no_grad()
def test_new_adapters_load_in_peft_with_their_heads_and_a_previous_adapter(layout, families, tmp_path):
    (llama, llama_reward), (gpt2, _) = families["llama"], families["gpt2"]
    stacked = make_adapter(tmp_path / "first", llama, target_modules=["q_proj", "down_proj"])
    sources = [(llama, 0), (gpt2, 0), (stacked, 0), (llama, 1), (llama_reward, 1)]
    options, batch = LAYOUTS[layout], create_sample_batch()
    results = run_on_ranks(options.layout.rank_count, train_new_adapters, options, sources, tmp_path)
    for index, ((source, head_width), actual) in enumerate(zip(sources, results, strict=True)):
        directory = tmp_path / str(index)
        if head_width:
            base = AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
            model = PeftModel.from_pretrained(base, directory)
            assert_close(actual["scores"], torch.cat([model(row[None]).logits for row in batch.get_rows()]), **CLOSE)
        else:
            assert_close(
                actual, compute_reference_outputs(AutoPeftModelForCausalLM.from_pretrained(directory), batch), **CLOSE
            )


def compute_scores(distributed, directory):
    engine = Engine(distributed, open_checkpoint(str(directory)), LAYOUTS["one"], head_width=1)
    return engine.forward(create_sample_batch(), create_reward_head(engine.checkpoint.pad_id))["scores"]


def test_a_peft_reward_adapter_includes_its_head(policy, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(policy, num_labels=1)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = compute_reference_rewards(tmp_path / "merged", create_sample_batch().get_rows())
    assert_close(run_on_ranks(1, compute_scores, tmp_path / "adapter"), expected, **CLOSE)
