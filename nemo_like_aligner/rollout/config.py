"""The keys of generation and of environments."""

from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.config import Config, Fraction, Text, option, section
from nemo_like_aligner.core import SamplingParams, StopCriteria
from nemo_like_aligner.data.tokenizer import Tokenizer


class SamplingConfig(Config):
    use_greedy: bool = option(False, "Always selects the most likely token")
    temperature: PositiveFloat = option(1.0, "Divides the logits; for greedy decoding, set use_greedy=true")
    top_k: NonNegativeInt = option(0, "Samples from the k most likely tokens; 0: off")
    top_p: Fraction = option(1.0, "Samples from the most likely tokens that sum to this probability; 0 or 1: off")
    repetition_penalty: PositiveFloat = option(1.0, "As in transformers, on prompt and response tokens; 1: off")
    add_bos: bool = option(False, "Adds BOS, for a tokenizer that does not", key="add_BOS")
    end_strings: list[Text] = option([], "Strings that end a response, in addition to the model's stop tokens")


class GenerationConfig(Config, prefix="length_params"):
    max_length: PositiveInt | None = option(None, "Maximum new tokens; null: half of model.encoder_seq_length")
    min_length: NonNegativeInt = option(1, "Minimum new tokens, including the stop token")
    max_running: PositiveInt | None = option(
        None, "Maximum decode batch of a DP rank; null: 256 on a GPU, 128 on a CPU", key="rollout_micro_batch_size"
    )
    sampling: SamplingConfig = section("sampling_params")

    def get_max_new_tokens(self, context_length: int) -> int:
        max_new_tokens = self.max_length or context_length // 2
        if self.min_length > max_new_tokens:
            raise UserError(f"length_params.min_length={self.min_length} must not exceed max_length={max_new_tokens}")
        return max_new_tokens

    def create_sampling_params(self, tokenizer: Tokenizer, context_length: int) -> SamplingParams:
        return SamplingParams(
            stops=StopCriteria(tokenizer, self.sampling.end_strings),
            max_new_tokens=self.get_max_new_tokens(context_length),
            context_length=context_length,
            min_new_tokens=self.min_length,
            greedy=self.sampling.use_greedy,
            temperature=self.sampling.temperature,
            top_k=self.sampling.top_k,
            top_p=self.sampling.top_p or 1.0,
            repetition_penalty=self.sampling.repetition_penalty,
            max_running=self.max_running,
        )


class TrainingGenerationConfig(GenerationConfig):
    offload_adam_states: bool | None = option(None, "Offloads Adam's state in generation; null: if memory needs it")


class EnvironmentConfig(Config):
    target: Text | None = option(None, "path/to/file.py:Class or module:Class; see docs/environments.md", key="class")
    options: dict[str, Any] = option({}, "Keyword arguments of the class")
    max_turns: PositiveInt = option(16, "Maximum actions in an episode")
    threads: PositiveInt = option(1, "Environments that step concurrently, for those that wait on tools")
