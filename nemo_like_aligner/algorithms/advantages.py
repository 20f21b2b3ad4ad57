"""From rewards to advantages. Per-token tensors concatenate the N trained tokens of B rows."""

import torch
from torch import Tensor


def compute_token_rewards(scores: Tensor, kl: Tensor, lengths: Tensor, kl_penalty: float) -> Tensor:
    """The KL penalty of each token [N], plus the row's score [B] at its last token."""
    return (-kl_penalty * kl).index_add(0, lengths.cumsum(0) - 1, scores)


def compute_gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns (Schulman et al. 2016, eq. 16). The value after a row's last token is 0."""
    is_token = torch.arange(int(lengths.max()) + 1) < lengths.unsqueeze(1)  # [B, max length + 1]
    reward_table, value_table = (x.new_zeros(is_token.shape).masked_scatter(is_token, x) for x in (rewards, values))
    table = torch.zeros_like(reward_table)
    for t in reversed(range(is_token.shape[1] - 1)):
        delta = reward_table[:, t] + gamma * value_table[:, t + 1] - value_table[:, t]
        table[:, t] = delta + gamma * lam * table[:, t + 1]
    return table[is_token], table[is_token] + values


def normalize_advantages(advantages: Tensor) -> Tensor:
    return (advantages - advantages.mean()) * torch.rsqrt(advantages.var(correction=0) + 1e-8)


def compute_group_mean(values: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """For each of B samples, the mean and the size of its group."""
    _, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
    # In fp64 the mean of equal rewards is exact, so dividing by the std amplifies no rounding error.
    totals = torch.zeros(len(sizes), dtype=torch.float64).index_add(0, groups, values.double())
    return (totals / sizes)[groups].to(values.dtype), sizes[groups]


def compute_leave_one_out(rewards: Tensor, groups: Tensor) -> Tensor:
    """Each reward minus the mean of the others in its group (Kool et al. 2019); 0 in a group of one."""
    mean, size = compute_group_mean(rewards, groups)
    return (rewards - mean) * size / (size - 1).clamp(min=1)


def compute_group_advantages(rewards: Tensor, groups: Tensor, *, divide_by_std: bool) -> Tensor:
    """Shao et al. 2024, section 4.1.2. Without `divide_by_std`, Liu et al. 2025."""
    mean, size = compute_group_mean(rewards, groups)
    variance = compute_group_mean((rewards - mean).square(), groups)[0] * size / (size - 1).clamp(min=1)
    return (rewards - mean) / (variance.sqrt() + 1e-4) if divide_by_std else rewards - mean


def compute_length_penalty(lengths: Tensor, max_length: int, buffer: int) -> Tensor:
    """Grows from 0 to 1 over the last `buffer` tokens before `max_length` (Yu et al. 2025, eq. 13)."""
    return ((lengths - (max_length - buffer)) / buffer).clamp(min=0)
