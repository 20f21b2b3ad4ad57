"""Reading and writing .nemo files, with megatron-core on real ranks as the reference."""

import os
import pickle
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from sentencepiece import SentencePieceProcessor
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_like_aligner.checkpoints.loader import CheckpointOverrides, open_checkpoint
from nemo_like_aligner.common.errors import UserError
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.models.spec import HEAD_BIAS, TensorKey
from tests import nemo_files
from tests.harness import run_conversion, run_on_ranks
from tests.models import BOS, FAMILIES, make_adapter, make_model, read_weights
from tests.nemo_files import PIECES, describe, pack, read_tensors, write_zarr

ROW = torch.arange(5, 290, 9)
EXACT = {"atol": 0, "rtol": 0}


class StockCheckpoint(NamedTuple):
    directory: Path
    logits: torch.Tensor
    tensors: dict  # as megatron-core reads them


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A checkpoint that megatron-core saved at TP 2."""
    directory = describe(tmp_path_factory.mktemp("stock"))
    logits = run_on_ranks(2, nemo_files.save_stock_model, directory, ROW)
    return StockCheckpoint(directory, logits, run_on_ranks(1, nemo_files.load_stock_tensors, directory))


def copy_with_config(stock, directory, **changes):
    return describe(shutil.copytree(stock.directory, directory), **changes)


@pytest.mark.parametrize("mode", [None, "w", "w:gz"])
def test_a_megatron_core_checkpoint_reproduces_its_logits(mode, stock, tmp_path):
    source = pack(stock.directory, tmp_path / "a.nemo", mode) if mode else stock.directory
    model = AutoModelForCausalLM.from_pretrained(run_conversion(source, tmp_path / "hf"))
    assert_close(model(ROW[None]).logits[0], stock.logits, atol=1e-4, rtol=0)


def test_megatron_core_reads_a_converted_checkpoint_bit_for_bit(stock, tmp_path):
    with tarfile.open(
        run_conversion(run_conversion(stock.directory, tmp_path / "hf"), tmp_path / "converted.nemo")
    ) as tar:
        tar.extractall(tmp_path / "converted", filter="data")
    expected = {name: x[:PIECES] for name, x in stock.tensors.items()}
    assert_close(run_on_ranks(1, nemo_files.load_stock_tensors, tmp_path / "converted"), expected, **EXACT)


def test_zarr_has_the_same_tensors_and_a_missing_chunk_is_an_error(stock, tmp_path):
    head = {"model.rm_head.weight": torch.randn(3, 32), "model.rm_head.bias": torch.tensor([0.5, -2.0, 0.0])}
    directory = write_zarr(describe(tmp_path / "zarr"), stock.tensors | head)
    actual = read_tensors(pack(directory, tmp_path / "zarr.nemo"))
    assert actual.pop(HEAD_BIAS).tolist() == [0.5, -2.0, 0.0]
    assert_close(actual.pop(TensorKey("head")), head["model.rm_head.weight"].bfloat16(), **EXACT)
    assert_close(
        actual, {key: x.bfloat16() for key, x in read_tensors(stock.directory).items() if key.part != "output"}, **EXACT
    )
    (directory / "model_weights/model.decoder.layers.mlp.linear_fc1.weight/2.3.0").unlink()
    with pytest.raises(UserError, match=r"has no model_weights/.*linear_fc1.weight/2.3.0"):
        read_tensors(directory)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_round_trips_through_a_nemo_bit_for_bit(family, families, tmp_path):
    for index, directory in enumerate(families[family]):
        restored = run_conversion(run_conversion(directory, tmp_path / f"{index}.nemo"), tmp_path / str(index))
        assert_close(read_weights(restored), read_weights(directory), **EXACT)
        before, after = (open_checkpoint(str(x)) for x in (directory, restored))
        assert (after.spec, after.pad_id) == (before.spec, before.pad_id)
        assert Tokenizer(after).encode(["the cat"]) == Tokenizer(before).encode(["the cat"])


def test_llama_3_scaling_is_preserved_and_an_inexpressible_config_is_rejected(untied_policy, tmp_path):
    nemo = run_conversion(untied_policy, tmp_path / "a.nemo")
    assert open_checkpoint(str(nemo)).spec == open_checkpoint(str(untied_policy)).spec
    with pytest.raises(UserError, match="cannot express its windows"):
        run_conversion(make_model(tmp_path / "qwen", "qwen2", max_window_layers=2), tmp_path / "b.nemo")
    assert sorted(os.listdir(tmp_path)) == ["a.nemo", "qwen"]


def test_conflicting_rope_scaling_requires_an_override(stock, tmp_path):
    directory = copy_with_config(
        stock, tmp_path / "a", scale_positional_embedding=True, seq_len_interpolation_factor=32
    )
    with pytest.raises(UserError, match=r"set model\.scale_positional_embedding"):
        open_checkpoint(str(directory))
    ropes = [
        open_checkpoint(str(directory), CheckpointOverrides(scale_rope=x)).config.rope_parameters for x in (True, False)
    ]
    assert [(rope["rope_type"], rope["factor"]) for rope in ropes] == [("llama3", 32), ("linear", 32)]


@pytest.mark.parametrize(
    "change",
    [
        {"activation": "geglu"},
        {"num_moe_experts": 8},
        {"rotary_interleaved": True},
        {"position_embedding_type": "alibi"},
    ],
)
def test_unsupported_fields_are_rejected_by_name(change, stock, tmp_path):
    ((name, value),) = change.items()
    with pytest.raises(UserError, match=f"{name}={value} is not supported"):
        open_checkpoint(str(copy_with_config(stock, tmp_path / "a", **change)))


def test_a_nemo_and_its_export_add_no_special_tokens(stock, policy, tmp_path):
    text = "the good dog\nsat é"
    expected = SentencePieceProcessor(model_proto=nemo_files.train_sentencepiece_model()).encode(text)
    referencing = copy_with_config(
        stock, tmp_path / "referencing", tokenizer={"library": "huggingface", "type": "/missing"}
    )
    with pytest.raises(UserError, match=r"/missing does not exist.*model\.tokenizer\.type"):
        open_checkpoint(str(referencing))
    bos, *ids_without_bos = AutoTokenizer.from_pretrained(policy)(text).input_ids
    assert bos == BOS
    for index, (source, overrides, ids) in enumerate(
        [(stock.directory, [], expected), (referencing, [f"model.tokenizer.type={policy}"], ids_without_bos)]
    ):
        export = run_conversion(source, tmp_path / str(index), *overrides)
        tokenizer = Tokenizer(open_checkpoint(str(export)))
        assert tokenizer.encode([text]) == [AutoTokenizer.from_pretrained(export)(text).input_ids] == [ids]
        assert tokenizer.decode(tokenizer.encode([text], add_eos=True)[0]) == text + "</s>"


def test_a_lora_saved_at_tp_2_and_pp_2_is_merged(stock, tmp_path):
    """The reference is the update that each rank would add to its local output."""
    peft = {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 4, "alpha": 8}}
    directory = describe(tmp_path / "lora", peft=peft, restore_from_path=str(stock.directory))
    merged = {name: x.clone() for name, x in stock.tensors.items()}
    modules = {
        "self_attention.linear_qkv": "lora_kqv_adapter",
        "self_attention.linear_proj": "lora_dense_attention_adapter",
        "mlp.linear_fc1": "lora_hto4h_adapter",
        "mlp.linear_fc2": "lora_4htoh_adapter",
    }
    for stage in range(2):
        ranks = [{}, {}]
        for module, adapter in modules.items():
            weight = merged[f"model.decoder.layers.{module}.weight"][2 * stage + 1]
            a, b = torch.randn(4, weight.shape[1]), torch.randn(len(weight), 4)
            update = 2 * b @ a
            weight += update.view(2, 2, 24, 32).transpose(0, 1).reshape(96, 32) if "fc1" in module else update
            name = f"model.decoder.layers.1.{module.split('.')[0]}.adapter_layer.{adapter}"
            for rank, stored in enumerate(ranks):
                stored[f"{name}.linear_in.weight"] = a.chunk(2, int(module.endswith(("proj", "fc2"))))[rank]
                stored[f"{name}.linear_out.weight"] = b.chunk(2)[rank]
        for rank, stored in enumerate(ranks):
            (directory / f"tp_rank_0{rank}_pp_rank_00{stage}").mkdir()
            torch.save(stored, directory / f"tp_rank_0{rank}_pp_rank_00{stage}/model_weights.ckpt")
    expected = read_tensors(write_zarr(describe(tmp_path / "merged"), merged))
    assert_close(read_tensors(pack(directory, tmp_path / "lora.nemo")), expected, atol=0, rtol=2**-8, check_dtype=False)

    as_peft = run_conversion(directory, tmp_path / "peft", "merge_adapter=false")
    assert_close(read_tensors(as_peft), read_tensors(directory), **EXACT)


def test_a_peft_adapter_round_trips_through_a_nemo(families, tmp_path):
    for name, has_same_tensors in (("gpt2", True), ("llama", False)):
        adapter = make_adapter(tmp_path / name, families[name][0])
        restored = run_conversion(
            run_conversion(adapter, tmp_path / f"{name}.nemo", "merge_adapter=false"),
            tmp_path / f"{name}2",
            "merge_adapter=false",
        )
        assert_close(read_tensors(restored), read_tensors(adapter), atol=1e-6, rtol=0)
        if has_same_tensors:  # Llama's adapters for q, k and v are fused into one with three times the rank
            assert_close(read_weights(restored), read_weights(adapter), **EXACT)


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_opening_runs_no_code_and_rejects_path_traversal(stock, policy, tmp_path):
    payload, directory = MkdirOnUnpickle(tmp_path / "created"), copy_with_config(stock, tmp_path / "a")
    (directory / "model_weights/.metadata").write_bytes(pickle.dumps(payload))
    with pytest.raises(UserError, match="not a torch_dist index"):
        open_checkpoint(str(directory))

    copy = shutil.copytree(policy, tmp_path / "bin", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"x": payload}, copy / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pytorch_model\.bin contains more than tensors.*mkdir"):
        read_tensors(copy)

    with tarfile.open(tmp_path / "b.nemo", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../" * 20 + str(payload.path)))
    with pytest.raises(UserError, match="unsafe to unpack"):
        open_checkpoint(str(tmp_path / "b.nemo"))
    assert not payload.path.exists()


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("byte_count", [0, 512, 1024, 5000, 100_000])
def test_a_truncated_nemo_is_rejected(mode, byte_count, stock, tmp_path):
    path = pack(stock.directory, tmp_path / "a.nemo", mode)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=f"^{path} is truncated.*$"):
        read_tensors(path)
