"""The user's environments, with Gymnasium's `reset` and `step` on text. They run on rank 0."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from nemo_like_aligner.common import UserError, import_object
from nemo_like_aligner.core import RankZeroRunner
from nemo_like_aligner.rollout.config import EnvironmentConfig

RETURN_TYPES = {"reset": "(observation, info)", "step": "(observation, reward, terminated, truncated, info)"}


@dataclass(frozen=True)
class Observation:
    text: str
    candidates: list[str] | None  # None requests free text
    reward: float
    is_final: bool  # terminated or truncated
    success: float  # NaN if the environment does not report it


class EnvironmentPool:
    """One instance for each running episode, by episode id. Instances are reused."""

    def __init__(self, config: EnvironmentConfig, run_on_rank_zero: RankZeroRunner) -> None:
        """Creates one instance at once, so that its errors are raised before weights load."""
        self.config, self._run_on_rank_zero = config, run_on_rank_zero
        self._name = str(config.target).rpartition(":")[2]
        self._active: dict[int, Any] = {}
        self._idle: list[Any] = []
        run_on_rank_zero(self._load_class)

    def reset(self, arguments: Mapping[int, tuple[int, dict | None]]) -> dict[int, Observation]:
        """`arguments` has each episode's seed and options."""

        def reset_episode(episode_id: int) -> Observation:
            seed, options = arguments[episode_id]
            instance = self._active[episode_id]
            return self._observe("reset", f"seed={seed}", lambda: instance.reset(seed=seed, options=options))

        def reset_episodes() -> dict[int, Observation]:
            for episode_id in arguments:
                self._active[episode_id] = self._idle.pop() if self._idle else self._create_instance()
            return self._map_episodes(reset_episode, arguments)

        return self._run_on_rank_zero(reset_episodes)

    def step(self, actions: Mapping[int, str]) -> dict[int, Observation]:
        def step_episode(episode_id: int) -> Observation:
            action = actions[episode_id]
            return self._observe("step", repr(action), lambda: self._active[episode_id].step(action))

        return self._run_on_rank_zero(lambda: self._map_episodes(step_episode, actions))

    def release(self, episode_id: int) -> None:
        if episode_id in self._active:
            self._idle.append(self._active.pop(episode_id))

    def close(self) -> None:
        for instance in (*self._idle, *self._active.values()):
            if hasattr(instance, "close"):
                self._call_user_code("in close()", instance.close)

    def _load_class(self) -> None:
        try:
            factory = partial(import_object(str(self.config.target)), **self.config.options)
        except Exception as error:
            expected = "path/to/file.py:Class or module:Class"
            raise UserError(f"cannot load environment.class={self.config.target} ({expected}): {error!r}") from error
        self._create_instance = partial(self._call_user_code, "when it was created", factory)
        self._idle.append(self._create_instance())

    def _map_episodes(self, function: Callable[[int], Observation], ids: Iterable[int]) -> dict[int, Observation]:
        with ThreadPoolExecutor(self.config.threads) as pool:
            observations = pool.map(function, ids) if self.config.threads > 1 else map(function, ids)
            return dict(zip(ids, observations, strict=True))

    def _call_user_code(self, location: str, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except (Exception, SystemExit):
            cause = traceback.format_exc().rstrip()
            raise UserError(f"the environment {self._name} raised {location}:\n{cause}") from None

    def _observe(self, method: str, argument: str, function: Callable[[], Any]) -> Observation:
        result = self._call_user_code(f"in {method}({argument})", function)
        with suppress(TypeError, ValueError, AttributeError):
            text, *outcome, info = result
            reward, terminated, truncated = outcome if method == "step" else (*outcome, 0.0, False, False)
            listed, success = info.get("candidates"), float(info.get("is_success", math.nan))
            candidates = None if listed is None or terminated or truncated else list(listed)
            _, *encoded_candidates = map(str.encode, [text, *(candidates or [])])
            is_ordered_list = candidates != [] and not isinstance(listed, str | set)
            if all(encoded_candidates) and is_ordered_list and math.isfinite(float(reward)):
                return Observation(text, candidates, float(reward), bool(terminated or truncated), success)
        raise UserError(
            f"{self._name}.{method}({argument}) must return {RETURN_TYPES[method]}, with text, a finite reward and a "
            f"dict whose `candidates`, if any, are a list of non-empty strings. It returned {result!r:.1000}"
        )
