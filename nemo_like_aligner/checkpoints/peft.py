"""Reading and writing a LoRA adapter in PEFT's format."""

import math
from pathlib import Path

from nemo_like_aligner.checkpoints import vocabulary
from nemo_like_aligner.checkpoints.adapter import Adapter, LoraFactors
from nemo_like_aligner.checkpoints.checkpoint import Checkpoint, read_head
from nemo_like_aligner.checkpoints.hub import fetch_directory
from nemo_like_aligner.checkpoints.huggingface import HEAD_MODULES, create_header, detect_weight_map
from nemo_like_aligner.checkpoints.tensor_files import TensorFiles, write_tensors
from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import HEADER_KEY, read_format_header, read_json, translate_read_errors, write_json
from nemo_like_aligner.models.family import FAMILIES, validate_fields
from nemo_like_aligner.models.spec import ATTENTION, HEAD, MLP

CONFIG_FILE, WEIGHT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
HEADER_FILE = f"{HEADER_KEY}.json"  # a separate file, because PEFT warns about unknown entries in its config
PREFIX = "base_model.model."
DISABLED: tuple = (None, False, {}, [])
SUPPORTED_VALUES = {  # a variant that adds tensors needs no entry: its tensors are rejected by name
    "peft_type": ("LORA",),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),  # the others modify the base weights
    **dict.fromkeys(["use_dora", "use_qalora", "use_bdlora", "rank_pattern", "alpha_pattern"], DISABLED),
    **dict.fromkeys(["layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config"], DISABLED),
}


class PeftAdapter:
    def __init__(self, source: str, directory: Path) -> None:
        self.source, self._directory, self._config = source, directory, read_json(directory / CONFIG_FILE)
        validate_fields(source, self._config, SUPPORTED_VALUES)
        header_path = directory / HEADER_FILE
        self.header = read_format_header(read_json(header_path) if header_path.exists() else None, source)
        self.base_source: str | None = self._config.get("base_model_name_or_path")
        self.base_revision: str | None = self._config.get("revision")

    def load_vocabulary(self, load_base: vocabulary.VocabularyLoader) -> vocabulary.Vocabulary:
        if any((self._directory / name).exists() for name in vocabulary.VOCABULARY_FILES):
            return vocabulary.open_vocabulary(str(self._directory))
        base, template_path = load_base(), self._directory / "chat_template.jinja"
        if template_path.exists() and isinstance(base, vocabulary.HuggingFaceVocabulary):
            return base.with_chat_template(template_path.read_text(encoding="utf-8"))
        return base

    def read(self, base: Checkpoint) -> Adapter:
        paths = (fetch_directory(self.source, [name]) / name for name in WEIGHT_FILES)
        if not (path := next((path for path in paths if path.exists()), None)):
            raise UserError(f"{self.source} has no weights: neither {' nor '.join(WEIGHT_FILES)}")
        store = TensorFiles([path])
        weight_map = detect_weight_map(base.config.model_type, (name.removeprefix(PREFIX) for name in store.names))
        unread, factors = set(store.names), []
        for key, weight in weight_map.map_model(base.spec).items():
            names = _get_lora_names(weight.name)
            if key.part in (*ATTENTION, *MLP) and key.kind == "weight" and unread.issuperset(names):
                factors.append(LoraFactors.from_fused(weight, store.read(names[0]), store.read(names[1]), self.source))
                unread -= set(names)

        module = next((PREFIX + x for x in HEAD_MODULES if f"{PREFIX}{x}.weight" in unread), None)
        head = read_head(store, module, self.header)
        if module and module != PREFIX + "score":  # only transformers skips pad tokens
            self.header = {"pad_id": None, **self.header}
        if unread := unread - {f"{module}.{key.kind}" for key in head}:
            raise UserError(f"{self.source}: {min(unread)} is neither LoRA on a layer of {base.source} nor a head")
        if not factors:
            raise UserError(f"{path} has no LoRA weights")
        with translate_read_errors(path.with_name(CONFIG_FILE), "a LoRA config"):
            rank = self._config["r"]
            scale = self._config["lora_alpha"] / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        return Adapter(factors, scale, head)


def write_peft(directory: Path, model: Checkpoint, adapter: Adapter) -> None:
    weight_map = FAMILIES.get(model.config.model_type).weight_map
    rank, fused = adapter.fuse(weight_map.map_model(model.spec))
    tensors = {name: x for weight, *pair in fused for name, x in zip(_get_lora_names(weight.name), pair, strict=True)}
    if adapter.head:
        tensors[f"{PREFIX}score.weight"] = adapter.head[HEAD]
    write_tensors(directory / WEIGHT_FILES[0], {name: x.contiguous() for name, x in tensors.items()})
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if adapter.head else "CAUSAL_LM",
        "base_model_name_or_path": model.base.source,
        "revision": model.base.revision,
        "r": rank,
        "lora_alpha": adapter.compute_alpha(rank),
        "target_modules": [weight.name.removesuffix(".weight") for weight, _, _ in fused],
        "modules_to_save": ["score"] if adapter.head else None,
        "fan_in_fan_out": weight_map.transposed,
        "inference_mode": True,
    }
    write_json(directory / CONFIG_FILE, config)
    write_json(directory / HEADER_FILE, create_header(model, adapter.head) | model.create_adapter_header())
    model.vocabulary.save(directory)


def _get_lora_names(weight_name: str) -> list[str]:
    return [f"{PREFIX}{weight_name.removesuffix('.weight')}.lora_{factor}.weight" for factor in "AB"]
