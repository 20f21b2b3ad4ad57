"""The interface of generation, and its parameters. Every rank makes the same calls, and gets the same results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from nemo_like_aligner.common import UserError
from nemo_like_aligner.core.batch import Batch

Tokens = list[int]
Seed = tuple[int, ...]
FinishReason = Literal["stop", "length"]
Progress = Callable[[float], object]  # receives the finished fraction
EOS_ALIAS = "<|endoftext|>"  # NeMo-Aligner's name for the EOS of any tokenizer


class StopTokenizer(Protocol):
    @property
    def stop_ids(self) -> Iterable[int]: ...
    @property
    def stop_strings(self) -> Iterable[str]: ...
    def find_single_token(self, text: str, /) -> int | None: ...
    def decode(self, tokens: Sequence[int], /) -> str: ...


class StopCriteria[Tokenizer: StopTokenizer]:
    """The model's stop tokens, and stop strings of any length. Both are included in the response."""

    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer
        self._strings = [string for string in [*strings, *tokenizer.stop_strings] if string != EOS_ALIAS]
        single_tokens = (tokenizer.find_single_token(string) for string in self._strings)
        self.token_ids = frozenset(tokenizer.stop_ids) | {token for token in single_tokens if token is not None}
        # A token holds at least one byte. Add one token, since a decoder may drop its first token's leading space.
        self._window = max((len(string.encode()) for string in self._strings), default=0) + 1

    def is_met(self, response: Sequence[int]) -> bool:
        """Whether the last token is a stop token, or completes a stop string (which may end inside the token)."""
        if response[-1] in self.token_ids:
            return True
        if not self._strings:
            return False
        tail = response[-self._window :]
        text, previous_text = self.tokenizer.decode(tail), self.tokenizer.decode(tail[:-1])
        return any(text.count(string) > previous_text.count(string) for string in self._strings)


@dataclass(frozen=True)
class SamplingParams:
    stops: StopCriteria
    max_new_tokens: int
    context_length: int  # prompt plus response
    min_new_tokens: int = 1  # includes the stop token
    greedy: bool = False
    temperature: float = 1.0
    top_k: int = 0  # 0 disables the filter
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    max_running: int | None = None  # the maximum decode batch size of a data-parallel rank

    @property
    def logprob_temperature(self) -> float:
        """The temperature of every log-prob: the sampler's, the trainer's and the reference model's."""
        return 1.0 if self.greedy else self.temperature


@dataclass(frozen=True)
class GenerateRequest:
    id: int  # unique among the pending requests
    prompt: Tokens
    sampling: SamplingParams
    seed: Seed  # determines the random numbers; `generate` uses (*seed, seed_offset)

    def __post_init__(self) -> None:
        if not 0 < len(self.prompt) < self.max_length:
            limit = f"max_length={self.max_length}"
            raise UserError(f"request {self.id}: prompt_length={len(self.prompt)} must be positive and below {limit}")

    @property
    def max_length(self) -> int:
        return min(len(self.prompt) + self.sampling.max_new_tokens, self.sampling.context_length)


@dataclass(frozen=True)
class RequestOutput:
    request_id: int
    tokens: Tokens  # the prompt, then the response
    prompt_length: int
    logprobs: list[float]  # of the response, before top-k, top-p and the repetition penalty
    finish_reason: FinishReason
    policy_version: int  # when the request finished

    @property
    def response(self) -> Tokens:
        return self.tokens[self.prompt_length :]


class MultiTurnSession(Protocol):
    """Keeps histories in the KV cache between turns. Each turn passes the full history under the same key."""

    capacity: int  # the maximum number of unreleased keys

    def generate(self, histories: Mapping[int, Tokens]) -> dict[int, RequestOutput]: ...

    def score(self, histories: Mapping[int, Tokens], candidates: Mapping[int, list[Tokens]]) -> dict[int, list[float]]:
        """Returns the summed log-prob of each candidate continuation."""

    def release(self, key: int) -> None: ...


class InferenceEngine(Protocol):
    @property
    def policy_version(self) -> int:
        """The optimizer step count."""

    @property
    def has_pending_requests(self) -> bool: ...

    def add_request(self, request: GenerateRequest) -> None: ...

    def run_step(self) -> list[RequestOutput]:
        """Advances the running requests, and returns those that finished. An error cancels all pending requests."""

    def generate(self, prompts: Batch, sampling: SamplingParams, seed: Seed, progress: Progress | None = None) -> Batch:
        """Appends responses, with the columns `loss_mask`, `logprobs` and `ended` (per row). Needs an empty queue.

        Optional row columns: `seed_offset` (default: the row index) extends `seed`; `max_new_tokens` lowers the limit.
        """

    def open_multi_turn_session(
        self, count: int, sampling: SamplingParams, seed: Seed
    ) -> AbstractContextManager[MultiTurnSession]:
        """For up to `count` concurrent histories, whose keys extend `seed`. Needs an empty queue."""
