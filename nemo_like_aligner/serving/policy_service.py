"""The operations behind `Policy`: scoring actions, generating them, training on them, and saving."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from numpy.random import SeedSequence
from torch import Tensor

from nemo_like_aligner.algorithms.losses import compute_policy_loss
from nemo_like_aligner.common import UserError, files
from nemo_like_aligner.core import Batch, LogProbsHead, Metrics, Outputs, SamplingParams, StopCriteria
from nemo_like_aligner.core.inference import InferenceEngine
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.rewards.sources import decode_responses
from nemo_like_aligner.rollout.discrete_actions import ACTIONS_KEY, DiscreteAction, train_step

Tokens = list[int]
MAX_CACHED_REPLIES = 1024


class ScoreRequest(NamedTuple):
    context: Tokens
    candidates: list[Tokens]


class GenerateTextRequest(NamedTuple):
    contexts: list[Tokens]
    num_samples: int
    seed: tuple[int, ...]
    stop: tuple[str, ...]
    sampling: tuple[tuple[str, Any], ...]  # fields of SamplingParams


class UpdateRequest(NamedTuple):
    states: list[ScoreRequest]
    actions: list[int]
    advantages: list[float]
    old_logprobs: list[float]
    normalize: bool  # over the candidates
    clip: float
    entropy_bonus: float
    temperature: float
    id: str | None


class Completion(TypedDict):
    text: str
    tokens: Tokens
    logprobs: list[float]
    ended: bool


@dataclass
class PolicyService:
    """`score` and `generate` batch the requests of several clients."""

    model: Engine
    inference: InferenceEngine
    tokenizer: Tokenizer
    context_length: int
    prepare_training: Callable[[], None]  # called at the first update, so that scoring allocates no optimizer state
    _replies: dict[str, Metrics] = field(default_factory=dict)
    _saved_paths: set[Path] = field(default_factory=set)

    def score(self, requests: Sequence[Sequence[ScoreRequest]]) -> list[list[list[float]]]:
        rows, context_lengths, starts_group = [], [], []
        for state in (state for request in requests for state in request):
            remaining_tokens = 0
            for candidate in state.candidates:
                # The rows of a context form one group, unless that would exceed the memory plan's micro-batch.
                if is_full := (remaining_tokens := remaining_tokens - len(candidate)) < 0:
                    remaining_tokens = 2 * self.context_length - len(state.context) - len(candidate)
                rows.append(state.context + candidate)
                context_lengths.append(len(state.context))
                starts_group.append(is_full)
        batch = Batch.from_rows(rows).with_row_columns(group=torch.tensor(starts_group).cumsum(0))
        batch = batch.with_token_columns(loss_mask=batch.positions >= torch.tensor(context_lengths)[batch.row_ids])
        scores = iter(batch.sum_by_row(self.model.forward(batch, LogProbsHead())["logprobs"]).tolist())
        return [[[next(scores) for _ in state.candidates] for state in request] for request in requests]

    def generate(self, requests: Sequence[GenerateTextRequest]) -> list[list[list[Completion]]]:
        replies = {}
        for stop, settings in dict.fromkeys((request.stop, request.sampling) for request in requests):
            matching = {index: x for index, x in enumerate(requests) if (x.stop, x.sampling) == (stop, settings)}
            rows = [context for x in matching.values() for context in x.contexts for _ in range(x.num_samples)]
            seeds = [SeedSequence(x.seed).generate_state(len(x.contexts) * x.num_samples) for x in matching.values()]
            offsets = torch.tensor(np.concatenate(seeds).astype(np.int64))
            prompts = Batch.from_rows(rows).with_row_columns(seed_offset=offsets)
            stops = StopCriteria(self.tokenizer, stop)
            sampling = SamplingParams(stops, context_length=self.context_length, **dict(settings))
            completions = iter(decode_completions(self.inference.generate(prompts, sampling, ()), self.tokenizer))
            for index, request in matching.items():
                replies[index] = [[next(completions) for _ in range(request.num_samples)] for _ in request.contexts]
        return [replies[index] for index in range(len(requests))]

    def update(self, request: UpdateRequest) -> Metrics:
        """Takes one clipped step. A repeated request gets the cached reply."""
        if request.id in self._replies:
            return self._replies[request.id]
        batch, clip = _create_action_batch(request), request.clip

        def compute_losses(outputs: Outputs, micro_batch: Batch) -> dict[str, Tensor]:
            logprobs, entropy = (micro_batch.sum_by_row(outputs[name]) for name in ("logprobs", "entropy"))
            ratio = (logprobs - micro_batch.per_row["old_logprob"]).exp()
            loss = compute_policy_loss(ratio, micro_batch.per_row["advantage"], clip, clip)
            loss = loss - request.entropy_bonus * entropy
            losses = {"loss": loss, "ratio": ratio, "clip_fraction": (ratio - 1).abs() > clip}
            return {name: values.sum() / len(batch) for name, values in losses.items()}

        if not self.model.is_trainable:
            self.prepare_training()
        head = LogProbsHead(request.temperature, request.entropy_bonus != 0 and not request.normalize)
        reply = train_step(self.model, batch, head, compute_losses)[0] | {"step": self.model.step_count}
        if request.id:
            self._replies = dict([*self._replies.items(), (request.id, reply)][-MAX_CACHED_REPLIES:])
        return reply

    def save(self, target: Path) -> str:
        """Overwrites only a path that this service has saved to."""
        run_on_rank_zero, temporary_path = self.model.distributed.run_on_rank_zero, files.get_temporary_path(target)
        with files.translate_os_errors(f"write {target}"):
            if target not in self._saved_paths and run_on_rank_zero(lambda: target.is_file() or any(target.glob("*"))):
                raise UserError(f"{target} exists: remove it, or choose another path")
            run_on_rank_zero(lambda: files.remove_temporary_path(target))
            run_on_rank_zero(lambda: temporary_path.mkdir(parents=True))
            with self.model.distributed.track_phase("saving"):
                self.model.export(temporary_path, self.tokenizer.metadata)
            run_on_rank_zero(lambda: files.commit_temporary_path(target))
        self._saved_paths.add(target)
        return str(target)


def decode_completions(samples: Batch, tokenizer: Tokenizer) -> list[Completion]:
    """Converts the result of `InferenceEngine.generate` to JSON values."""
    lengths, texts = samples.trained_lengths.tolist(), decode_responses(samples, tokenizer)
    tokens, logprobs = samples.tokens[samples.loss_mask].split(lengths), samples.get_trained("logprobs").split(lengths)
    rows = zip(texts, tokens, logprobs, samples.per_row["ended"].tolist(), strict=True)
    return [Completion(text=text, tokens=x.tolist(), logprobs=y.tolist(), ended=ended) for text, x, y, ended in rows]


def _create_action_batch(request: UpdateRequest) -> Batch:
    pairs = list(zip(request.states, request.actions, strict=True))
    batch = Batch.from_rows(state.context + state.candidates[action] for state, action in pairs)
    advantages, old_logprobs = torch.tensor(request.advantages), torch.tensor(request.old_logprobs)
    batch = batch.with_row_columns(advantage=advantages, old_logprob=old_logprobs)
    offsets = batch.positions - torch.tensor([len(state.context) for state, _ in pairs])[batch.row_ids]
    if not request.normalize:
        return batch.with_token_columns(loss_mask=offsets >= 0)
    records = [{ACTIONS_KEY: [DiscreteAction(len(state.context), state.candidates, action)]} for state, action in pairs]
    return replace(batch, records=records).with_token_columns(loss_mask=offsets == 0)
