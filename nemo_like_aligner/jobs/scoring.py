"""A local reward model and critic from their config."""

from dataclasses import replace

import torch

from nemo_like_aligner.checkpoints.checkpoint import Checkpoint
from nemo_like_aligner.common import UserError
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.jobs.config import CriticJobConfig
from nemo_like_aligner.jobs.model_setup import ModelSetup, create_optimizer_options
from nemo_like_aligner.jobs.sections import ScoringConfig
from nemo_like_aligner.rewards.scorer import LocalScorer, Standardization
from nemo_like_aligner.training.checkpoint_manager import CheckpointManager
from nemo_like_aligner.training.critic import LocalCritic
from nemo_like_aligner.training.metrics_logger import MetricsLogger


def merge_attributes(config: ScoringConfig, setup: ModelSetup) -> ModelSetup:
    """If requested, replace the head by one whose only output is the weighted sum of its outputs."""
    checkpoint, width = setup.checkpoint, setup.checkpoint.head_width or 1
    weights = config.attribute_weights or [1 / width] * width
    for key, count in (("attribute_weights", len(weights)), ("num_attributes", config.num_attributes or width)):
        if count != width:
            raise UserError(f"model.regression.{key} implies {count} outputs, but {checkpoint.source} has {width}")
    if config.attribute_weights and not config.merge_attributes:
        raise UserError("model.regression.attribute_weights needs model.regression.merge_attributes=true")
    if not config.merge_attributes or weights == [1]:
        return setup
    head = {key: torch.tensor([weights]) @ tensor.float() for key, tensor in checkpoint.head.items()}
    return replace(setup, checkpoint=remove_reward_statistics(checkpoint.replace(head=head)))


def remove_reward_statistics(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.replace(metadata={k: v for k, v in checkpoint.metadata.items() if not k.startswith("reward_")})


def create_scorer(engine: Engine, standardize: Standardization) -> LocalScorer:
    fingerprint = engine.distributed.run_on_rank_zero(lambda: engine.checkpoint.fingerprint)
    return LocalScorer(engine.optimize_for_inference(), standardize, engine.checkpoint.pad_id, fingerprint)


def create_critic(
    config: CriticJobConfig, setup: ModelSetup, distributed: DistributedContext
) -> tuple[LocalScorer | None, LocalCritic]:
    """A combined critic also has a scorer, with the critic's initial weights."""
    if (width := setup.checkpoint.head_width) > 1:
        raise UserError(f"{setup.checkpoint.source} has {width} outputs: set merge_attributes=true for a critic")
    standardize = create_standardization(config.scoring, setup.checkpoint)
    if is_combined := config.combine_rm_and_critic_server:
        require_head(setup.checkpoint, "; for a critic alone, set trainer.ppo.combine_rm_and_critic_server=false")
    manager = CheckpointManager(config.experiment, distributed, setup.get_identity("critic", distributed))
    max_norm, offload = config.gradient_clip_val, bool(config.offload)
    optimizer = create_optimizer_options(config.optimizer, config.max_steps, max_norm, offload)
    engine = setup.create_engine(distributed, optimizer, head_width=1)
    scorer = create_scorer(engine.create_reference_model("reward model"), standardize) if is_combined else None
    logger = MetricsLogger(config.experiment, config.get_values(), distributed.run_on_rank_zero)
    return scorer, LocalCritic(config.critic, engine, standardize, manager, logger)


def require_head(checkpoint: Checkpoint, hint: str = "") -> None:
    if not checkpoint.head_width:
        cause = f"{checkpoint.source} has no reward head (score, rm_head or value_head), so it cannot compute rewards"
        raise UserError(f"{cause}: train one with train_reward_model, or name a reward model{hint}")


def create_standardization(config: ScoringConfig, checkpoint: Checkpoint) -> Standardization:
    if not config.standardize:
        return Standardization()
    key, source = "model.reward_standardization", checkpoint.source
    if checkpoint.head_width > 1:
        raise UserError(f"{key} needs one output, and {source} has {checkpoint.head_width}: set merge_attributes=true")
    mean = checkpoint.metadata.get("reward_mean") if config.mean is None else config.mean
    std = config.std or checkpoint.metadata.get("reward_std")
    if mean is None or not std:
        raise UserError(f"{source} does not store the statistics of its rewards: set {key}.mean and .std")
    return Standardization(mean, std)
