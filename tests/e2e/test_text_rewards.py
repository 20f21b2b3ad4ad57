"""An actor whose reward model has a different tokenizer, and whose critic is initialized from a language model."""

import pytest
from transformers import AutoTokenizer

from nemo_like_aligner import cli
from nemo_like_aligner.launch.cluster import find_free_port
from tests.harness import get_layout_overrides, read_jsonl, start_script
from tests.models import compute_reference_rewards, make_model, make_sentences, write_records

TEMPLATE = "<s>{% for m in messages %}{{ m.role }} says: {{ m.content }}\n{% endfor %}"
CONTEXT_LENGTH = 70  # of the reward model
GREEDY = ["sampling_params.use_greedy=true", "length_params.max_length=5"]


def test_samples_are_scored_as_text_in_the_chat_template_of_the_reward_model(policy, tmp_path):
    reward_model = make_model(tmp_path / "reward_model", "qwen3", labels=1, tokenizer_seed=9)
    (reward_model / "chat_template.jinja").write_text(TEMPLATE)
    texts = [*make_sentences(3, seed=8), "cat " * CONTEXT_LENGTH]
    records = [{"text": "the good dog"}, *({"messages": [{"role": "user", "content": text}]} for text in texts)]
    prompts_file, port = write_records(tmp_path / "prompts.jsonl", records), find_free_port()
    checkpoint_override, layout = f"pretrained_checkpoint.restore_from_path={policy}", get_layout_overrides("one")

    server_overrides = [f"rm_model_file={reward_model}", f"model.encoder_seq_length={CONTEXT_LENGTH}", *layout]
    actor_overrides = [
        checkpoint_override,
        f"critic.{checkpoint_override}",
        *(f"model.ppo.{override}" for override in [*GREEDY, "num_rollout_samples=5"]),
        f"model.data.data_prefix={{train: [{prompts_file}]}}",
        f"exp_manager.exp_dir={tmp_path}",
        "remote_critic_rm={in_process: true, combine_rm_and_critic_server: false, timeout_s: 9}",
        f"remote_critic_rm.reward_model.port={port}",
    ]
    with start_script("serve_reward_model", [*server_overrides, f"inference.port={port}"], tmp_path / "log"):
        cli.run("train_gpt_ppo_actor", [*actor_overrides, *layout])
    (metrics,) = read_jsonl(tmp_path / "megatron_gpt_ppo_actor/metrics.jsonl")

    file_overrides = [f"prompts_file={prompts_file}", f"output_file={tmp_path}/output.jsonl"]
    cli.run("generate", [checkpoint_override, *file_overrides, *GREEDY, *layout])
    text_sample, *chat_samples, _too_long = read_jsonl(tmp_path / "output.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(reward_model)
    rows = [tokenizer(text_sample["prompt"] + text_sample["response"]).input_ids]
    for sample in chat_samples:
        messages = [*sample["prompt"], {"role": "assistant", "content": sample["response"]}]
        rows.append(tokenizer.apply_chat_template(messages).input_ids)
    expected_reward = compute_reference_rewards(reward_model, rows).mean().item()
    assert metrics["train_rollouts/rollout_size"] == 4
    assert metrics["train_rollouts/rewards"] == pytest.approx(expected_reward, abs=1e-4)
    assert metrics["train_rollouts/values_std"] == 0  # a new critic head is zero
