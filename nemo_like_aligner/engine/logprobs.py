"""Log-probs and entropy from hidden states, one vocabulary block at a time, so that full logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor

from nemo_like_aligner.kernels import fuse
from nemo_like_aligner.kernels.interface import Kernels


@dataclass(frozen=True)
class OutputLayer:
    weight: Tensor  # this rank's rows; those beyond `vocab_size` are padding
    vocab_size: int
    group: dist.ProcessGroup  # the tensor-parallel ranks
    kernels: Kernels

    def compute_logprobs(self, hidden: Tensor, ids: Tensor, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        hidden = copy_to_tensor_model_parallel_region(hidden, self.group)
        return _LogProbs.apply(hidden, self, ids, temperature, entropy)

    @torch.no_grad()
    def compute_top_tokens(self, hidden: Tensor, count: int) -> Tensor:
        def merge_top(logits: list[Tensor], ids: list[Tensor]) -> tuple[Tensor, Tensor]:
            top = torch.cat(logits, 1).topk(count)
            return top.values, torch.cat(ids, 1).gather(1, top.indices)

        top_ids = torch.zeros(len(hidden), count, dtype=torch.long, device=hidden.device)
        top_logits = torch.full_like(top_ids, -torch.inf, dtype=torch.float32)
        first_id = self.group.rank() * len(self.weight)
        for rows, logits, _, _ in self.iterate_blocks(hidden, top_ids[:, :0]):
            top = logits.float().topk(min(count, logits.shape[1]))
            top_logits, top_ids = merge_top([top_logits, top.values], [top_ids, top.indices + first_id + rows.start])
        return merge_top(self.all_gather(top_logits), self.all_gather(top_ids))[1] if self.group.size() > 1 else top_ids

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        tensors = [torch.empty_like(tensor) for _ in range(self.group.size())]
        dist.all_gather(tensors, tensor, group=self.group)
        return tensors

    def iterate_blocks(
        self, hidden: Tensor, ids: Tensor, saved_logits: list[Tensor] | None = None
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Yields weight rows, logits [N, C], the columns of `ids` [N, K], and whether those are in the block.

        It consumes `saved_logits`, those of the first blocks.
        """
        first_id = self.group.rank() * len(self.weight)
        row_count = min(len(self.weight), self.vocab_size - first_id)
        width = max(256, self.kernels.block_logit_count // max(len(hidden), 1) // 256 * 256)
        for start in range(0, row_count, width):
            rows = slice(start, min(start + width, row_count))
            logits = saved_logits.pop(0) if saved_logits else hidden @ self.weight[rows].T
            columns = ids - (first_id + start)
            clamped = columns.clamp(0, logits.shape[1] - 1)
            yield rows, logits, clamped, clamped == columns


def _scale_logits(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


@fuse
def _reduce_block(logits: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    """[2, N] the logsumexp, and the expected logit under the softmax (zeros unless `with_entropy`)."""
    logits = _scale_logits(logits, temperature)
    log_p = logits.log_softmax(1)  # one pass over memory; logsumexp makes four
    mean = (log_p.exp() * logits).sum(1) if with_entropy else logits.new_zeros(logits.shape[0])
    return torch.stack([logits[:, 0] - log_p[:, 0], mean])


def _merge_blocks(blocks: list[Tensor]) -> Tensor:
    """Combines results of `_reduce_block`."""
    stacked = torch.stack(blocks)
    log_total = stacked[:, 0].logsumexp(0)
    return torch.stack([log_total, (stacked[:, 1] * (stacked[:, 0] - log_total).exp()).sum(0)])


@fuse
def _compute_grad_logits(
    logits: Tensor,
    temperature: float,
    columns: Tensor,
    grad_columns: Tensor,
    log_total: Tensor,
    entropy: Tensor,
    grad_sum: Tensor,
    grad_entropy: Tensor | None,
) -> Tensor:
    """d logprob / d logit = onehot - p, and d entropy / d logit = -p (log p + entropy). May overwrite `logits`."""
    log_p = _scale_logits(logits, temperature).sub_(log_total)
    factor = -grad_sum if grad_entropy is None else -grad_sum - grad_entropy * (log_p + entropy)
    return log_p.exp_().mul_(factor).scatter_add_(1, columns, grad_columns).to(logits.dtype)


class _LogProbs(torch.autograd.Function):
    """The backward pass recomputes the blocks that were not saved, and adds directly to the gradient buffer."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, layer: OutputLayer, ids: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        blocks, target_logits = [], torch.zeros_like(ids, dtype=torch.float32)
        ctx.saved_logits = []
        for rows, logits, columns, in_block in layer.iterate_blocks(hidden, ids):
            if ctx.needs_input_grad[0] and len(hidden) * rows.stop * logits.itemsize <= layer.kernels.saved_logit_bytes:
                ctx.saved_logits.append(logits)
            target_logits += logits.gather(1, columns).float() * in_block / temperature
            blocks.append(_reduce_block(logits, temperature, with_entropy))
        merged = _merge_blocks(blocks)
        if layer.group.size() > 1:
            merged = _merge_blocks(layer.all_gather(merged))
            dist.all_reduce(target_logits, group=layer.group)
        log_total, mean = merged
        entropy = log_total - mean if with_entropy else mean.clone()
        ctx.save_for_backward(hidden, ids, log_total, entropy)
        ctx.layer, ctx.temperature, ctx.with_entropy = layer, temperature, with_entropy
        return target_logits - log_total.unsqueeze(1), entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, ids, log_total, entropy), weight = ctx.saved_tensors, ctx.layer.weight
        grad_targets = grad_logprobs / ctx.temperature
        entropy_factor = grad_entropy.unsqueeze(1) / ctx.temperature if ctx.with_entropy else None
        per_token = log_total.unsqueeze(1), entropy.unsqueeze(1), grad_targets.sum(1, keepdim=True), entropy_factor
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for rows, logits, columns, in_block in ctx.layer.iterate_blocks(hidden, ids, ctx.saved_logits):
            grad_logits = _compute_grad_logits(logits, ctx.temperature, columns, grad_targets * in_block, *per_token)
            grad_hidden += grad_logits @ weight[rows]
            if weight.requires_grad:
                ctx.layer.kernels.add_weight_gradient(hidden, grad_logits, weight.main_grad[rows])
        return grad_hidden.to(hidden.dtype), None, None, None, None
