"""Runs episodes concurrently. An episode is one row, and keeps the token ids that were sampled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from nemo_like_aligner.common import UserError
from nemo_like_aligner.core import Batch, Deferred, SamplingParams
from nemo_like_aligner.core.inference import InferenceEngine, MultiTurnSession, Seed
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.rewards.sources import RewardResult
from nemo_like_aligner.rollout.discrete_actions import ACTIONS_KEY, DiscreteAction
from nemo_like_aligner.rollout.environments import EnvironmentPool, Observation

TURN_REWARDS = "turn_rewards"  # per token: the reward of a turn, at its last trained token
type Episodes = dict[int, Episode]  # by row


@dataclass
class Episode:
    first: Observation
    latest: Observation
    tokens: list[int] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)  # of the next turn
    logprobs: dict[int, float] = field(default_factory=dict)  # by the position of each trained token
    rewards: dict[int, float] = field(default_factory=dict)  # by the position of each turn's last trained token
    actions: list[DiscreteAction] = field(default_factory=list)


@dataclass(frozen=True)
class EpisodeRunner:
    environments: EnvironmentPool
    tokenizer: Tokenizer
    as_chat: bool  # observations are user turns; otherwise all text is concatenated
    add_bos: bool

    def run_episodes(self, inference: InferenceEngine, prompts: Batch, sampling: SamplingParams, seed: Seed) -> Batch:
        """Return a batch like `InferenceEngine.generate`. Rows with the same `group_id` start from the same state."""
        pending = enumerate(
            (int(np.random.SeedSequence([*seed, group_id]).generate_state(1)[0] >> 1), _get_reset_options(record))
            for group_id, record in zip(prompts.per_row["group_id"].tolist(), prompts.records, strict=True)
        )
        episodes: Episodes = {}
        running: Episodes = {}
        with inference.open_multi_turn_session(len(prompts), sampling, seed) as session:
            while running or len(episodes) < len(prompts):
                admitted = dict(islice(pending, session.capacity - len(running)))
                for index, observation in self.environments.reset(admitted).items():
                    episodes[index] = running[index] = self._start_episode(observation, sampling.context_length)
                actions = self._select_actions(session, running, sampling.greedy, seed)
                actions |= self._generate_actions(session, running)
                for index, observation in self.environments.step(actions).items():
                    if not self._advance_episode(running[index], observation, sampling.context_length):
                        del running[index]
                        session.release(index)
                        self.environments.release(index)
        return self._create_batch(list(episodes.values()), prompts)

    def _start_episode(self, observation: Observation, max_length: int) -> Episode:
        messages = _to_messages(observation)
        text = self.tokenizer.render(messages, add_generation_prompt=True) if self.as_chat else observation.text
        episode, (tokens,) = Episode(observation, observation), self.tokenizer.encode([text], add_bos=self.add_bos)
        if not tokens or not self._append_observation(episode, tokens, max_length):
            hint = f"it needs at least 1, and must fit with an action in model.encoder_seq_length={max_length}"
            raise UserError(f"the environment's first observation has {len(tokens)} tokens; {hint}")
        return episode

    def _advance_episode(self, episode: Episode, observation: Observation, max_length: int) -> bool:
        """Return whether the episode continues."""
        episode.latest, episode.rewards[max(episode.logprobs)] = observation, observation.reward
        if observation.is_final or len(episode.rewards) == self.environments.config.max_turns:
            return False
        if self.as_chat:
            tokens = self.tokenizer.encode_user_turn(episode.tokens, observation.text)
        else:
            ((tokens, _),) = self.tokenizer.encode_without_special_tokens([observation.text])
        return self._append_observation(episode, tokens, max_length)

    def _append_observation(self, episode: Episode, tokens: list[int], max_length: int) -> bool:
        """Return False, and append nothing, if the next action would exceed `max_length`."""
        texts = episode.latest.candidates or []
        episode.candidates = [row for row, _ in self.tokenizer.encode_without_special_tokens(texts)]
        if not all(episode.candidates):
            raise UserError(f"one of the environment's candidates has no tokens: {texts}")
        fits = len(episode.tokens) + len(tokens) + max(map(len, episode.candidates), default=1) <= max_length
        episode.tokens += tokens * fits
        return fits

    def _select_actions(self, session: MultiTurnSession, running: Episodes, greedy: bool, seed: Seed) -> dict[int, str]:
        candidates, actions = {index: x.candidates for index, x in running.items() if x.candidates}, {}
        for index, scores in sorted(session.score({x: running[x].tokens for x in candidates}, candidates).items()):
            episode, logprobs = running[index], torch.tensor(scores).log_softmax(0).numpy()
            position = len(episode.tokens)
            noise = np.random.default_rng([*seed, index, position]).gumbel(size=len(scores))
            selected = int((logprobs + noise * (not greedy)).argmax())
            episode.actions.append(DiscreteAction(position, episode.candidates, selected))
            episode.logprobs[position] = float(logprobs[selected])
            episode.tokens += episode.candidates[selected]
            actions[index] = (episode.latest.candidates or [])[selected]
        return actions

    def _generate_actions(self, session: MultiTurnSession, running: Episodes) -> dict[int, str]:
        histories, actions = {index: x.tokens for index, x in running.items() if not x.candidates}, {}
        for index, output in sorted(session.generate(histories).items()):
            running[index].logprobs.update(enumerate(output.logprobs, output.prompt_length))
            running[index].tokens += output.tokens[output.prompt_length :]
            actions[index] = self.tokenizer.decode_response(output.tokens, output.prompt_length)
        return actions

    def _create_batch(self, episodes: list[Episode], prompts: Batch) -> Batch:
        records: list[dict[str, Any]] = []
        for episode, record in zip(episodes, prompts.records, strict=True):
            messages = _to_messages(episode.first) if self.as_chat else None
            overrides = {"prompt": episode.first.text, "messages": messages, ACTIONS_KEY: episode.actions}
            records.append({"fields": {}, **record, **overrides})
        logprobs = torch.tensor([x.logprobs.get(index, math.nan) for x in episodes for index in range(len(x.tokens))])
        rewards = torch.tensor([x.rewards.get(index, 0.0) for x in episodes for index in range(len(x.tokens))])
        columns = {"loss_mask": ~logprobs.isnan(), "logprobs": logprobs.nan_to_num(), TURN_REWARDS: rewards}
        batch = replace(Batch.from_rows(x.tokens for x in episodes), records=records, per_row=prompts.per_row)
        return batch.with_token_columns(**columns).with_row_columns(
            ended=torch.tensor([x.latest.is_final for x in episodes]),
            turns=torch.tensor([len(x.rewards) for x in episodes]),
            success=torch.tensor([x.latest.success for x in episodes]),
        )


def sum_turn_rewards(samples: Batch) -> Deferred[RewardResult]:
    """The reward source of an environment."""
    return Deferred.from_value(RewardResult(samples.sum_by_row(samples.get_trained(TURN_REWARDS))))


def _to_messages(observation: Observation) -> list[dict[str, Any]]:
    return [{"role": "user", "content": observation.text}]


def _get_reset_options(record: Mapping[str, Any]) -> dict | None:
    return {**record["fields"], "prompt": record["prompt"]} if record else None
