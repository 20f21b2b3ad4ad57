"""Reading and writing a LoRA adapter as a .nemo, which has one file for each rank."""

import io
import re
from collections import defaultdict

import torch
from torch import Tensor

from nemo_like_aligner.checkpoints.adapter import TARGET_MODULES, Adapter, LoraFactors
from nemo_like_aligner.checkpoints.checkpoint import Checkpoint
from nemo_like_aligner.checkpoints.nemo.archive import Archive, ArchiveWriter
from nemo_like_aligner.checkpoints.nemo.chunks import BACKEND_FILE, save_to_buffer
from nemo_like_aligner.checkpoints.nemo.model import HEAD_MODULE, WEIGHT_MAP, pack_vocabulary, read_vocabulary
from nemo_like_aligner.checkpoints.tensor_files import unpickle_tensors
from nemo_like_aligner.checkpoints.vocabulary import Vocabulary, VocabularyLoader
from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import HEADER_KEY, create_format_header, read_format_header
from nemo_like_aligner.models.family import validate_fields
from nemo_like_aligner.models.spec import HEAD, HEAD_BIAS, TensorKey

ADAPTER_MODULES = {
    "attention_qkv": "self_attention.adapter_layer.lora_kqv_adapter",
    "attention_dense": "self_attention.adapter_layer.lora_dense_attention_adapter",
    "mlp_fc1": "mlp.adapter_layer.lora_hto4h_adapter",
    "mlp_fc2": "mlp.adapter_layer.lora_4htoh_adapter",
}
RANK_FILE = re.compile(r"(?:[mt]p_rank_(\d+)(?:_pp_rank_(\d+))?/)?model_weights\.ckpt")
HEAD_NAMES = {key: f"{HEAD_MODULE}.{key.kind}" for key in (HEAD, HEAD_BIAS)}


def is_adapter(archive: Archive) -> bool:
    """After NeMo merges an adapter, the model still has the `peft` section, but its weights are chunked."""
    scheme = (archive.config.get("peft") or {}).get("peft_scheme")
    return scheme not in (None, "none") and BACKEND_FILE not in archive.members


class NemoAdapter:
    base_revision = None

    def __init__(self, archive: Archive) -> None:
        self.source, self._archive, config = archive.source, archive, archive.config
        self._lora_config = config["peft"].get("lora_tuning") or {}
        supported_values = {"peft_scheme": ("lora",), "weight_tying": (None, False)}
        validate_fields(self.source, config["peft"] | self._lora_config, supported_values)
        self.header = read_format_header(config.get(HEADER_KEY), self.source)
        self.base_source: str | None = config.get("restore_from_path")

    def load_vocabulary(self, load_base: VocabularyLoader) -> Vocabulary:
        return read_vocabulary(self._archive) if self.header else load_base()  # NeMo uses the base model's tokenizer

    def read(self, base: Checkpoint) -> Adapter:
        stages, weights, factors = self._read_stages(), WEIGHT_MAP.map_model(base.spec), []
        head = {key: stages[-1].pop(name)[0] for key, name in HEAD_NAMES.items() if name in stages[-1]}
        layers_per_stage = base.spec.layer_count // len(stages)
        for layer in range(layers_per_stage * len(stages)):
            stage = stages[layer // layers_per_stage]
            for module, parts in TARGET_MODULES.items():
                names = _get_lora_names(layer % layers_per_stage, module)
                if all(name in stage for name in names):
                    weight, (a, b) = weights[TensorKey(parts[-1], layer)], (stage.pop(name) for name in names)
                    if module == "mlp_fc1":  # each rank's B has that rank's gate rows, then its up rows
                        b = [x.chunk(len(weight.shapes))[index] for index in range(len(weight.shapes)) for x in b]
                    a_axis = int(module in ("attention_dense", "mlp_fc2"))
                    factors.append(LoraFactors.from_fused(weight, torch.cat(a, a_axis), torch.cat(b), self.source))
        if unread := [name for stage in stages for name in stage if not name.endswith("_extra_state")]:
            raise UserError(f"{self.source}: {unread[0]} is neither LoRA on a layer of {base.source} nor a head")
        if not factors:
            raise UserError(f"{self.source} has no LoRA weights")
        rank = len(factors[0].a)
        if rank != (adapter_dim := self._lora_config.get("adapter_dim", rank)):
            raise UserError(f"{self.source} has LoRA rank {rank}, but {adapter_dim=}: is a rank's file missing?")
        return Adapter(factors, (self._lora_config.get("alpha") or rank) / rank, head)

    def _read_stages(self) -> list[dict[str, list[Tensor]]]:
        """For each pipeline stage: name -> the shards of the tensor-parallel ranks."""
        if not (matches := [x for name in self._archive.members if (x := RANK_FILE.fullmatch(name))]):
            raise UserError(f"{self.source} has no model_weights.ckpt")
        stages: dict[int, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for match in sorted(matches, key=lambda x: int(x[1] or 0)):
            member = self._archive[match[0]]
            with member.translate_read_errors("a file of weights"):
                for name, tensor in unpickle_tensors(io.BytesIO(member.read()), member.label).items():
                    stages[int(match[2] or 0)][name.replace("model.module.", "model.")].append(tensor)
        return [stages[stage] for stage in range(max(stages) + 1)]


def write_nemo_adapter(archive: ArchiveWriter, model: Checkpoint, adapter: Adapter) -> None:
    rank, fused = adapter.fuse(WEIGHT_MAP.map_model(model.spec))
    tensors = {HEAD_NAMES[key]: tensor.clone() for key, tensor in adapter.head.items()}
    modules, layers = set(), set()
    for weight, *pair in fused:
        key = next(iter(weight.shapes))
        module = next(module for module, parts in TARGET_MODULES.items() if key.part in parts)
        tensors |= dict(zip(_get_lora_names(key.layer, module), pair, strict=True))
        modules.add(module)
        layers.add(int(key.layer or 0) + 1)
    lora_config = {"adapter_dim": rank, "alpha": adapter.compute_alpha(rank), "target_modules": sorted(modules)}
    peft = {"peft_scheme": "lora", "lora_tuning": {**lora_config, "layer_selection": sorted(layers)}}
    tokenizer, tokenizer_entries = pack_vocabulary(archive, model.vocabulary, model.base.source)
    header = create_format_header() | {"facts": model.metadata} | model.create_adapter_header() | tokenizer_entries
    config = {"tokenizer": tokenizer, "restore_from_path": model.base.source, "peft": peft, HEADER_KEY: header}
    archive.add_config(config)
    archive.add_member("model_weights.ckpt", save_to_buffer(tensors))


def _get_lora_names(layer: int | None, module: str) -> list[str]:
    return [f"model.decoder.layers.{layer}.{ADAPTER_MODULES[module]}.linear_{x}.weight" for x in ("in", "out")]
