"""Prefill and decode micro-batches. Each pipeline stage gets a virtual engine, so that no stage is idle."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

import torch
from torch import Tensor

from nemo_like_aligner.core.inference import Tokens
from nemo_like_aligner.engine import packing
from nemo_like_aligner.engine.model import MicroBatch, Model
from nemo_like_aligner.inference.scheduler import Scheduler, SequenceState
from nemo_like_aligner.kernels.kv_cache import KVCache

BUCKET_STEP = 32  # padded sizes are powers of two up to this, and its multiples above


class VirtualEngine:
    """A scheduler with its cache. Its micro-batches must run in the order of their creation."""

    def __init__(self, model: Model, buffer: Tensor, max_running: int) -> None:
        group_count = model.spec.kv_group_count // model.tp_group.size()
        self._model, self._cache = model, KVCache(buffer, model.layer_range, group_count, model.spec.head_size)
        self.scheduler = Scheduler(self._cache.storage.shape[2], max_running)

    def prepare_decode(self, sequences: list[SequenceState], step_count: int, max_pages: int) -> "DecodeBatch":
        for sequence in sequences:
            self.scheduler.allocate_pages(sequence, step_count - 1)
        self._cache.zero_pages(self.scheduler.touched_page_count)
        return DecodeBatch(self._model, self._cache, sequences, max_pages)

    def prepare_prefill(
        self, sequences: list[SequenceState], postprocess: Callable, suffixes: Sequence[list[Tokens]] = ()
    ) -> list[MicroBatch]:
        """Creates a row for each suffix (default: one, empty) of each sequence. The suffixes are not cached.

        `postprocess` gets a pack's sequences, and each row's hidden states from the sequence's last token on.
        """
        for sequence in sequences:
            self.scheduler.allocate_pages(sequence)
        suffixes = suffixes or [[[]]] * len(sequences)
        owners = [index for index, row_suffixes in enumerate(suffixes) for _ in row_suffixes]
        rows = [sequences[owner].tokens + suffix for owner, suffix in zip(owners, chain(*suffixes), strict=True)]
        groups = [list(group) for _, group in groupby(range(len(rows)), owners.__getitem__)]
        by_first_row = {group[0]: sequence for group, sequence in zip(groups, sequences, strict=True)}
        encoded_slots = [[-1 - x.get_slot(position) for position in range(x.cached_length)] for x in sequences]
        cached = {row: encoded_slots[owner] for row, owner in enumerate(owners)}
        budget = self._model.get_pack_budget(sum(len(x.tokens) - x.cached_length for x in sequences))
        micro_batches = []
        for pack_groups in packing.split_by_budget(rows, groups, budget, None, cached):
            pack = packing.build_pack(rows, list(chain(*pack_groups)), cached)
            starts = (len(sequences[owners[row]].tokens) - 1 for row in pack.rows)
            outputs = [x for indices, start in zip(pack.token_indices, starts, strict=True) for x in indices[start:]]
            attention = PrefillAttention(self._model, pack, by_first_row, self._cache)
            callback = partial(postprocess, [by_first_row[group[0]] for group in pack_groups])
            micro_batches.append(self._model.create_micro_batch(pack, torch.tensor(outputs), callback, attention))
        self._cache.zero_pages(self.scheduler.touched_page_count)
        for sequence in sequences:
            sequence.cached_length = len(sequence.tokens)
        return micro_batches


class PrefillAttention:
    """Pack attention that also reads the cached tokens of `sequences` (by first row), and stores their new tokens."""

    def __init__(self, model: Model, pack: packing.Pack, sequences: Mapping[int, SequenceState], cache: KVCache):
        cached = dict.fromkeys(index for indices in pack.token_indices for index in indices if index < 0)
        appended = {index: len(pack.tokens) + offset for offset, index in enumerate(cached)}
        key_indices = [[appended.get(index, index) for index in indices] for indices in pack.token_indices]
        self._attention = model.create_pack_attention(replace(pack, token_indices=key_indices))
        self._cache, self._cached_slots = cache, cache.index_slots([-1 - index for index in cached])
        new_tokens = [
            (indices[position], sequence.get_slot(position))
            for row, indices in zip(pack.rows, pack.token_indices, strict=True)
            if (sequence := sequences.get(row))
            for position in range(max(sequence.cached_length, sequence.shared_prefix_length), len(sequence.tokens))
        ]
        self._new_indices, slots = torch.tensor(new_tokens, device=cache.device).unbind(1)
        self._new_slots = cache.index_slots(slots)

    def __call__(self, layer: int, window: int | None, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self._cache.write(layer, self._new_slots, *(x.index_select(0, self._new_indices) for x in (keys, values)))
        if len(self._cached_slots[0]):
            cached_keys, cached_values = self._cache.read(layer, self._cached_slots)
            keys, values = torch.cat([keys, cached_keys]), torch.cat([values, cached_values])
        return self._attention(layer, window, queries, keys, values)


class DecodeBatch:
    """The device state of sequences that decode together. A step reads only tensors, and never blocks a GPU's host."""

    def __init__(self, model: Model, cache: KVCache, sequences: Sequence[SequenceState], max_pages: int) -> None:
        self._model, self._cache, self._is_padded = model, cache, model.kernels.pads_decode_batch
        # With few distinct shapes, few CUDA graphs cover every step.
        self.row_count = _round_to_bucket(len(sequences)) if self._is_padded else len(sequences)
        width = _round_to_bucket(max_pages) if self._is_padded else max(len(x.pages) for x in sequences)
        rows = [[x.tokens[-1], len(x.tokens), x.max_length, *x.pages, *[0] * (width - len(x.pages))] for x in sequences]
        table = torch.tensor(rows + [[0] * (3 + width)] * (self.row_count - len(rows)), device=model.device)
        (self._tokens, self._lengths, self._max_lengths), self._table = table[:, :3].T.contiguous(), table[:, 3:]

    def compute_hidden_states(self) -> Tensor:
        model, args = self._model, (self._tokens, self._lengths, self._table, self._cache.pointer)
        if not self._is_padded:
            # As fast as inference mode, whose tensors could not be used in training if a library retained one.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return self._run_step(*args)
        stage_inputs = [] if model.pre_process else [model.decoder.input_tensor]
        return model.graphs.run(self._run_step, *args, *stage_inputs) if model.graphs else self._run_step(*args)

    def append_tokens(self, tokens: Tensor) -> None:
        """A sequence at its maximum length overwrites its last slot, which nothing else reads."""
        self._tokens[: len(tokens)] = tokens
        self._lengths = torch.minimum(self._lengths + 1, self._max_lengths)

    def _run_step(self, tokens: Tensor, lengths: Tensor, table: Tensor, pointer: Tensor, *inputs: Tensor) -> Tensor:
        if inputs:
            self._model.set_input_tensor(*inputs)
        attention = self._model.kernels.create_decode_attention(self._cache, pointer, lengths, table)
        return self._model.compute_hidden_states(tokens, (lengths - 1).clamp(min=0), attention)


def _round_to_bucket(size: int) -> int:
    return 1 << (size - 1).bit_length() if size <= BUCKET_STEP else size + -size % BUCKET_STEP
