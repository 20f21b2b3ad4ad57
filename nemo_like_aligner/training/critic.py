"""A critic in this process. The critic server wraps it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_like_aligner.algorithms.losses import compute_value_loss
from nemo_like_aligner.common import UserError
from nemo_like_aligner.core import Batch, CheckpointInfo, Deferred, Outputs, Timers, TrainEngine, ValueHead, add_prefix
from nemo_like_aligner.rewards.scorer import Standardization
from nemo_like_aligner.training.checkpoint_manager import NEW_RUN_HINT, CheckpointManager
from nemo_like_aligner.training.config import CriticConfig
from nemo_like_aligner.training.metrics_logger import MetricsLogger

INITIAL_CHECKPOINT = CheckpointInfo(None, 0, None)


class LocalCritic:
    def __init__(
        self,
        config: CriticConfig,
        engine: TrainEngine,
        standardize: Standardization,
        manager: CheckpointManager,
        logger: MetricsLogger,
    ) -> None:
        """Loads the last checkpoint, since NeMo-Aligner's actor never names one."""
        self.engine, self.batch_size, self._clip = engine, config.global_batch_size, config.loss_clip_val
        self._standardize, self._manager, self._logger = standardize, manager, logger
        self._load_checkpoint([INITIAL_CHECKPOINT, *manager.checkpoints][-1])

    def compute_values(self, batch: Batch) -> Deferred[Tensor]:
        head = ValueHead(lambda rows: torch.ones_like(rows.tokens, dtype=torch.bool))
        return Deferred.from_value(self._standardize(self.engine.forward(batch, head)["scores"].squeeze(1)))

    def train_batch(self, batch: Batch) -> Deferred[list[float]]:
        return Deferred.from_value([self._train_step(x) for x in batch.split(self.batch_size) if x.loss_mask.any()])

    def save(self, run_id: str | None, step: int, keep: Sequence[int]) -> Deferred[None]:
        """Also keeps the previous checkpoint, for an actor that is killed before it has written its own."""
        if self._manager.config.checkpointing.enabled:
            self._check_run_id(run_id)
            earlier_steps = [checkpoint.step for checkpoint in self._manager.checkpoints if checkpoint.step < step]
            self._manager.save(run_id, step, {}, lambda info: self.engine.save(info.directory))  # type: ignore[arg-type]
            self._manager.retain_steps([*keep, *earlier_steps[-1:], step])
            self._loaded_state = self._manager.checkpoints[-1], self.engine.step_count
        return Deferred.from_value(None)

    def restore(self, run_id: str | None, step: int) -> Deferred[None]:
        self._check_run_id(run_id)
        checkpoints = {checkpoint.step: checkpoint for checkpoint in [INITIAL_CHECKPOINT, *self._manager.checkpoints]}
        if step not in checkpoints:
            raise UserError(
                f"the actor resumes at step {step}, but the critic's {self._manager.directory} has steps "
                f"{list(checkpoints)[1:]}: start the critic with its earlier log directory or, if the actor has a new "
                "one, with a new one and its own exp_manager.resume_from_checkpoint"
            )
        if self._loaded_state != (checkpoints[step], self.engine.step_count):
            self._load_checkpoint(checkpoints[step])
        self._manager.retain_steps(range(step + 1))  # the later ones have no actor checkpoint
        return Deferred.from_value(None)

    def _load_checkpoint(self, checkpoint: CheckpointInfo) -> None:
        self.engine.load(checkpoint.directory)
        self._loaded_state = checkpoint, self.engine.step_count
        self._logger.resume(self.engine.step_count)

    def _check_run_id(self, run_id: str | None) -> None:
        if self._manager.run_ids - {run_id}:
            raise UserError(f"the critic's {self._manager.directory} belongs to another actor's run; {NEW_RUN_HINT}")

    def _train_step(self, batch: Batch) -> float:
        def compute_losses(outputs: Outputs, micro_batch: Batch) -> dict[str, Tensor]:
            old_values, returns = micro_batch.get_trained("old_values"), micro_batch.get_trained("returns")
            values = self._standardize(outputs["scores"].squeeze(1))
            losses = compute_value_loss(values, old_values, returns, self._clip)
            return {"loss": losses.sum() / token_count}

        timers, token_count = Timers(), int(batch.loss_mask.sum())
        with timers("step_time"):
            metrics, _ = self.engine.train_step(batch, ValueHead(lambda rows: rows.logits_mask), compute_losses)
        self._logger.write(self.engine.step_count, add_prefix("train", metrics | timers.seconds))
        return metrics["loss"]
