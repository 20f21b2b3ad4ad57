"""Reading and writing a full model and its tokenizer as a .nemo."""

import hashlib
import tempfile
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from nemo_like_aligner.checkpoints.checkpoint import Checkpoint, StoredModel, read_head
from nemo_like_aligner.checkpoints.nemo import config as nemo_config
from nemo_like_aligner.checkpoints.nemo.archive import CONFIG_FILE, Archive, ArchiveWriter
from nemo_like_aligner.checkpoints.nemo.chunks import BACKEND_FILE, ChunkedTensors, write_torch_dist
from nemo_like_aligner.checkpoints.vocabulary import OVERRIDE_HINT, SentencePieceVocabulary, Vocabulary, open_vocabulary
from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import HEADER_KEY, create_format_header, read_format_header, write_json
from nemo_like_aligner.models.spec import HEAD, HEAD_BIAS, VOCABULARY_PARTS, Shape, TensorKey
from nemo_like_aligner.models.weight_map import FusedWeight, WeightMap, fuse_tensors

EMBEDDING_NAME, HEAD_MODULE = "model.embedding.word_embeddings.weight", "model.rm_head"
TENSOR_NAMES = {
    EMBEDDING_NAME: "embedding",
    "model.embedding.position_embeddings.{kind}": "positions",
    "model.decoder.layers.self_attention.linear_qkv.layer_norm_{kind}": "attention_norm",
    "model.decoder.layers.self_attention.linear_qkv.{kind}": "q k v",
    "model.decoder.layers.self_attention.q_layernorm.{kind}": "q_norm",
    "model.decoder.layers.self_attention.k_layernorm.{kind}": "k_norm",
    "model.decoder.layers.self_attention.linear_proj.{kind}": "o",
    "model.decoder.layers.mlp.linear_fc1.layer_norm_{kind}": "mlp_norm",
    "model.decoder.layers.mlp.linear_fc1.{kind}": "gate up",
    "model.decoder.layers.mlp.linear_fc2.{kind}": "down",
    "model.decoder.final_layernorm.{kind}": "final_norm",
    "model.output_layer.{kind}": "output",
    HEAD_MODULE + ".{kind}": "head",
}
WEIGHT_MAP = WeightMap(TENSOR_NAMES, by_kv_group=True)
LANGUAGE_MODEL_CLASS = "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel"
REWARD_MODEL_CLASS = "nemo_aligner.models.nlp.gpt.megatron_gpt_reward_model.MegatronGPTRewardModel"
MEMBER_PREFIX = "nemo:"  # marks a path in the config as a member of the archive


class NemoModel(StoredModel):
    def __init__(self, archive: Archive, load_vocabulary: Callable[[], Vocabulary], scale_rope: bool | None) -> None:
        source, stored = archive.source, archive.config
        header = read_format_header(stored.get(HEADER_KEY), source)
        if BACKEND_FILE not in archive.members and any(x.endswith("model_weights.ckpt") for x in archive.members):
            hint = "convert it with NeMo's convert_gpt_nemo_to_mcore.py"
            raise UserError(f"{source} has one file of weights for each rank, the format before megatron-core: {hint}")
        self.store, self.weight_map = ChunkedTensors(archive), WEIGHT_MAP
        if EMBEDDING_NAME not in self.store.names:
            raise UserError(f"{source} has no tensor {EMBEDDING_NAME}")
        if not header or scale_rope is not None:
            is_reward_model = f"{HEAD_MODULE}.weight" in self.store.names
            stored = nemo_config.resolve_rope_scaling(stored, is_reward_model, scale_rope, source)

        # Embedding rows beyond the tokenizer's size are padding, which must never be sampled.
        row_count = self.store.shape(EMBEDDING_NAME)[0]
        vocab_size = min(stored.get("override_vocab_size") or len(load_vocabulary()), row_count)
        with archive[CONFIG_FILE].translate_read_errors("the config of a GPT model"):
            config = nemo_config.convert_config_from_nemo(stored, vocab_size, source)
        if not (token_ids := header.get("token_ids")):
            vocabulary = load_vocabulary()
            token_ids = {"bos_token_id": vocabulary.bos_id, "eos_token_id": vocabulary.eos_id, "pad_token_id": None}
        config.update(token_ids)
        super().__init__(source, config, header.get("facts", {}), header.get("generation_config", {}))
        if not header and (data := stored.get("data") or {}).get("chat") and data.get("chat_prompt_tokens"):
            self.metadata["chat_prompt_tokens"] = data["chat_prompt_tokens"]
        self.pad_id, self.scale_rope = config.pad_token_id, scale_rope

    @cached_property
    def head(self) -> dict[TensorKey, Tensor]:  # type: ignore[override]
        return read_head(self.store, HEAD_MODULE)

    def is_unused(self, name: str) -> bool:
        return not name.startswith("model.") or super().is_unused(name)  # for example, the optimizer's state

    def is_valid_shape(self, weight: FusedWeight, shape: Shape) -> bool:
        is_padded = next(iter(weight.shapes)).part in VOCABULARY_PARTS and shape[0] > weight.shape[0]
        return super().is_valid_shape(weight, (weight.shape[0], *shape[1:]) if is_padded else shape)


def write_nemo(archive: ArchiveWriter, model: Checkpoint, dtype: torch.dtype | None = None) -> None:
    config, spec = nemo_config.convert_config_to_nemo(model.config, model.source), model.spec
    head = {HEAD_BIAS: model.head[HEAD].new_zeros(model.head_width), **model.head} if model.head else {}
    token_ids = {"bos_token_id": model.config.bos_token_id, "eos_token_id": model.config.eos_token_id}
    token_ids["pad_token_id"] = model.pad_id
    header = create_format_header(token_ids=token_ids, generation_config=model.base.generation_config)
    config["tokenizer"], tokenizer_entries = pack_vocabulary(archive, model.vocabulary, model.base.source)
    config |= {"target": REWARD_MODEL_CLASS if head else LANGUAGE_MODEL_CLASS, "dist_ckpt_format": "torch_dist"}
    if model.head_width > 1:
        config |= {"reward_model_type": "regression", "regression": {"num_attributes": model.head_width}}
    config[HEADER_KEY] = {**header, "facts": model.metadata, **tokenizer_entries}
    archive.add_config(config)
    tensors = fuse_tensors(WEIGHT_MAP.map_model(spec, head), chain(model.get_tensors(dtype), head.items()))
    write_torch_dist(archive, tensors, spec.layer_count)


def read_vocabulary(archive: Archive, override: str | None = None) -> Vocabulary:
    """NeMo adds no special tokens. A Hugging Face tokenizer from `pack_vocabulary` adds those that it always added."""
    config, members = archive.config.get("tokenizer") or {}, archive.config.get(HEADER_KEY, {}).get("tokenizer_files")
    if override:
        return open_vocabulary(override, adds_special_tokens=bool(members))
    if members:
        return _extract_vocabulary(archive, members)
    library, model = config.get("library"), config.get("model") or config.get("tokenizer_model")
    if library == "sentencepiece" and model and (name := model.removeprefix(MEMBER_PREFIX)) in archive.members:
        with archive[name].translate_read_errors("a SentencePiece model"):
            return SentencePieceVocabulary(archive[name].read())
    if library == "megatron" and config.get("vocab_file") and config.get("merge_file"):
        return _extract_vocabulary(archive, {"vocab.json": config["vocab_file"], "merges.txt": config["merge_file"]})
    try:
        if not (source := {"sentencepiece": model, "huggingface": config.get("type")}.get(str(library))):
            raise UserError(f"tokenizer.library={library} is not supported, or names no file")
        return open_vocabulary(source, adds_special_tokens=False)
    except UserError as error:
        raise UserError(f"the tokenizer of {archive.source}: {error}; {OVERRIDE_HINT}") from error


def _extract_vocabulary(archive: Archive, members: dict[str, str]) -> Vocabulary:
    """`members` maps file names to member names, and may overwrite the default tokenizer config."""
    with tempfile.TemporaryDirectory() as directory:
        write_json(Path(directory, "tokenizer_config.json"), {"tokenizer_class": "GPT2Tokenizer"})
        for name, member in members.items():
            Path(directory, Path(name).name).write_bytes(archive[member.removeprefix(MEMBER_PREFIX)].read())
        return open_vocabulary(directory)


def pack_vocabulary(archive: ArchiveWriter, vocabulary: Vocabulary, source: str) -> tuple[dict, dict]:
    """Returns the `tokenizer` section of NeMo's config, and entries for the format header."""

    def add_file(name: str, content: bytes) -> str:
        member = f"{hashlib.sha256(content).hexdigest()[:32]}_{name}"
        archive.add_member(member, content)
        return MEMBER_PREFIX + member

    if isinstance(vocabulary, SentencePieceVocabulary):
        member = add_file("tokenizer.model", vocabulary.model)
        return {"library": "sentencepiece", "model": member, "sentencepiece_legacy": False}, {}
    with tempfile.TemporaryDirectory() as directory:
        vocabulary.save(Path(directory))
        members = {x.name: add_file(x.name, x.read_bytes()) for x in Path(directory).iterdir() if x.is_file()}
    return {"library": "huggingface", "type": source, "use_fast": True}, {"tokenizer_files": members}
