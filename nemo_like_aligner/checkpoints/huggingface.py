"""Reading and writing a Hugging Face model."""

import copy
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from nemo_like_aligner.checkpoints.checkpoint import Checkpoint, StoredModel, read_head
from nemo_like_aligner.checkpoints.hub import fetch_directory
from nemo_like_aligner.checkpoints.tensor_files import TensorFiles, write_shards
from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import (
    HEADER_KEY,
    create_format_header,
    read_format_header,
    read_json,
    translate_read_errors,
    write_json,
)
from nemo_like_aligner.models.family import FAMILIES
from nemo_like_aligner.models.spec import HEAD, HEAD_BIAS, TensorKey
from nemo_like_aligner.models.weight_map import TensorStore, WeightMap, fuse_tensors

log = logging.getLogger(__name__)
CONFIG_FILE, GENERATION_CONFIG_FILE = "config.json", "generation_config.json"
WEIGHT_FILES, INDEX_SUFFIX = ("model.safetensors", "pytorch_model.bin"), ".index.json"
HEAD_MODULES = ("value_head", "rm_head", "score")  # OpenRLHF's, NeMo's and transformers'
UNSUPPORTED_TASKS = ("ForTokenClassification", "ForQuestionAnswering", "DoubleHeadsModel")


class HuggingFaceModel(StoredModel):
    def __init__(self, source: str, directory: Path, revision: str | None) -> None:
        stored = read_json(directory / CONFIG_FILE)
        header, model_type = read_format_header(stored.get(HEADER_KEY), source), stored.get("model_type")
        if stored.get("is_encoder_decoder"):
            raise UserError(f"{source}: {model_type} is an encoder-decoder model; only decoders are supported")
        if model_type not in FAMILIES:
            known = ", ".join(FAMILIES.get_all())
            raise UserError(f"{source}: model_type={model_type} is not one of {known}; a plugin can register others")
        if names := [name for name in stored.get("architectures") or [] if name.endswith(UNSUPPORTED_TASKS)]:
            raise UserError(f"{source}: {names[0]} is neither a causal language model nor a sequence classifier")
        with translate_read_errors(directory / CONFIG_FILE, "a model's config"):
            config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
        metadata, path = header.get("facts", {}), directory / GENERATION_CONFIG_FILE
        if not header and {"mean", "std"} <= stored.keys():  # written by OpenRLHF
            metadata = {"reward_mean": stored["mean"], "reward_std": stored["std"]}
        super().__init__(source, config, metadata, read_json(path) if path.exists() else {})
        self._directory, self._header, self.revision = directory, header, revision

    @cached_property
    def store(self) -> TensorStore:  # type: ignore[override]
        for name in WEIGHT_FILES:
            index_path, shards = self._directory / (name + INDEX_SUFFIX), [name]
            if is_sharded := index_path.exists() and not (self._directory / name).exists():
                with translate_read_errors(index_path, "an index of weights"):
                    shards = sorted(set(read_json(index_path)["weight_map"].values()))
            directory = fetch_directory(self.source, shards, self.revision)
            if is_sharded or (directory / name).exists():
                return TensorFiles(directory / shard for shard in shards)
        raise UserError(f"{self.source} has no weights: neither {' nor '.join(WEIGHT_FILES)}, nor a shard index")

    @cached_property
    def weight_map(self) -> WeightMap:  # type: ignore[override]
        weight_map = detect_weight_map(self.config.model_type, self.store.names)
        names = {parts: name.format(layer=0, kind="weight") for name, parts in weight_map.table.items()}
        if self.spec.tied_embeddings and names["output"] in self.store.names:
            if names["embedding"] not in self.store.names:  # some programs save the other tensor of a tied pair
                return replace(weight_map, table={**weight_map.table, names["output"]: "embedding"})
            if not torch.equal(*(self.store.read(names[x], (slice(0, 64),)) for x in ("embedding", "output"))):
                raise UserError(f"{self.source}: tie_word_embeddings is true, but lm_head differs from the embedding")
        return weight_map

    @cached_property
    def pad_id(self) -> int | None:  # type: ignore[override]
        """Only transformers skips pad tokens. Other libraries read the last token, even an EOS that is the pad."""
        from_transformers = self._head_module in (None, "score") and not hasattr(self.config, "value_head_prefix")
        return self.config.pad_token_id if from_transformers else None

    @cached_property
    def head(self) -> dict[TensorKey, Tensor]:  # type: ignore[override]
        return read_head(self.store, self._head_module, self._header)

    def is_unused(self, name: str) -> bool:
        return name.rpartition(".")[0] == self._head_module or super().is_unused(name)

    @property
    def _head_module(self) -> str | None:
        modules = [getattr(self.config, "value_head_prefix", None), *HEAD_MODULES]
        return next((module for module in modules if f"{module}.weight" in self.store.names), None)


def detect_weight_map(model_type: str, names: Iterable[str]) -> WeightMap:
    """The family's map, without the base model prefix if no stored name has it."""
    family = FAMILIES.get(model_type)
    prefix = "" if any(name.startswith(family.base_model_prefix) for name in names) else family.base_model_prefix
    table = {name.removeprefix(prefix): parts for name, parts in family.weight_map.table.items()}
    return replace(family.weight_map, table=table)


def create_header(model: Checkpoint, head: Mapping[TensorKey, Tensor]) -> dict[str, Any]:
    """transformers' `score` module has no bias, so the format header stores it."""
    header = create_format_header() | {"facts": model.metadata}
    if HEAD_BIAS in head:
        header["head_bias"] = head[HEAD_BIAS].tolist()
        header["note"] = "transformers' scores leave out head_bias: add it to them"
        log.info("transformers does not load the head's bias, so its scores are lower by %s", header["head_bias"])
    return header


def write_weights(
    directory: Path, prefix: str, model: Checkpoint, tensors: Iterable[tuple[TensorKey, Tensor]]
) -> dict[str, str]:
    """Writes some or all of a model's tensors. Returns stored name -> file name."""
    weights = FAMILIES.get(model.config.model_type).weight_map.map_model(model.spec, [HEAD])
    return write_shards(directory, prefix, ((weight.name, x) for weight, x in fuse_tensors(weights, tensors)))


def write_model_files(
    directory: Path, model: Checkpoint, file_names: dict[str, str], dtype: torch.dtype, head: Mapping[TensorKey, Tensor]
) -> None:
    """Adds the index, config and tokenizer to the shards in `directory`. `file_names` is from `write_weights`."""
    shards = [directory / name for name in set(file_names.values())]
    if len(shards) == 1:
        shards[0].rename(directory / WEIGHT_FILES[0])
    else:
        index = {"metadata": {"total_size": sum(shard.stat().st_size for shard in shards)}, "weight_map": file_names}
        write_json(directory / (WEIGHT_FILES[0] + INDEX_SUFFIX), index)

    config = copy.deepcopy(model.config)
    for name in ("auto_map", "value_head_prefix"):  # the export has no custom code, and its head is named `score`
        vars(config).pop(name, None)
    suffix = "ForSequenceClassification" if head else FAMILIES.get(config.model_type).causal_lm_suffix
    config.architectures, config.dtype = [type(config).__name__.removesuffix("Config") + suffix], dtype
    setattr(config, HEADER_KEY, create_header(model, head))
    if head:
        config.num_labels, config.pad_token_id = len(head[HEAD]), model.pad_id
    elif model.base.generation_config:
        write_json(directory / GENERATION_CONFIG_FILE, model.base.generation_config)
    config.save_pretrained(directory)
    if rope := dict(getattr(config, "rope_parameters", None) or {}):
        # Servers that are built on transformers 4 read these fields, and silently use defaults without them.
        v4_fields = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        v4_fields["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        write_json(directory / CONFIG_FILE, read_json(directory / CONFIG_FILE) | v4_fields)
    model.vocabulary.save(directory)
