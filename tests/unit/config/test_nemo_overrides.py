"""The overrides and config files of NeMo-Aligner's users."""

import functools
import operator
import shlex

import pytest

from nemo_like_aligner.common.config import nest_values
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.config.nemo_keys import SUPPORTED_VALUES
from nemo_like_aligner.jobs.commands import get_commands

TP, PP = "++model.tensor_model_parallel_size=2", "++model.pipeline_model_parallel_size=2"
BATCH_SIZES, O2 = "++model.micro_batch_size=1 ++model.global_batch_size=8", "++model.megatron_amp_O2=True"
RECOMPUTE = "++model.activations_checkpoint_granularity=selective ++model.activations_checkpoint_method=uniform"
LR_SCHEDULE = "model.optim.sched.warmup_steps=10 model.optim.sched.constant_steps=0 model.optim.sched.min_lr=1e-7"
LOGGING = (
    "exp_manager.explicit_log_dir=a exp_manager.create_wandb_logger=False exp_manager.wandb_logger_kwargs.project=p "
    "exp_manager.wandb_logger_kwargs.name=n"
)
CALLBACK = "exp_manager.checkpoint_callback_params."
RESUME = "exp_manager.resume_if_exists=True exp_manager.resume_ignore_no_checkpoint=True"
RETENTION = f"{CALLBACK}monitor=val_loss {CALLBACK}save_nemo_on_train_end=True"


def add_prefix(prefix, overrides):
    return " ".join(f"++{prefix}.{override}" for override in overrides.split())


def format_schedule(block):
    return add_prefix(f"trainer.{block}", "max_steps=9 val_check_interval=3 save_interval=3 limit_val_batches=2")


def format_online_overrides(block):
    return " ".join(
        [
            f"{TP} {BATCH_SIZES} {LOGGING} {LR_SCHEDULE} {CALLBACK}save_top_k=1",
            "model.optim.weight_decay=0 model.data.data_impl=jsonl",
            "model.optim.lr=${multiply:1e-7,1.001} remote_rm.reward_model.ip=localhost remote_rm.reward_model.port=1",
            add_prefix(f"trainer.{block}", "max_epochs=1 max_steps=9 val_check_interval=3"),
            add_prefix(
                f"model.{block}",
                "num_rollout_samples=8 rollout_micro_batch_size=2 forward_micro_batch_size=2 "
                "val_rollout_micro_batch_size=2",
            ),
        ]
    )


DATASET = "micro_batch_size=1 global_batch_size=8 max_seq_length=99 index_mapping_dir=i add_eos=False hf_dataset=True"
SFT = " ".join(
    [
        f"{TP} {PP} {O2} {RECOMPUTE} {LR_SCHEDULE} {LOGGING} {format_schedule('sft')}",
        "trainer.precision=bf16 trainer.sft.max_epochs=-1",
        f"{CALLBACK}save_nemo_on_train_end=True",
        "model.answer_only_loss=True model.data.chat=True model.data.num_workers=0",
        add_prefix("model.optim", "name=distributed_fused_adam lr=5e-6 weight_decay=0.01"),
        add_prefix(
            "model.data.chat_prompt_tokens", r"system_turn_start=\'\<a\>\' turn_start=\'\<b\>\' label_start=\'\<c\>\'"
        ),
        *(add_prefix(f"model.data.{split}_ds", DATASET) for split in ("train", "validation")),
    ]
)
# Every override in the examples of NeMo-Aligner's user guide.
GUIDE = {
    "train_reward_model": [
        f"{TP} {PP} {BATCH_SIZES} {RECOMPUTE} {LR_SCHEDULE} {LOGGING} {format_schedule('rm')}",
        "trainer.rm.train_random_sampler=False",
        add_prefix("model", "activations_checkpoint_num_layers=1 sequence_parallel=False reward_model_type=regression"),
        add_prefix("model.regression", "num_attributes=9 loss_func=scaled_bt load_rm_head_weights=True"),
        add_prefix("model", "data.data_impl=jsonl data.seq_length=99 optim.lr=1e-6 optim.bucket_cap_mb=200"),
        f"{CALLBACK}save_top_k=3 {CALLBACK}save_nemo_on_train_end=False",
    ],
    "serve_reward_model": [f"{TP} {PP} inference.port=1424 inference.micro_batch_size=2"],
    "serve_ppo_critic": [
        f"{TP} {PP} {BATCH_SIZES} {O2} {LOGGING} ++model.activations_checkpoint_granularity=null",
        add_prefix("trainer.ppo", "port=5567 inference_micro_batch_size=4 combine_rm_and_critic_server=True"),
        add_prefix("model", "offload_adam_states=True mcore_gpt=True seed=1 optim.lr=9e-6 optim.sched.min_lr=9e-7"),
    ],
    "train_gpt_ppo_actor": [
        f"{TP} {PP} {BATCH_SIZES} {O2} {RECOMPUTE} {LOGGING} ++trainer.trt_llm.model_type=llama",
        add_prefix(
            "trainer.ppo", "max_steps=9 val_check_interval=3 normalize_advantages=True initial_policy_kl_penalty=0.02"
        ),
        add_prefix("trainer.ppo.trt_llm", "enable=True reshard=True unload_engine_train=False"),
        add_prefix(
            "model.ppo", "num_rollout_samples=8 rollout_micro_batch_size=2 length_params.max_length=9 entropy_bonus=0.0"
        ),
        add_prefix("model.ppo", "ratio_eps=0.2 offload_adam_states=True combine_rm_and_critic_server=True"),
        add_prefix("model", "mcore_gpt=True data.data_impl=jsonl optim.lr=1e-7 optim.sched.min_lr=1e-8"),
        add_prefix("remote_critic_rm", "pad_to_length=2048 critic.ip=localhost critic.port=5567"),
    ],
    "train_gpt_sft": [
        f"{SFT} {RESUME} {RETENTION} exp_manager.create_checkpoint_callback=True",
        add_prefix("model.data", "train_ds.packed_sequence=False validation_ds.packed_sequence=False"),
    ],
    "train_steerlm2": [SFT, add_prefix("model.steerlm2", "micro_batch_size=2 forward_micro_batch_size=2")],
    "train_gpt_dpo": [
        f"{BATCH_SIZES} {LOGGING} trainer.dpo.max_epochs=1 model.dpo.ref_policy_kl_penalty=0.1",
        "model.data.data_impl=jsonl model.peft.peft_scheme=lora",
    ],
    "train_gpt_reinforce_actor": [
        format_online_overrides("reinforce"),
        add_prefix(
            "trainer.reinforce",
            "initial_policy_kl_penalty=0.01 rollout_batch_seq_length=99 batch_iterator.use_flask=True",
        ),
        add_prefix("trainer.reinforce.trt_llm", "enable=True reshard=False unload_engine_train=False"),
        add_prefix("model.optim", "bucket_cap_mb=200 overlap_grad_sync=False contiguous_grad_buffer=True"),
        add_prefix("model", "reinforce.length_params.max_length=9 dist_ckpt_format=zarr enable_nge=True"),
    ],
    "train_gpt_rs_actor": [
        format_online_overrides("rs"),
        add_prefix("model.rs", "num_rollouts_per_prompt=8 top_n_rollouts=1"),
    ],
    "train_gpt_spin": [
        f"{BATCH_SIZES} {LOGGING} trainer.spin.max_iterations=3 trainer.spin.max_epochs=1",
        "model.data.train_ds.max_seq_length=99",
        add_prefix("model.spin", "ref_policy_kl_penalty=0.1 length_params.max_length=9"),
    ],
    "train_gpt_knowledge_distillation": [
        f"{TP} {PP} {BATCH_SIZES} {O2} {LOGGING} {RESUME} {RETENTION} trainer.precision=bf16",
        format_schedule("knowledge_distillation"),
        add_prefix(
            "model.knowledge_distillation",
            "kd_loss=bwd_kl kd_loss_weight=1 sft_loss_weight=0.4 logits_scale=1 target_logits_scale=1",
        ),
        add_prefix("model.optim", "name=distributed_fused_adam lr=1e-5 weight_decay=0.01 sched.constant_steps=0"),
        add_prefix(
            "model.data",
            r"data_impl=chunked_jsonl n_chunks=2 n_examples_per_chunk={train:9} seq_length=99 splits_string=\'98,1,1\'",
        ),
    ],
    "compute_topk_logits": [
        f"{TP} {BATCH_SIZES} {O2} trainer.precision=bf16 top_k=4 start_from_idx=0 end_at_idx=9 output_path=a.jsonl",
        add_prefix(
            "data", "chat=True sample=True num_workers=0 data.max_seq_length=99 data.add_eos=False data.hf_dataset=True"
        ),
    ],
}


def load_values(command, arguments):
    config, unused_keys = get_commands()[command].load_config(arguments)
    return config.get_values(), unused_keys


@pytest.mark.parametrize("command", GUIDE)
def test_each_override_of_the_guide_takes_effect_or_is_listed_as_unused(command):
    overrides = ["trainer.num_nodes=1", "trainer.devices=4", *shlex.split(" ".join(GUIDE[command]))]
    values, unused_keys = load_values(command, overrides)
    for key, _, text in (x.lstrip("+").partition("=") for x in overrides):
        if key not in values and key in SUPPORTED_VALUES:  # it selects the behavior that the command always has
            assert text in map(str, SUPPORTED_VALUES[key]), key
        elif not any(unused_key.startswith(key) for unused_key in unused_keys):
            value = functools.reduce(operator.getitem, key.split("."), nest_values(values))
            assert "$" in text or str(value) == text.strip("'").replace("null", "None") or value == float(text), key


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("serve_ppo_critic", "model.forward_micro_batch_size"),
        ("train_gpt_ppo_actor", "model.ppo.forward_micro_batch_size"),
        ("train_gpt_dpo", "model.dpo.log_prob_forward_micro_batch_size"),
    ],
)
def test_forward_mbs_is_the_forward_micro_batch_size(command, key):
    values, _ = load_values(command, ["+model.forward_mbs=3"])
    assert values[key] == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("++model.virtual_pipeline_model_parallel_size=2", "not supported"),
        ("++model.output_sequence=True", "false in a reward model"),
        ("++model.use_avg_pool=True", "not supported"),
        ("++model.precision=16", r"only repeats trainer\.precision"),
        ("trainer.max_steps=5", r"only repeats trainer\.rm\.max_steps"),
        ("model.micro_batch_size=65", "micro_batch_size=65 must not exceed global_batch_size=64"),
        ("++model.megatron_amp_02=True", "unknown key"),
    ],
)
def test_an_unsupported_override_is_rejected(override, message):
    with pytest.raises(UserError, match=message):
        load_values("train_reward_model", [override])


def test_a_config_file_in_the_style_of_nemo_aligner_loads(tmp_path):
    (tmp_path / "custom.yaml").write_text("""
defaults:
  - optional tp_overlap@model.ub_tp_comm_overlap_cfg:
name: custom
trainer: {precision: bf16, logger: false, max_time: null, max_steps: "${.ppo.max_steps}", ppo: {max_steps: 7}}
exp_manager:
  name: ${name}
  checkpoint_callback_params:
    model_parallel_size: ${multiply:${model.tensor_model_parallel_size}, ${model.pipeline_model_parallel_size}}
model:
  restore_from_path: ???
  precision: ${trainer.precision}
  encoder_seq_length: 100
  ppo:
    length_params:
      max_length: ${int_div:${model.encoder_seq_length}, 2}
""")
    arguments = [f"--config-path={tmp_path}", "--config-name=custom", "trainer.ppo.max_steps=8"]
    values, _ = load_values("train_gpt_ppo_actor", arguments)
    expected = {"exp_manager.name": "custom", "model.ppo.length_params.max_length": 50, "trainer.ppo.max_steps": 8}
    assert {key: values[key] for key in expected} == expected
