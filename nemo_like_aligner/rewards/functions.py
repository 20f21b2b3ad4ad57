"""Rewards from `function(prompt, response, **fields)`, or an object's `batch(prompts, responses, fields)`."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_like_aligner.common import Registry, UserError, import_object
from nemo_like_aligner.core import Batch, Deferred, RankZeroRunner
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.rewards.sources import RewardResult, decode_responses

REWARD_FUNCTIONS = Registry[Callable]("reward function", __package__)


def register_reward[T: Callable](name: str) -> Callable[[T], T]:
    """Make a function or class available as `{function: name}`."""

    def register(function: T) -> T:
        REWARD_FUNCTIONS.register(name, function)
        return function

    return register


def load_reward_function(target: str, options: Mapping[str, Any]) -> Any:
    """A class is constructed with `options`, and a function gets them in each call."""
    if ":" not in target and target not in REWARD_FUNCTIONS:
        names = ", ".join(REWARD_FUNCTIONS.get_all())
        raise UserError(f"rewards: function={target} is invalid; expected {names}, path/to/file.py:name or module:name")
    try:
        function = import_object(target) if ":" in target else REWARD_FUNCTIONS.get(target)
        if inspect.isclass(function):
            return function(**options)
        inspect.signature(function).bind_partial(None, None, **options)
        return partial(function, **options)
    except Exception as error:
        raise UserError(f"cannot load the reward function {target}: {type(error).__name__}: {error}") from error


class FunctionRewards:
    """Runs on rank 0 when the result is requested, by which time the reward servers have their requests."""

    def __init__(self, name: str, load: Callable[[], Any], tokenizer: Tokenizer, run_on_rank_zero: RankZeroRunner):
        self._name, self._tokenizer, self._run_on_rank_zero = name, tokenizer, run_on_rank_zero
        self._function: Any
        run_on_rank_zero(lambda: setattr(self, "_function", load()))

    def __call__(self, samples: Batch) -> Deferred[RewardResult]:
        return Deferred(lambda: RewardResult(self._run_on_rank_zero(partial(self._compute_rewards, samples))))

    def _compute_rewards(self, samples: Batch) -> Tensor:
        prompts, fields = ([record[name] for record in samples.records] for name in ("prompt", "fields"))
        texts, is_batched = decode_responses(samples, self._tokenizer), hasattr(self._function, "batch")

        def create_error(row: int, cause: str) -> UserError:
            sample = f"\n  prompt: {prompts[row]!r}\n  response: {texts[row]!r}\n  fields: {fields[row]!r}"
            return UserError(f"the reward function `{self._name}` {cause}{sample}")

        def score_rows(rows: slice) -> list[Any]:
            if not is_batched:
                return list(map(self._call_function, prompts[rows], texts[rows], fields[rows]))
            if len(values := list(self._function.batch(prompts[rows], texts[rows], fields[rows]))) != len(texts[rows]):
                raise ValueError(f"{len(values)} rewards for {len(texts[rows])} samples")
            return values

        def score_row(row: int) -> Any:
            try:
                return score_rows(slice(row, row + 1))[0]
            except (Exception, SystemExit):  # generated code that the function executes may call exit()
                raise create_error(row, f"raised:\n{traceback.format_exc().rstrip()}") from None

        try:
            values = score_rows(slice(None)) if is_batched else [score_row(row) for row in range(len(texts))]
        except UserError:
            raise
        except (Exception, SystemExit):
            cause = traceback.format_exc().rstrip()
            for row in range(len(texts)):  # reports the sample, if a single one causes the error
                score_row(row)
            raise create_error(0, f"raised on the batch that begins with this sample:\n{cause}") from None

        rewards = torch.full((len(texts),), torch.nan)
        for row, value in enumerate(values):
            with suppress(TypeError, ValueError, RuntimeError, OverflowError):
                rewards[row] = torch.nan if isinstance(value, str) else float(value)
            if not rewards[row].isfinite():
                raise create_error(row, f"returned {value!r}, which is not a finite number")
        return rewards

    def _call_function(self, prompt: Any, response: str, fields: dict[str, Any]) -> Any:
        """Pass the fields that the function has parameters for."""
        parameters = inspect.signature(self._function).parameters
        accepts_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        names = (fields.keys() if accepts_all else parameters.keys()) - set(list(parameters)[:2])
        return self._function(prompt, response, **{name: value for name, value in fields.items() if name in names})
