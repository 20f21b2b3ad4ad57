"""Validates a policy call, which is a JSON object, and converts it to a tokenized request."""

import itertools
import json
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, ValidationError
from pydantic_core import from_json

from nemo_like_aligner.common import UserError
from nemo_like_aligner.data.fields import is_chat
from nemo_like_aligner.serving.policy_service import GenerateTextRequest, ScoreRequest, Tokens, UpdateRequest
from nemo_like_aligner.serving.wire import MAX_REQUEST_BYTES, MAX_REQUEST_TOKENS, RequestReader, check_limit

MAX_SEQUENCES = 65536
NUMBER_LIMIT = 2**63  # exclusive, on the absolute value


def _validate_chat(value: list) -> list:
    if not is_chat(value):
        raise ValueError("not a list of chat messages")
    return value


def _describe_union(expected: str) -> GetPydanticSchema:
    """Replaces the errors of a union's members with one. A callable discriminator would be slower."""
    error = {"custom_error_type": "union", "custom_error_message": f"Input should be {expected}"}
    return GetPydanticSchema(lambda source, get_schema: {**get_schema(source), "mode": "left_to_right", **error})


# Without fail_fast, a large request could produce millions of errors.
type NonEmptyList[T] = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Integer = Annotated[int, Field(ge=0, lt=NUMBER_LIMIT)]
Number = Annotated[float, Field(gt=-NUMBER_LIMIT, lt=NUMBER_LIMIT, allow_inf_nan=False)]
PositiveNumber = Annotated[Number, Field(ge=1e-6)]
TokenIds = NonEmptyList[Integer]
Messages = Annotated[list, AfterValidator(_validate_chat)]
Candidate = Annotated[TokenIds | str, _describe_union("text or a non-empty list of token ids")]
Context = Annotated[TokenIds | str | Messages, _describe_union("text, chat messages or a non-empty list of token ids")]
Contexts = Annotated[list[Context], Field(min_length=1, max_length=MAX_SEQUENCES, fail_fast=True)]
StopStrings = Annotated[list[Annotated[str, Field(min_length=1)]], Field(fail_fast=True)]


class Arguments(BaseModel):  # CallReader checks the bounds that depend on the model
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class ScoreArguments(Arguments):
    contexts: Contexts
    candidates: NonEmptyList[NonEmptyList[Candidate]]


class GenerateArguments(Arguments):
    contexts: Contexts
    num_samples: Annotated[Integer, Field(ge=1)] = 1
    stop: Annotated[StopStrings, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = []
    seed: Integer | None = None
    # The remaining fields are those of SamplingParams.
    max_new_tokens: Annotated[Integer, Field(ge=1)] = 32
    min_new_tokens: Integer = 1
    greedy: bool = False
    temperature: PositiveNumber = 1.0
    top_k: Integer = 0
    top_p: Annotated[PositiveNumber, Field(le=1)] = 1.0
    repetition_penalty: PositiveNumber = 1.0


class UpdateArguments(ScoreArguments):
    actions: NonEmptyList[Integer]
    advantages: NonEmptyList[Number]
    old_logprobs: NonEmptyList[Annotated[Number, Field(le=1e-3)]]  # rounding can put a log-prob above 0
    normalize: bool = True
    clip: PositiveNumber = 0.2
    entropy_bonus: Annotated[Number, Field(ge=0)] = 0.0
    temperature: PositiveNumber = 1.0
    id: Any = None


class SaveArguments(Arguments):
    path: Annotated[str, Field(min_length=1, max_length=1023)]


class CallReader:
    """Used by the server and by an in-process `Policy`. With `save_dir=None`, `save` accepts any path."""

    def __init__(self, reader: RequestReader, seed: int, save_dir: Path | None) -> None:
        self.reader, self._seed, self._save_dir = reader, seed, save_dir
        self._unseeded_call_indices = itertools.count(1)
        self._calls: dict[str, tuple[type[Arguments], Callable]] = {
            "score": (ScoreArguments, self._read_score),
            "generate": (GenerateArguments, self._read_generate),
            "update": (UpdateArguments, self._read_update),
            "save": (SaveArguments, self._read_save),
        }

    def read(self, request: bytes) -> tuple[str, Any]:
        """Returns the name of a PolicyService method, and its request."""
        check_limit("the request", len(request), "bytes", MAX_REQUEST_BYTES)
        try:
            # Unlike json.loads, from_json rejects an unpaired surrogate.
            values = dict(**from_json(request.decode(json.detect_encoding(request))))
        except (ValueError, TypeError) as error:
            raise UserError("a request must be a JSON object, with text that is valid Unicode") from error
        if not isinstance(call := values.pop("call", None), str) or call not in self._calls:
            raise _create_argument_error("call", call, f"be one of {', '.join(self._calls)}")
        schema, read_arguments = self._calls[call]
        return call, read_arguments(_validate_arguments(schema, values))

    def _read_score(self, args: ScoreArguments) -> list[ScoreRequest]:
        _check_entry_counts(args, "candidates")
        check_limit("`candidates`", sum(map(len, args.candidates)), "candidates", MAX_SEQUENCES)
        texts = [text for candidates in args.candidates for text in candidates if isinstance(text, str)]
        encoded = (tokens for tokens, _ in self.reader.tokenizer.encode_without_special_tokens(texts))
        candidates: list = args.candidates
        if texts:
            candidates = [[next(encoded) if isinstance(item, str) else item for item in items] for items in candidates]
        requests, token_count = list(map(ScoreRequest, self._encode_contexts(args.contexts), candidates)), 0
        for index, request in enumerate(requests):
            lengths = list(map(len, rows := request.candidates))
            if not all(lengths) or max(map(max, rows)) >= self.reader.vocab_size:
                self._check_tokens(f"candidates[{index}]", args.candidates[index], rows)
            self._check_length(index, "its longest candidate", len(request.context) + max(lengths))
            token_count += len(request.context) * len(rows) + sum(lengths)
        check_limit("the request", token_count, "tokens", MAX_REQUEST_TOKENS)
        return requests

    def _read_generate(self, args: GenerateArguments) -> GenerateTextRequest:
        if args.min_new_tokens > (max_new_tokens := args.max_new_tokens):
            raise _create_argument_error("min_new_tokens", args.min_new_tokens, f"be at most {max_new_tokens=}")
        check_limit("`contexts` times `num_samples`", len(args.contexts) * args.num_samples, "samples", MAX_SEQUENCES)
        contexts = self._encode_contexts(args.contexts)
        for index, context in enumerate(contexts):
            self._check_length(index, "one new token", len(context) + 1)
        token_count = sum(min(len(context) + max_new_tokens, self.reader.context_length) for context in contexts)
        check_limit("the request", args.num_samples * token_count, "tokens", MAX_REQUEST_TOKENS)
        seed = (self._seed, next(self._unseeded_call_indices)) if args.seed is None else (args.seed,)
        sampling = args.model_dump(exclude={"contexts", "num_samples", "stop", "seed"})
        return GenerateTextRequest(contexts, args.num_samples, seed, tuple(args.stop), tuple(sampling.items()))

    def _read_update(self, args: UpdateArguments) -> UpdateRequest:
        _check_entry_counts(args, "actions", "advantages", "old_logprobs")
        requests, max_token_count = self._read_score(args), 2 * self.reader.context_length
        for index, (request, action) in enumerate(zip(requests, args.actions, strict=True)):
            if action >= (count := len(request.candidates)):
                raise _create_argument_error(f"actions[{index}]", action, f"be less than the candidate count, {count}")
            token_count = len(request.context) + sum(map(len, request.candidates))
            check_limit(f"`contexts[{index}]` with its candidates", token_count, "tokens", max_token_count)
        if args.normalize and all(len(request.candidates) == 1 for request in requests):
            raise UserError("normalize=True needs several candidates; for text from `generate`, pass normalize=False")
        options = args.normalize, args.clip, args.entropy_bonus, args.temperature
        update_id = None if args.id is None else str(args.id)[:128]
        return UpdateRequest(requests, args.actions, args.advantages, args.old_logprobs, *options, update_id)

    def _read_save(self, args: SaveArguments) -> Path:
        if "\0" in args.path:
            raise _create_argument_error("path", args.path, "have no NUL character")
        if not self._save_dir:
            return Path(args.path).expanduser().resolve()
        if self._save_dir not in (directory := (self._save_dir / args.path).resolve()).parents:
            raise _create_argument_error("path", args.path, f"be below inference.save_dir={self._save_dir}")
        return directory

    def _encode_contexts(self, contexts: list) -> list[Tokens]:
        tokenizer = self.reader.tokenizer
        if not tokenizer.supports_chat and any(map(is_chat, contexts)):
            raise UserError("`contexts` has chat messages, but the model has no chat template: pass text")
        items = [tokenizer.render(item, add_generation_prompt=True) if is_chat(item) else item for item in contexts]
        encoded = iter(tokenizer.encode([item for item in items if isinstance(item, str)]))
        rows = [next(encoded) if isinstance(item, str) else item for item in items]
        self._check_tokens("contexts", contexts, rows)
        return rows

    def _check_tokens(self, name: str, items: list, rows: list[Tokens]) -> None:
        for index, row in enumerate(rows):
            if not row or max(row) >= self.reader.vocab_size:
                requirement = f"have token ids below {self.reader.vocab_size}" if row else "have at least 1 token"
                raise _create_argument_error(f"{name}[{index}]", items[index], requirement)

    def _check_length(self, index: int, suffix: str, length: int) -> None:
        if length > self.reader.context_length:
            limit = f"model.encoder_seq_length={self.reader.context_length}"
            raise UserError(f"`contexts[{index}]` with {suffix} has {length} tokens; expected at most {limit}")


def _validate_arguments[T: Arguments](schema: type[T], values: dict[str, Any]) -> T:
    try:
        return schema.model_validate(values)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
    name = str(error["loc"][0]) + "".join(f"[{index}]" for index in error["loc"][1:])
    if error["type"] == "missing":
        raise UserError(f"the argument `{name}` is required")
    if error["type"] == "extra_forbidden":
        raise UserError(f"unknown argument `{name:.100}`; expected one of {', '.join(schema.model_fields)}")
    requirement = error["msg"].partition(" should ")[2].partition(" after validation")[0]
    raise _create_argument_error(name, error["input"], requirement)


def _create_argument_error(name: str, value: object, requirement: str) -> UserError:
    return UserError(f"`{name}` must {requirement}, not {reprlib.repr(value):.200}")


def _check_entry_counts(args: ScoreArguments, *names: str) -> None:
    for name in names:
        if len(entries := getattr(args, name)) != len(args.contexts):
            raise _create_argument_error(name, entries, f"have one entry for each of the {len(args.contexts)} contexts")
