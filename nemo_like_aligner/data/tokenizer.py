"""The only conversion between text and tokens, shared by training and serving."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from nemo_like_aligner.common import Encoded, Messages, Span, UserError
from nemo_like_aligner.data.chat import ChatPromptTokens
from nemo_like_aligner.data.fields import InvalidRecordError

if TYPE_CHECKING:  # a command's --help imports this module, and must not load transformers
    from nemo_like_aligner.checkpoints.checkpoint import Checkpoint

CHAT_PROMPT_TOKENS_KEY = "chat_prompt_tokens"  # in the metadata of a checkpoint that was trained with them
PLACEHOLDER = "\ue000reply\ue000"
PLACEHOLDER_TURN = {"role": "assistant", "content": PLACEHOLDER}


class Tokenizer:
    def __init__(self, checkpoint: "Checkpoint", chat_prompt_tokens: ChatPromptTokens | None = None) -> None:
        """`chat_prompt_tokens` format NeMo's conversations, and also messages if there is no chat template."""
        self._checkpoint, self._vocabulary = checkpoint, checkpoint.vocabulary
        stored_tokens = checkpoint.metadata.get(CHAT_PROMPT_TOKENS_KEY, {})
        self._chat_prompt_tokens = chat_prompt_tokens or ChatPromptTokens(**stored_tokens)
        self.uses_chat_prompt_tokens = False
        self.eos_id, self.pad_id = self._vocabulary.eos_id, self._vocabulary.pad_id
        self.default_special_tokens = self._vocabulary.special_tokens  # the prefix and suffix that it adds to a text

    def __len__(self) -> int:
        return len(self._vocabulary)

    def encode(self, texts: Sequence[str], *, add_bos: bool = False, add_eos: bool = False) -> list[list[int]]:
        rows = []
        for tokens, _ in self.encode_without_special_tokens(texts):
            prefix, suffix = self.get_special_tokens(tokens, add_bos=add_bos, add_eos=add_eos)
            rows.append(prefix + tokens + suffix)
        return rows

    def encode_without_special_tokens(self, texts: Sequence[str], *, with_offsets: bool = False) -> list[Encoded]:
        rows = self._vocabulary.encode(texts, with_offsets) if texts else []
        vocab_size = self._checkpoint.spec.vocab_size
        if len(self) > vocab_size and (max_id := max((max(x, default=0) for x, _ in rows), default=0)) >= vocab_size:
            raise UserError(f"a text has token {max_id}, but {self._checkpoint.source} has {vocab_size=}")
        return rows

    def get_special_tokens(self, tokens: list[int], *, add_bos: bool, add_eos: bool) -> tuple[list[int], list[int]]:
        """The prefix and suffix to add. Each is empty if `tokens` already has it, as after a chat template."""
        prefix = [self._get_special_id("bos")] if add_bos else self.default_special_tokens[0]
        suffix = [self._get_special_id("eos")] if add_eos else self.default_special_tokens[1]
        return prefix * (tokens[: len(prefix)] != prefix), suffix * (tokens[len(tokens) - len(suffix) :] != suffix)

    def truncate_left(self, row: list[int], max_length: int) -> list[int]:
        """Keeps the BOS and the last tokens, which contain the answer."""
        bos_count = int(row[0] == self._vocabulary.bos_id)
        return row if len(row) <= max_length else row[:bos_count] + row[len(row) - (max_length - bos_count) :]

    def decode(self, tokens: Sequence[int], *, with_special_tokens: bool = True) -> str:
        return self._vocabulary.decode(tokens, with_special_tokens)

    def decode_response(self, tokens: Sequence[int], prompt_length: int) -> str:
        """Omits special tokens. Decoding a response without its prompt could drop its leading space."""
        full_text, prompt = (self.decode(x, with_special_tokens=False) for x in (tokens, tokens[:prompt_length]))
        response = full_text[len(prompt) :]
        for stop in (x for x in self.stop_strings if x in response):
            # Remove a stop string only if the last token completed it: an episode has others, between its turns.
            if full_text.count(stop) > self.decode(tokens[:-1], with_special_tokens=False).count(stop):
                response = response.rpartition(stop)[0].removesuffix(self._chat_prompt_tokens.end_of_turn)
        return response

    def use_chat_prompt_tokens(self) -> ChatPromptTokens:
        """Adds them to `metadata`, so that the saved model is prompted in the format that it was trained on."""
        self.uses_chat_prompt_tokens = True
        return self._chat_prompt_tokens

    @property
    def metadata(self) -> dict[str, Any]:
        """The entries that a save must add to the checkpoint's metadata."""
        return {CHAT_PROMPT_TOKENS_KEY: asdict(self._chat_prompt_tokens)} if self.uses_chat_prompt_tokens else {}

    @property
    def supports_chat(self) -> bool:
        return self._vocabulary.has_chat_template or bool(self.stop_strings)

    @property
    def stop_strings(self) -> list[str]:
        is_used = self.uses_chat_prompt_tokens or CHAT_PROMPT_TOKENS_KEY in self._checkpoint.metadata
        return [self._chat_prompt_tokens.turn_start] if is_used else []

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokenizer's EOS, and the ids at which transformers would stop this model."""
        ids = self._checkpoint.base.generation_config.get("eos_token_id", self._checkpoint.config.eos_token_id)
        return frozenset(x for x in [self.eos_id, *(ids if isinstance(ids, list) else [ids])] if x is not None)

    def render(self, turns: Messages, *, add_generation_prompt: bool = False, tools: Any = None) -> str:
        if self._vocabulary.has_chat_template:
            return self._vocabulary.render(turns, add_generation_prompt, tools)
        return self.use_chat_prompt_tokens().render_messages(turns, add_generation_prompt)

    def get_reply_spans(self, turns: Messages, first_index: int, tools: Any = None) -> tuple[str, list[Span]]:
        """The text, and the spans of the assistant's turns from `first_index` on, each with its ending.

        Templates rewrite earlier turns (Qwen3 drops their reasoning, Mistral moves the system message), so a turn is
        located by the text that is unchanged when a placeholder replaces it.
        """
        text, spans = self.render(turns, tools=tools), []
        for index in range(max(first_index, 1), len(turns)):
            if turns[index]["role"] == "assistant":
                probe = self.render([*turns[:index], PLACEHOLDER_TURN, *turns[index + 1 :]], tools=tools)
                before, match, after = probe.partition(PLACEHOLDER)
                if not match or not text.endswith(after):
                    raise InvalidRecordError(f"cannot locate turn {index + 1} in the chat template's output")
                prompt = self.render(turns[:index], add_generation_prompt=True, tools=tools)
                start = len(prompt if text.startswith(prompt) else commonprefix([text, before]))
                ending = commonprefix([after, self.reply_ending])
                if ending != self.reply_ending:  # the ending of Phi-3's last turn diverges inside a special token
                    ending = re.sub(r"[^>\]\s]*\Z", "", ending)
                spans.append((start, len(text) - len(after) + len(ending)))
        return text, spans

    @cached_property
    def reply_ending(self) -> str:
        """The text that the template appends to a reply."""
        return self.render([{"role": "user", "content": "?"}, PLACEHOLDER_TURN]).partition(PLACEHOLDER)[2]

    @cached_property
    def reply_ending_tokens(self) -> list[int]:
        return self._encode_continuation(self.reply_ending)

    def encode_user_turn(self, tokens: list[int], text: str) -> list[int]:
        """What follows a reply's `tokens`: the rest of its ending, the user's turn, and the generation prompt."""
        reply = "the reply so far"
        turns = [{"role": role, "content": x} for role, x in (("user", "a"), ("assistant", reply), ("user", text))]
        suffix = self._encode_continuation(self.render(turns, add_generation_prompt=True).partition(reply)[2])
        return suffix[max(n for n in range(len(suffix) + 1) if tokens[len(tokens) - n :] == suffix[:n]) :]

    def find_single_token(self, text: str) -> int | None:
        """The token that decodes to exactly `text`, if there is one."""
        ((row, _),) = self._vocabulary.encode([text], False)
        return row[0] if len(row) == 1 and self.decode(row) == text else None

    def compute_fingerprint(self, token_count: int) -> str:
        """Hashes only the first `token_count` tokens, because a reward model may add a pad token after them."""
        pieces = self._vocabulary.get_pieces(max(0, min(token_count, len(self))))
        return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()[:16]

    def _encode_continuation(self, text: str) -> list[int]:
        """Tokenizers encode the start of a text differently, so `text` is encoded after a prefix."""
        (prefix, _), (tokens, _) = self.encode_without_special_tokens(["a", "a" + text])
        return tokens[len(prefix) :]

    def _get_special_id(self, name: str) -> int:
        if (token := getattr(self._vocabulary, f"{name}_id")) is None:
            raise UserError(f"the tokenizer of {self._checkpoint.source} has no {name.upper()} token to add")
        return token
