"""Samples the next token, with noise that depends only on the request's seed and the position."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like_aligner.inference.scheduler import SequenceState
from nemo_like_aligner.kernels import fuse, get_kernels

BLOCK_SIZE = 256
# SplitMix64 (Steele, Lea and Flood 2014), as signed integers: its increment, then each round's shift and factor.
INCREMENT, ROUNDS = 0x9E3779B97F4A7C15 - 2**64, ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_get_group_key = attrgetter("greedy", "temperature", "top_k", "top_p", "repetition_penalty", "stops.token_ids")


def create_sampler(sequences: Sequence[SequenceState], device: torch.device, step_count: int = 1) -> Callable:
    """Like `Sampler`, for sequences whose sampling parameters may differ."""
    groups = defaultdict(list)
    for row, sequence in enumerate(sequences):
        groups[_get_group_key(sequence.sampling)].append(row)
    samplers = [Sampler([sequences[row] for row in rows], device, step_count) for rows in groups.values()]
    if len(samplers) == 1:
        return samplers[0]
    order = torch.tensor([row for rows in groups.values() for row in rows], device=device)

    def sample_groups(logits: Tensor) -> tuple[Tensor, ...]:
        chunks = logits[order].split(list(map(len, groups.values())))
        results = [sampler(chunk) for sampler, chunk in zip(samplers, chunks, strict=True)]
        return tuple(torch.cat(column)[order.argsort()] for column in zip(*results, strict=True))

    return sample_groups


class Sampler:
    """Samples one token per sequence in each of up to `step_count` calls, without synchronizing a GPU's host."""

    def __init__(self, sequences: Sequence[SequenceState], device: torch.device, step_count: int = 1) -> None:
        self._sampling = sampling = sequences[0].sampling
        rows = [[x.rng_key, len(x.tokens), x.prompt_length + x.sampling.min_new_tokens - 1] for x in sequences]
        self._keys, self._lengths, self._min_lengths = torch.tensor(rows, device=device).unsqueeze(2).unbind(1)
        stop_ids = sampling.stops.token_ids if any(length < min_length for _, length, min_length in rows) else ()
        self._stop_ids = torch.tensor(list(stop_ids), dtype=torch.long, device=device)
        self._history: Tensor | None = None
        if sampling.repetition_penalty != 1:
            width = max(len(x.tokens) for x in sequences) + step_count
            history = [x.tokens + x.tokens[:1] * (width - len(x.tokens)) for x in sequences]
            self._history = torch.tensor(history, device=device)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """fp32 `logits` [B, V], which it may overwrite -> tokens [B], and their log-probs [B] before any filter."""
        if self._sampling.logprob_temperature != 1:
            logits.div_(self._sampling.logprob_temperature)
        stop_logits, is_too_short = logits.index_select(1, self._stop_ids), self._lengths < self._min_lengths
        logits.index_copy_(1, self._stop_ids, stop_logits.masked_fill(is_too_short, -torch.inf))
        totals = _reduce_blocks(logits)
        log_total = torch.cat([totals, stop_logits.masked_fill(~is_too_short, -torch.inf)], 1).logsumexp(1)

        filtered = self._filter_logits(logits)
        if self._sampling.greedy:
            tokens = filtered.argmax(1, keepdim=True)
        else:
            totals = totals if filtered is logits else _reduce_blocks(filtered)
            tokens = _sample_tokens(filtered, totals, self._keys, self._lengths)
        if self._history is not None:
            self._history.scatter_(1, self._lengths, tokens)
        self._lengths = self._lengths + 1
        return tokens[:, 0], logits.gather(1, tokens)[:, 0] - log_total

    def _filter_logits(self, logits: Tensor) -> Tensor:
        """In transformers' order: repetition penalty, top-k, top-p."""
        sampling, penalty = self._sampling, self._sampling.repetition_penalty
        if self._history is not None:
            scores = logits.gather(1, self._history)
            logits = logits.scatter(1, self._history, torch.where(scores < 0, scores * penalty, scores / penalty))
        if sampling.greedy or (not sampling.top_k and sampling.top_p == 1):
            return logits
        return logits.masked_fill(logits < _find_threshold(logits, sampling.top_k, sampling.top_p), -torch.inf)


def _find_threshold(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """[B, 1] the lowest logit that passes both filters."""
    top = logits.topk(min(top_k or get_kernels(logits.device.type).top_p_candidate_count, logits.shape[1])).values
    if top_p == 1:
        return top[:, -1:]
    log_total = (top if top_k else logits).logsumexp(1, keepdim=True)
    while True:
        is_below = (top - log_total).exp().cumsum(1) < top_p
        if top_k or top.shape[1] == logits.shape[1] or not is_below[:, -1].any():
            return top.gather(1, is_below[:, :-1].sum(1, keepdim=True))
        top = logits.topk(min(8 * top.shape[1], logits.shape[1])).values


@fuse
def _reduce_blocks(logits: Tensor) -> Tensor:
    """[B, blocks] logsumexp"""
    if padding := -logits.shape[1] % BLOCK_SIZE:
        logits = F.pad(logits, (0, padding), value=-torch.inf)
    return logits.unflatten(1, (-1, BLOCK_SIZE)).logsumexp(2)


@fuse
def _sample_tokens(logits: Tensor, totals: Tensor, keys: Tensor, lengths: Tensor) -> Tensor:
    """[B, 1]. Gumbel-max over blocks, then within the block. Unlike a cumulative sum, it is robust to rounding."""
    counters = (lengths << 32) + torch.arange(BLOCK_SIZE + totals.shape[1], device=keys.device)
    noise = generate_uniform(keys, counters).log().neg().log().neg().float()
    block = (totals + noise[:, BLOCK_SIZE:]).argmax(1, keepdim=True)
    ids = block * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=keys.device)
    clamped = ids.clamp(max=logits.shape[1] - 1)
    scores = logits.gather(1, clamped).masked_fill(clamped != ids, -torch.inf) + noise[:, :BLOCK_SIZE]
    return clamped.gather(1, scores.argmax(1, keepdim=True))


def generate_uniform(keys: Tensor, counters: Tensor) -> Tensor:
    """fp64 in the open interval (0, 1): the outputs at `counters` of the SplitMix64 streams seeded with `keys`."""

    def shift_right(x: Tensor, bits: int) -> Tensor:
        return (x >> bits) & ((1 << 64 - bits) - 1)

    x = keys + counters * INCREMENT
    for bits, factor in ROUNDS:
        x = (x ^ shift_right(x, bits)) * factor
    return (shift_right(x ^ shift_right(x, 31), 12).double() + 0.5) * 2.0**-52
