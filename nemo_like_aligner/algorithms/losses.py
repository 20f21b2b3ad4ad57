"""Losses, with one value per token or per pair. The caller sums them and divides once."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_MARGIN = 1e-4  # a smaller margin is rounding error, as at the first step, and is not counted as correct


def compute_bernoulli_kl(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Between two Bernoulli distributions."""
    return compute_softmax_kl(*(F.pad(x.unsqueeze(-1), (0, 1)) for x in (logits, other_logits)))


# (chosen score - rejected score, strength of the preference). Bradley-Terry, and its variants in Wang et al. 2024.
RANKING_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "regular_bt": lambda margin, strength: -F.logsigmoid(margin),
    "margin_bt": lambda margin, strength: -F.logsigmoid(margin - strength),
    "scaled_bt": lambda margin, strength: -strength * F.logsigmoid(margin),
}
# (chosen log-ratio - rejected log-ratio, beta, scaled difference of the records' rewards).
# Rafailov et al. 2023, eq. 7; Azar et al. 2023, eq. 17; and the reward-aware losses of NVIDIA 2024.
PREFERENCE_LOSSES: dict[str, Callable[[Tensor, float, Tensor], Tensor]] = {
    "dpo": lambda margin, beta, reward_gap: -F.logsigmoid(beta * margin),
    "ipo": lambda margin, beta, reward_gap: (margin - 1 / (2 * beta)).square(),
    "rpo_sq": lambda margin, beta, reward_gap: (beta * margin - reward_gap).square(),
    "rpo_bwd_kl": lambda margin, beta, reward_gap: compute_bernoulli_kl(reward_gap, beta * margin),
    "rpo_fwd_kl": lambda margin, beta, reward_gap: compute_bernoulli_kl(beta * margin, reward_gap),
}


def compute_kto_loss(log_ratio: Tensor, desirable: Tensor, baseline: float, beta: float) -> Tensor:
    """Ethayarajh et al. 2024, eq. 8, before the class weights."""
    return 1 - torch.sigmoid(beta * torch.where(desirable, log_ratio - baseline, baseline - log_ratio))


def compute_softmax_kl(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Between two categorical distributions [..., K]."""
    return (logits.softmax(-1) * (logits.log_softmax(-1) - other_logits.log_softmax(-1))).sum(-1)


def compute_policy_loss(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """The clipped surrogate (Schulman et al. 2017, eq. 7), negated."""
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high))


def estimate_kl(logprobs: Tensor, reference: Tensor) -> Tensor:
    """A non-negative estimate of KL(policy || reference) (Shao et al. 2024, eq. 4)."""
    return (reference - logprobs).exp() - (reference - logprobs) - 1


def compute_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error, or that of the clipped value if it is larger. `clip` 0 disables clipping."""
    error = (values - returns).square()
    if clip:
        clipped = old_values + (values - old_values).clamp(-clip, clip)
        error = torch.maximum(error, (clipped - returns).square())
    return error / 2
