"""A checkpoint's tokenizer files, from Hugging Face or SentencePiece, behind one interface."""

import copy
import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

import jinja2
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import processors
from transformers import AutoTokenizer

from nemo_like_aligner.checkpoints.hub import fetch_directory
from nemo_like_aligner.common import Encoded, Messages, UserError
from nemo_like_aligner.common.files import HEADER_KEY, get_first_line, read_json, translate_read_errors, write_json

SENTENCEPIECE_FILE, TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "tokenizer.model", "tokenizer.json", "tokenizer_config.json"
VOCABULARY_FILES = (TOKENIZER_FILE, SENTENCEPIECE_FILE, "vocab.json")
# Replaces the current date in a chat template, so that the tokens are reproducible. It is Llama 3.1's default.
TEMPLATE_DATE = datetime(2024, 7, 26)
CURRENT_DATE_CALL = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
OVERRIDE_HINT = "set model.tokenizer.type (a directory or Hub id) or model.tokenizer.model (a .model file)"


class Vocabulary(Protocol):
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    special_tokens: tuple[list[int], list[int]]  # the prefix and suffix that the tokenizer adds to a text by default
    has_chat_template: bool

    def __len__(self) -> int: ...
    def encode(self, texts: Sequence[str], with_offsets: bool) -> list[Encoded]: ...  # without `special_tokens`
    def decode(self, tokens: Sequence[int], with_special_tokens: bool) -> str: ...
    def get_pieces(self, token_count: int) -> list[str]: ...  # of the first `token_count` ids
    def render(self, messages: Messages, add_generation_prompt: bool, tools: Any) -> str: ...
    def save(self, directory: Path) -> None: ...


VocabularyLoader = Callable[[], Vocabulary]


def open_vocabulary(source: str, *, adds_special_tokens: bool = True) -> Vocabulary:
    """`source` is a SentencePiece file, a directory or a Hub id."""
    path = Path(source).expanduser()
    if not path.is_file():
        directory = fetch_directory(source)
        config_path, path = directory / TOKENIZER_CONFIG_FILE, directory / SENTENCEPIECE_FILE
        config = read_json(config_path) if config_path.exists() else None
        is_sentencepiece = HEADER_KEY in config if config else not (directory / TOKENIZER_FILE).exists()
        if not is_sentencepiece or not path.exists():
            return HuggingFaceVocabulary(directory, source, adds_special_tokens)
    with translate_read_errors(path, "a SentencePiece model"):
        return SentencePieceVocabulary(path.read_bytes())


class HuggingFaceVocabulary:
    def __init__(self, directory: Path, source: str, adds_special_tokens: bool) -> None:
        if not any((directory / name).exists() for name in (*VOCABULARY_FILES, TOKENIZER_CONFIG_FILE)):
            raise UserError(f"{source} has no tokenizer: {OVERRIDE_HINT}")
        try:
            self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            if (directory / TOKENIZER_FILE).exists():  # if the file is corrupt, these calls raise a clearer error
                read_json(directory / TOKENIZER_FILE)
            elif (directory / SENTENCEPIECE_FILE).exists():
                open_vocabulary(str(directory / SENTENCEPIECE_FILE))
            raise UserError(f"the tokenizer of {source} does not load: {get_first_line(error)}") from error
        if not tokenizer.is_fast:
            raise UserError(f"{source} has a {type(tokenizer).__name__}, not a fast tokenizer: {OVERRIDE_HINT}")
        if not adds_special_tokens:
            tokenizer.backend_tokenizer.post_processor = processors.Sequence([])  # `save` writes this change too
        self.bos_id, self.eos_id, self.pad_id = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        self.has_chat_template = bool(tokenizer.chat_template)

        probe = tokenizer("a", return_special_tokens_mask=True)  # this also disables stored truncation and padding
        ids, special_mask = probe["input_ids"], probe["special_tokens_mask"]
        if 0 not in special_mask:
            raise UserError(f"the tokenizer of {source} has no vocabulary: {OVERRIDE_HINT}")
        self.special_tokens = ids[: special_mask.index(0)], ids[len(ids) - special_mask[::-1].index(0) :]

    def __len__(self) -> int:
        return len(self._tokenizer)

    def encode(self, texts: Sequence[str], with_offsets: bool) -> list[Encoded]:
        backend = self._tokenizer.backend_tokenizer  # transformers' wrapper would double the time
        encode_batch = backend.encode_batch if with_offsets else backend.encode_batch_fast
        return [(x.ids, x.offsets if with_offsets else []) for x in encode_batch(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int], with_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=not with_special_tokens))

    def get_pieces(self, token_count: int) -> list[str]:
        return list(self._tokenizer.convert_ids_to_tokens(list(range(token_count))))

    def render(self, messages: Messages, add_generation_prompt: bool, tools: Any) -> str:
        options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": add_generation_prompt}
        try:
            tools = (json.loads(tools) if isinstance(tools, str) else tools) or None
            template = self._tokenizer.get_chat_template(None, tools)
            template = CURRENT_DATE_CALL.sub(lambda match: repr(TEMPLATE_DATE.strftime(match[2])), template)
            return str(self._tokenizer.apply_chat_template(messages, tools, chat_template=template, **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template rejects these messages or tools: {get_first_line(error)}") from error

    def with_chat_template(self, template: str) -> "HuggingFaceVocabulary":
        result = copy.copy(self)
        result._tokenizer = copy.copy(self._tokenizer)
        result._tokenizer.chat_template, result.has_chat_template = template, True
        return result

    def save(self, directory: Path) -> None:
        try:
            self._tokenizer.save_pretrained(directory)
        except Exception as error:  # a full disk raises plain Exception too
            raise OSError(str(error)) from error


class SentencePieceVocabulary:
    """As in NeMo, it adds no special tokens, and `<s>` in a text is ordinary text."""

    has_chat_template = False

    def __init__(self, model: bytes) -> None:
        self.model, self._processor = model, SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)
        ids = self._processor.bos_id(), self._processor.eos_id(), self._processor.pad_id()
        self.bos_id, self.eos_id, self.pad_id = (None if x < 0 else x for x in ids)
        self.special_tokens: tuple[list[int], list[int]] = [], []

    def __len__(self) -> int:
        return len(self._processor)

    def encode(self, texts: Sequence[str], with_offsets: bool) -> list[Encoded]:
        if not with_offsets:
            return [(row, []) for row in self._processor.encode(list(texts))]
        rows = self._processor.encode(list(texts), out_type="offset_mapping")
        # Every byte token of a character except the last has an empty span at the character's start.
        return [(x["ids"], [(start, max(end, start + 1)) for start, end in x["offsets"]]) for x in rows]

    def decode(self, tokens: Sequence[int], with_special_tokens: bool) -> str:
        processor = self._processor
        ids = [token for token in tokens if token < len(processor)]  # a model's vocabulary may be padded
        if not with_special_tokens or not any(map(processor.is_control, ids)):
            return processor.decode(ids)
        index = next(index for index, token in enumerate(ids) if processor.is_control(token))
        return processor.decode(ids[:index]) + processor.id_to_piece(ids[index]) + self.decode(ids[index + 1 :], True)

    def get_pieces(self, token_count: int) -> list[str]:
        return self._processor.id_to_piece(list(range(token_count)))

    def render(self, messages: Messages, add_generation_prompt: bool, tools: Any) -> str:
        raise UserError("a SentencePiece file has no chat template")

    def save(self, directory: Path) -> None:
        """The config makes transformers produce the same tokens. `open_vocabulary` loads the model file directly."""
        proto = sentencepiece_model_pb2.ModelProto.FromString(self.model)
        is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
        ids = {"bos": self.bos_id, "eos": self.eos_id, "pad": self.pad_id, "unk": self._processor.unk_id()}
        config = {
            HEADER_KEY: "sentencepiece",
            "tokenizer_class": "LlamaTokenizer" if is_bpe else "SentencePieceBackend",
            **dict.fromkeys(["add_bos_token", "add_eos_token"], False),
            "add_prefix_space": proto.normalizer_spec.add_dummy_prefix,
            **{f"{name}_token": self._processor.id_to_piece(x) for name, x in ids.items() if x is not None},
        }
        (directory / SENTENCEPIECE_FILE).write_bytes(self.model)
        write_json(directory / TOKENIZER_CONFIG_FILE, config)
