"""Sends micro-batches down the pipeline and sampled tokens back, with non-blocking sends."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like_aligner.engine.model import MicroBatch, Model


class PipelineCommunicator:
    """megatron-core's schedule drains the pipeline in each call, which would leave all stages but one idle.

    Tokens return on a gloo group: in NCCL, two ranks that both send before they receive can deadlock.
    """

    def __init__(self, model: Model, host_group: dist.ProcessGroup) -> None:
        self._model, self._host_group = model, host_group
        *self._receivers, self._source_rank = dist.get_process_group_ranks(model.pg_collection.mp)
        self._pending_sends: deque[Any] = deque()

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[Any]:
        """Runs this stage. The last stage returns the results of `postprocess`."""
        model, group, results = self._model, self._model.pp_group, []
        for micro_batch in micro_batches:
            if not model.pre_process:
                shard_count = model.tp_group.size() if model.config.sequence_parallel else 1
                shape = -(-micro_batch.token_count // shard_count), 1, model.spec.hidden_size
                stage_input = torch.empty(shape, dtype=model.options.dtype, device=model.device)
                dist.recv(stage_input, group=group, group_src=group.rank() - 1)
                model.set_input_tensor(stage_input)
            hidden = micro_batch.compute_hidden_states()
            if model.post_process:
                results.append(micro_batch.postprocess(hidden)[1])
            else:
                self._track_send(dist.isend(hidden.contiguous(), group=group, group_dst=group.rank() + 1))
        return results

    def start_broadcast(self, results: list[Tensor], shape: tuple[int, int]) -> Callable[[], Tensor]:
        """Returns a function that waits for the last rank's `results`. All ranks use those, so none can diverge."""
        if dist.get_rank() == self._source_rank:
            table = torch.cat(results).cpu()
            for rank in self._receivers:
                self._track_send(dist.isend(table, rank, self._host_group))
            return lambda: table
        table = torch.empty(shape)
        work: Any = dist.irecv(table, self._source_rank, self._host_group)
        return lambda: (work.wait(), table)[1]

    def flush(self) -> None:
        while self._pending_sends:
            self._pending_sends.popleft().wait()

    def _track_send(self, work: Any) -> None:
        self._pending_sends.append(work)
        if len(self._pending_sends) > max(len(self._receivers), 1) * self._model.pp_group.size():
            self._pending_sends.popleft().wait()
