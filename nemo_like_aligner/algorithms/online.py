"""The base class of algorithms that train on the policy's samples."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from nemo_like_aligner.algorithms.base import Algorithm, AlgorithmConfig, ModelInfo, Requirements, Resources, Task
from nemo_like_aligner.common import UserError, option, section
from nemo_like_aligner.core import Batch, LogProbsHead, Metrics, Outputs, Timers, add_prefix, average_metrics
from nemo_like_aligner.data.config import PrefixDataConfig
from nemo_like_aligner.data.formats import PromptFormat
from nemo_like_aligner.rewards.sources import decode_responses
from nemo_like_aligner.rollout.config import EnvironmentConfig, TrainingGenerationConfig
from nemo_like_aligner.rollout.discrete_actions import train_step
from nemo_like_aligner.rollout.worker import Hook, Rollout

TRAIN, VALIDATION, WARMUP, SHUFFLE, REFILL = range(1, 6)  # independent random streams under one seed
RngKey = tuple[int, ...]  # a stream, and the step in it


class OnlineConfig(AlgorithmConfig, prefix="model.{block}"):
    USES_CRITIC: ClassVar[bool] = False
    data: PrefixDataConfig = section("model.data")
    generation: TrainingGenerationConfig = section("model.{block}")
    environment: EnvironmentConfig = section("environment")
    num_rollout_samples: PositiveInt = option(512, "Prompts in a step")
    num_rollouts_per_prompt: int = 1  # a subclass may bind it to a key
    num_val_samples: PositiveInt | None = option(None, "Prompts in a validation; null: num_rollout_samples")
    val_rollout_micro_batch_size: PositiveInt | None = option(
        "${.rollout_micro_batch_size}", "Maximum decode batch of a DP rank in validation"
    )
    forward_micro_batch_size: PositiveInt | None = option(None, "Maximum rows in a forward-only micro-batch")
    epochs_per_rollout: PositiveInt = option(1, "Passes over each rollout")
    mask_truncated_samples: bool = option(
        False, "Excludes samples at the length limit from the loss", key="trainer.{block}.mask_truncated_samples"
    )
    DEFAULTS: ClassVar = {
        "trainer.{block}.val_check_interval": 10,
        "exp_manager.checkpoint_callback_params.monitor": "val_rewards",
        "exp_manager.checkpoint_callback_params.mode": "max",
        "exp_manager.checkpoint_callback_params.save_top_k": 1,
        "model.optim.lr": 9e-7,
    }

    def get_trained_samples_per_prompt(self) -> int:
        return self.num_rollouts_per_prompt

    def get_requirements(self) -> Requirements:
        sample_count = self.num_rollout_samples * self.num_rollouts_per_prompt
        return replace(
            super().get_requirements(),
            role="actor",
            batch_size=min(self.batch.global_batch_size, sample_count),
            forward_micro_batch_size=self.forward_micro_batch_size,
            generation=self.generation,
            sample_count=sample_count,
            offload_optimizer=self.generation.offload_adam_states,
        )


class OnlineAlgorithm[C: OnlineConfig](Algorithm[C]):
    progress_metrics: ClassVar = {"reward": "train_rollouts/rewards", "success": "train_rollouts/success_rate"}
    progress_metrics |= {"KL": "train_rollouts/init_policy_kl", "val reward": "val_rollouts/rewards"}

    @classmethod
    def create_task(cls, config: C, model: ModelInfo) -> Task:
        sample_count = config.num_rollout_samples * config.get_trained_samples_per_prompt()
        update_count = config.epochs_per_rollout * -(-sample_count // config.batch.global_batch_size)
        task = Task({}, config.num_rollout_samples, f"model.{config.BLOCK}.num_rollout_samples", update_count)
        reserved_tokens = min(config.generation.get_max_new_tokens(model.context_length), model.context_length // 2)
        if config.environment.target and config.data.data_prefix is None:
            if config.schedule.max_steps < 0:
                raise UserError(f"an environment without data has no epochs: set trainer.{config.BLOCK}.max_steps")
            return task
        add_bos = config.generation.sampling.add_bos
        record_format = PromptFormat(tokenizer=model.tokenizer, as_chat=config.data.chat, add_bos=add_bos)
        splits = config.data.create_splits(record_format)
        train = replace(splits.pop("train"), max_row_tokens=model.context_length - reserved_tokens)
        validation = replace(train, sources=[source for split in splits.values() for source in split.sources])
        return replace(task, splits={"train": train} | ({"validation": validation} if splits else {}))

    def __init__(self, config: C, resources: Resources) -> None:
        super().__init__(config, resources)
        assert resources.rollout_worker
        self.worker = resources.rollout_worker
        self.head = LogProbsHead(self.worker.sampling.logprob_temperature)
        self._unlogged_rollouts: dict[str, Rollout] = {}

    @abstractmethod
    def collect_rollout(self, prompts: Batch, rng_key: RngKey, timers: Timers) -> tuple[Rollout, Metrics]:
        """Return the samples to train on, with the columns that `compute_losses` reads."""

    @abstractmethod
    def compute_losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """[N] each, for a micro-batch."""

    def compute_loss_weights(self, batch: Batch, in_loss: Tensor) -> Tensor:
        """[B] the weight of each token of a row. By default, the loss is the mean over the tokens of `in_loss` rows."""
        return in_loss / batch.trained_lengths[in_loss].sum().clamp(min=1)

    def train_step(self, step: int, batch: Batch) -> Metrics:
        timers = Timers()
        with timers("rollout_time"):
            rollout, metrics = self.collect_rollout(batch, (TRAIN, step), timers)
        self._unlogged_rollouts["train"] = rollout
        with timers("train_time"):
            update_metrics = self.train_epochs(list(self.shuffle_epochs(rollout, (TRAIN, step))), timers)
        metrics["logprob_gap"] = max(metrics.get("logprob_gap", 0.0), update_metrics.pop("logprob_gap"))
        metrics |= {"consumed_samples": step * len(batch), "epoch": (step - 1) // self.resources.steps_per_epoch + 1}
        metrics = add_prefix("train_rollouts", metrics) | add_prefix("train_optim", update_metrics)
        return metrics | add_prefix("timers", timers.seconds)

    def train_epochs(self, epochs: list[Batch], timers: Timers) -> Metrics:
        size = self.config.batch.global_batch_size
        with timers("actor_update"):
            updates = [self._update_policy(minibatch) for epoch in epochs for minibatch in epoch.split(size)]
        on_policy_gap = updates[0]["logprob_gap"]
        return average_metrics(updates) | {"optim_step": self.model.step_count, "logprob_gap": on_policy_gap}

    def validate(self) -> Metrics:
        """Every validation uses the same seed, so a change in its result is a change in the policy."""
        if not (dataset := self.resources.validation_data.get("val")):
            return {}
        prompts = next(dataset.iterate_in_order(self.config.num_val_samples or self.config.num_rollout_samples))
        sampling = replace(self.worker.sampling, max_running=self.config.val_rollout_micro_batch_size)
        worker, seed = replace(self.worker, sampling=sampling), (self.resources.seed, VALIDATION)
        self._unlogged_rollouts["val"] = rollout = worker.generate_rollout(prompts, 1, seed, Timers())
        return add_prefix("val_rollouts", rollout.compute_metrics())

    def count_tokens(self, batch: Batch, metrics: Metrics) -> float:
        return metrics["train_rollouts/response_lengths"] * metrics["train_rollouts/rollout_size"]

    def pop_samples(self, count: int) -> list[dict[str, Any]]:
        rollouts, self._unlogged_rollouts, samples = self._unlogged_rollouts, {}, []
        tokenizer = self.resources.tokenizer
        for split, rollout in rollouts.items() if count else ():
            subset = rollout.select_rows(range(0, len(rollout.batch), -(-len(rollout.batch) // count)))
            prompts = (tokenizer.decode(prompt.tolist()) for prompt in subset.batch.get_prompts())
            columns = zip(prompts, decode_responses(subset.batch, tokenizer), subset.rewards.tolist(), strict=True)
            samples += [{"split": split, "prompt": x, "response": y, "reward": reward} for x, y, reward in columns]
        return samples

    def generate_rollout(self, prompts: Batch, rng_key: RngKey, timers: Timers, *hooks: Hook) -> Rollout:
        seed, count = (self.resources.seed, *rng_key), self.config.num_rollouts_per_prompt
        return self.worker.generate_rollout(prompts, count, seed, timers, *hooks)

    def iterate_prompts(self, rng_key: RngKey) -> Iterator[Batch]:
        """Return endless random batches of training prompts, independent of the training loop's."""
        resources, size = self.resources, self.config.num_rollout_samples
        return resources.train_data.iterate_epochs(size, (resources.seed, *rng_key), resources.steps_per_epoch)

    def get_rows_in_loss(self, batch: Batch) -> Tensor:
        """[B] true for the rows that the policy trains on."""
        return batch.per_row["ended"] | (not self.config.mask_truncated_samples)

    def shuffle_epochs(self, rollout: Rollout, rng_key: RngKey) -> Iterator[Batch]:
        """The samples of a prompt stay adjacent, so that the prompt is computed once."""
        rng, groups = np.random.default_rng([self.resources.seed, SHUFFLE, *rng_key]), rollout.get_groups()
        for _ in range(self.config.epochs_per_rollout):
            yield rollout.batch.select([row for group in rng.permutation(len(groups)) for row in groups[group]])

    def _update_policy(self, batch: Batch) -> Metrics:
        def reduce_losses(outputs: Outputs, micro_batch: Batch) -> dict[str, Tensor]:
            for_loss, for_mean = (micro_batch.expand_to_tokens(micro_batch.per_row[name]) for name in weights)
            losses = self.compute_losses(outputs, micro_batch)
            return {name: (x * (for_loss if name == "loss" else for_mean)).sum() for name, x in losses.items()}

        in_loss = self.get_rows_in_loss(batch)
        weights = {"loss_weight": self.compute_loss_weights(batch, in_loss)}
        weights["mean_weight"] = OnlineAlgorithm.compute_loss_weights(self, batch, in_loss)
        metrics, outputs = train_step(self.model, batch.with_row_columns(**weights), self.head, reduce_losses)
        return metrics | {"logprob_gap": (outputs["logprobs"] - batch.get_trained("logprobs")).abs().max().item()}
