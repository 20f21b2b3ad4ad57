"""Random models and texts. Each word is one token, so that lengths are exact."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaConfig, PreTrainedTokenizerFast

SHAPE_KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SHAPE_KEYS += ["num_key_value_heads", "tie_word_embeddings"]
SHAPES = {
    "1B": (128256, 2048, 8192, 16, 32, 8, True),  # Llama-3.2-1B
    "8B": (128256, 4096, 14336, 32, 32, 8, False),  # Llama-3.1-8B
    "tiny": (512, 32, 64, 2, 4, 2, True),
}
PROMPT_LENGTH_RANGE, ANSWER_LENGTH_RANGE = (64, 512), (32, 512)
SPECIAL_TOKENS = ["<|endoftext|>", "</s>"]  # pad and EOS
TINY_DIVISOR = 32
SEEDS = range(2)  # of the rows of each iteration. The first compiles the kernels, and the last is reported.
Rows = list[tuple[list[int], list[int]]]  # prompt and answer tokens


@dataclass(frozen=True)
class Inputs:
    directory: Path
    device: torch.device
    is_tiny: bool  # reduces all shapes, counts and lengths

    def create_config(self, shape: str) -> LlamaConfig:
        sizes: dict = dict(zip(SHAPE_KEYS, SHAPES["tiny" if self.is_tiny else shape], strict=True))
        return LlamaConfig(**sizes, pad_token_id=0, eos_token_id=1, bos_token_id=None, num_labels=1)

    def prepare_model(self, shape: str, *, is_reward_model: bool = False) -> str:
        """Returns the model's directory, which the first call creates."""
        if not (directory := self.directory / f"{shape}-{is_reward_model}").exists():
            model_class = AutoModelForSequenceClassification if is_reward_model else AutoModelForCausalLM
            config = self.create_config(shape)
            torch.manual_seed(0)
            with self.device:
                model_class.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
            torch.cuda.empty_cache()
            words = SPECIAL_TOKENS + [f"w{x}" for x in range(len(SPECIAL_TOKENS), config.vocab_size)]
            backend = Tokenizer(models.WordLevel({word: x for x, word in enumerate(words)}, SPECIAL_TOKENS[0]))
            backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
            special_tokens = {"pad_token": SPECIAL_TOKENS[0], "eos_token": SPECIAL_TOKENS[1]}
            PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens).save_pretrained(directory)
        return str(directory)

    def scale_count(self, count: int) -> int:
        return max(min(count, 2), count // TINY_DIVISOR) if self.is_tiny else count

    def create_rows(self, row_count: int, seed: int) -> Rows:
        """A task that generates the answer uses only its length."""
        rng, token_ids = random.Random(seed), range(len(SPECIAL_TOKENS), self.create_config("1B").vocab_size)

        def sample_tokens(length_range: tuple[int, int]) -> list[int]:
            return rng.choices(token_ids, k=self.scale_count(rng.randint(*length_range)))

        indices = range(self.scale_count(row_count))
        return [(sample_tokens(PROMPT_LENGTH_RANGE), sample_tokens(ANSWER_LENGTH_RANGE)) for _ in indices]

    def create_all_rows(self, row_count: int) -> Rows:
        """Concatenates the rows of all iterations."""
        return [row for seed in SEEDS for row in self.create_rows(row_count, seed)]


def decode_tokens(tokens: list[int]) -> str:
    return "".join(f" w{x}" for x in tokens)
