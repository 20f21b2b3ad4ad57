"""Real weights and tokenizers from the Hub."""

import os
import subprocess

import pytest
import torch
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_like_aligner import cli
from nemo_like_aligner.checkpoints.loader import CheckpointOverrides, open_checkpoint
from nemo_like_aligner.data.tokenizer import Tokenizer
from tests.harness import get_layout_overrides, get_script_command, mark_slow_except, read_jsonl, run_conversion
from tests.models import compute_reference_logprobs, make_adapter

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three largest rivers of Europe are"
GREEDY = [f"prompt={PROMPT}", "sampling_params.use_greedy=true", "length_params.max_length=8"]


@torch.no_grad()
def assert_greedy(output, model, name):
    (record,), prompt = read_jsonl(output), AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
    top_token = compute_reference_logprobs(model, prompt + record["tokens"])[len(prompt) - 1 :].max(1)
    assert record["tokens"] == top_token.indices.tolist()
    assert_close(torch.tensor(record["logprobs"]), top_token.values, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "layout"), mark_slow_except([(GPT2, "tp2_pp2_sp"), (SMOL, "pp2")], (SMOL, "pp2")))
def test_generation_from_a_converted_nemo(name, layout, tmp_path):
    nemo = run_conversion(name, tmp_path / "model.nemo")
    overrides = [
        f"pretrained_checkpoint.restore_from_path={nemo}",
        f"output_file={tmp_path / 'out'}",
        *get_layout_overrides(layout),
    ]
    cli.run("generate", [*GREEDY, *overrides])
    assert_greedy(tmp_path / "out", AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), name)
    assert open_checkpoint(str(nemo)).fingerprint == open_checkpoint(name).fingerprint
    nemo.unlink()


@pytest.mark.slow
def test_an_adapter_finds_its_base_and_tokenizer_offline(tmp_path):
    adapter = make_adapter(tmp_path / "adapter", GPT2, target_modules=["c_attn"], lora_alpha=1)
    AutoTokenizer.from_pretrained(GPT2)  # the cache may contain only the files that transformers fetches
    overrides = [f"pretrained_checkpoint.restore_from_path={adapter}", f"output_file={tmp_path / 'out'}"]
    command = [*get_script_command("generate"), *GREEDY, *overrides, *get_layout_overrides("one")]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    assert_greedy(tmp_path / "out", AutoModelForCausalLM.from_pretrained(adapter), GPT2)


def test_a_real_sentencepiece_file_overrides_the_tokenizer():
    file, texts = hf_hub_download("google-t5/t5-small", "spiece.model"), ["Grüße,  world </s>", PROMPT]
    tokenizer = Tokenizer(open_checkpoint(GPT2, CheckpointOverrides(tokenizer=file)))
    expected = SentencePieceProcessor(file).encode(texts)
    assert tokenizer.encode(texts) == expected
    assert tokenizer.encode(texts, add_eos=True) == [[*row, 1] for row in expected]
