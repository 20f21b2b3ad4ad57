"""convert_checkpoint on the variants of the Hugging Face format, and on invalid inputs."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from nemo_like_aligner.common.errors import UserError
from tests.harness import run_conversion
from tests.models import copy_without_weights, edit_json, make_model, read_weights

EXACT = {"atol": 0, "rtol": 0}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


@pytest.mark.parametrize("variant", ["bin", "sharded bin", "no root", "tied as lm_head"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_storage_variants_convert_to_the_same_weights(variant, family, families, tmp_path):
    weights, directory = read_weights(families[family][0]), copy_without_weights(families[family][0], tmp_path / "a")
    if variant == "sharded bin":
        file_names = {name: f"part{index % 3}.bin" for index, name in enumerate(weights)}
        for file_name in set(file_names.values()):
            torch.save({name: x for name, x in weights.items() if file_names[name] == file_name}, directory / file_name)
        (directory / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": file_names}))
    elif variant == "bin":
        torch.save(weights, directory / "pytorch_model.bin")
    elif variant == "no root":
        save_file({name.partition(".")[2]: x for name, x in weights.items()}, directory / "model.safetensors")
    else:
        renamed = {"lm_head.weight" if "embed" in name or "wte" in name else name: x for name, x in weights.items()}
        save_file(renamed, directory / "model.safetensors")
    assert_close(read_weights(run_conversion(directory, tmp_path / "b")), weights, **EXACT)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"model_type": "mixtral"}, "model_type=mixtral"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ("qwen2", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config="),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("mistral", {"tie_word_embeddings": True}, "lm_head differs from the embedding"),
        ("qwen3", {"intermediate_size": 40}, r"gate_proj.weight has shape \[48, 32\], but its config says \[40, 32\]"),
        ("llama", {"num_hidden_layers": 3}, "tensor model.layers.3.input_layernorm.weight, for which"),
        ("llama", {"nemo_like_aligner": {"format_version": 2}}, "later release"),
    ],
)
def test_unsupported_configs_are_rejected(family, change, message, families, tmp_path):
    edit_json(shutil.copytree(families[family][0], tmp_path / "a") / "config.json", **change)
    with pytest.raises(UserError, match=message):
        run_conversion(tmp_path / "a", tmp_path / "b")
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "tokenizer.json", "config.json"])
@pytest.mark.parametrize("cause", ["truncated", "a Git LFS pointer"])
def test_a_corrupt_file_is_named_in_one_line(name, cause, policy, tmp_path):
    path = (copy_without_weights if name.endswith("bin") else shutil.copytree)(policy, tmp_path / "a") / name
    if name.endswith("bin"):
        torch.save(read_weights(policy), path)
    path.write_bytes(path.read_bytes()[:-30] if cause == "truncated" else LFS_POINTER)
    with pytest.raises(UserError, match=f"^{path} is {cause}.*$"):
        run_conversion(path.parent, tmp_path / "b")


def test_invalid_paths_are_rejected(policy, tmp_path):
    (tmp_path / "run/checkpoints/hf").mkdir(parents=True)
    for source, message in [
        (tmp_path / "nothing", "nothing does not exist"),
        ("model.nemo", "model.nemo does not exist"),
        (tmp_path / "run", "Did you mean .*/checkpoints/hf"),
        (policy / "model.safetensors", "pass its directory"),
        (copy_without_weights(policy, tmp_path / "empty"), "has no weights"),
    ]:
        with pytest.raises(UserError, match=message):
            run_conversion(source, tmp_path / "b")
    with pytest.raises(UserError, match="exists: remove it"):
        run_conversion(policy, tmp_path / "empty")


MEASURE_SCRIPT = """
import re, sys
from pathlib import Path
from nemo_like_aligner.checkpoints import tensor_files
from nemo_like_aligner import cli
tensor_files.SHARD_BYTES = 2**24
def convert(source, target):
    cli.run("convert_checkpoint", [f"input_path={source}", f"output_path={target}"])
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
before = convert(sys.argv[1], "small.nemo")
convert(sys.argv[2], "a.nemo")
print(convert("a.nemo", "b") - before)
"""


@pytest.mark.slow
def test_conversion_needs_memory_for_a_shard_not_for_the_model(policy, tmp_path):
    model = make_model(tmp_path / "a", hidden_size=512, intermediate_size=2048, num_hidden_layers=24)
    # With its adaptive threshold, glibc retains 60 to 150 MiB of freed tensors, which varies from run to run.
    environ = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
    growth = int(
        subprocess.check_output([sys.executable, "-c", MEASURE_SCRIPT, policy, model], cwd=tmp_path, env=environ)
    )
    assert growth < (model / "model.safetensors").stat().st_size / 3
    assert_close(read_weights(tmp_path / "b"), read_weights(model), **EXACT)


def test_a_bin_file_from_before_the_zip_format_is_rejected_with_a_working_conversion_command(policy, tmp_path):
    path = copy_without_weights(policy, tmp_path / "a") / "pytorch_model.bin"
    torch.save(read_weights(policy), path, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match=r"lacks the zip format.*torch\.save\(torch\.load\(FILE, weights_only=False"):
        run_conversion(path.parent, tmp_path / "b")
    torch.save(torch.load(path, weights_only=False), path)
    assert_close(read_weights(run_conversion(path.parent, tmp_path / "b")), read_weights(policy), **EXACT)
