"""A policy over candidate continuations: the softmax of their summed log-probs.

In a batch, a discrete action is one trained token: the first of the selected candidate. Its log-prob, advantage and
value are those of the action, so algorithms treat sampled tokens and discrete actions identically.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nemo_like_aligner.core import Batch, LogProbsHead, LossFunction, Metrics, Outputs, TrainEngine

ACTIONS_KEY = "discrete_actions"  # in a row's record


@dataclass(frozen=True)
class DiscreteAction:
    position: int  # in the row
    candidates: list[list[int]]
    selected_index: int


def compute_logprobs(model: TrainEngine, batch: Batch, head: LogProbsHead) -> Tensor:
    """[N] for a batch that may have discrete actions."""
    if not _has_discrete_actions(batch):
        return model.forward(batch, head)["logprobs"]
    expanded = _expand_candidates(batch)
    return _reduce_candidates(model.forward(expanded, head), expanded)["logprobs"]


def train_step(model: TrainEngine, batch: Batch, head: LogProbsHead, loss: LossFunction) -> tuple[Metrics, Outputs]:
    """`TrainEngine.train_step` for a batch that may have discrete actions."""
    if not _has_discrete_actions(batch):
        return model.train_step(batch, head, loss)

    def compute_losses(outputs: Outputs, micro_batch: Batch) -> dict[str, Tensor]:
        source_rows = batch.select(micro_batch.per_row["group"].cpu().unique()).to(outputs["logprobs"].device)
        return loss(_reduce_candidates(outputs, micro_batch), source_rows)

    expanded = _expand_candidates(batch)
    metrics, outputs = model.train_step(expanded, head, compute_losses)
    return metrics, _reduce_candidates(outputs, expanded)


def _has_discrete_actions(batch: Batch) -> bool:
    return any(record.get(ACTIONS_KEY) for record in batch.records)


def _expand_candidates(batch: Batch) -> Batch:
    """Turn each row into a group with a row for every candidate, in turn order, so that adjacent rows share a prefix.

    `action` indexes the trained tokens of `batch`. `candidate` counts from 1, and is 0 for a sampled token.
    """
    indices = torch.where(batch.loss_mask, batch.loss_mask.cumsum(0) - 1, -1).split(batch.lengths.tolist())
    entries = []  # tokens, action, candidate, group, is_selected
    for group, (row, action_indices, record) in enumerate(zip(batch.get_rows(), indices, batch.records, strict=True)):
        for action in record.get(ACTIONS_KEY, ()):
            for index, candidate in enumerate(action.candidates):
                tokens = torch.cat([row[: action.position], torch.tensor(candidate)])
                in_candidate = torch.arange(len(tokens)) >= action.position
                column = torch.where(in_candidate, action_indices[action.position], -1)
                entries.append((tokens, column, in_candidate * (index + 1), group, index == action.selected_index))
            action_indices[action.position] = -1
        if (action_indices >= 0).any():  # some turns were free text
            entries.append((row, action_indices, torch.zeros_like(row), group, True))
    rows, actions, candidates, groups, is_selected = zip(*entries, strict=True)
    per_token = {"action": torch.cat(actions), "candidate": torch.cat(candidates), "loss_mask": torch.cat(actions) >= 0}
    per_row = {"group": torch.tensor(groups), "is_selected": torch.tensor(is_selected)}
    return replace(Batch.from_rows(rows), per_token=per_token, per_row=per_row)


def _reduce_candidates(outputs: Outputs, expanded: Batch) -> Outputs:
    actions, action_indices = expanded.get_trained("action").unique(return_inverse=True)
    candidates = expanded.get_trained("candidate")
    zeros = torch.zeros(len(actions), int(candidates.max()) + 1, device=candidates.device)

    def sum_by_candidate(values: Tensor) -> Tensor:
        return zeros.index_put((action_indices, candidates), values.float(), accumulate=True)

    scores, is_absent = sum_by_candidate(outputs["logprobs"]), sum_by_candidate(torch.ones_like(candidates)) == 0
    selected = sum_by_candidate(expanded.expand_to_tokens(expanded.per_row["is_selected"])).argmax(1, keepdim=True)
    policy = scores.masked_fill(is_absent, -torch.inf).log_softmax(1)
    entropy = -(policy.exp() * policy.masked_fill(is_absent, 0)).sum(1)
    logprobs = torch.where(is_absent[:, 0], policy.gather(1, selected).squeeze(1), scores[:, 0])
    entropy = torch.where(is_absent[:, 0], entropy, sum_by_candidate(outputs["entropy"])[:, 0])
    return {"logprobs": logprobs, "entropy": entropy}
