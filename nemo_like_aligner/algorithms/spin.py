"""Self-play fine-tuning: DPO of the dataset's answer against a sample of the reference. Validation is SFT's."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt

from nemo_like_aligner.algorithms.base import ModelInfo, Requirements, Resources, Task, register_algorithm
from nemo_like_aligner.algorithms.dpo import DPOLossConfig, create_dpo_objective
from nemo_like_aligner.algorithms.offline import Objective, OfflineAlgorithm
from nemo_like_aligner.algorithms.preference import PreferenceConfig, compute_row_logprobs
from nemo_like_aligner.algorithms.sft import SupervisedConfig, create_sft_objective
from nemo_like_aligner.common import UserError, option, section
from nemo_like_aligner.core import Batch, CheckpointInfo, Metrics
from nemo_like_aligner.data.config import SFTSplitConfig
from nemo_like_aligner.rollout.config import TrainingGenerationConfig


class SPINConfig(SupervisedConfig, prefix="model.spin"):
    BLOCK, CONFIG_NAME = "spin", "gpt_spin"
    generation: TrainingGenerationConfig = section("model.spin")
    iteration_count: PositiveInt = option(3, "Self-play rounds of max_epochs each", key="trainer.spin.max_iterations")
    ref_policy_kl_penalty: PositiveFloat | list[PositiveFloat] = option(0.2, "Beta, or one for each iteration")
    log_prob_forward_micro_batch_size: PositiveInt | None = option(None, "Maximum forward-only examples")
    DEFAULTS: ClassVar = PreferenceConfig.DEFAULTS

    def model_post_init(self, _: object) -> None:
        if isinstance(betas := self.ref_policy_kl_penalty, list) and len(betas) != self.iteration_count:
            raise UserError(f"model.spin.ref_policy_kl_penalty={betas} must be one number, or {self.iteration_count}")

    def get_requirements(self) -> Requirements:
        return replace(
            super().get_requirements(),
            rows_per_example=2,
            forward_micro_batch_size=self.log_prob_forward_micro_batch_size,
            uses_snapshot=True,
            generation=self.generation,
            sample_count=self.data.train_ds.global_batch_size,
            offload_optimizer=self.generation.offload_adam_states,
        )


@register_algorithm("train_gpt_spin", SPINConfig)
class SPIN(OfflineAlgorithm[SPINConfig]):
    """Train by self-play."""

    @classmethod
    def create_task(cls, config: SPINConfig, model: ModelInfo) -> Task:
        data, identity = config.data, {"iteration": f"{config.schedule.max_epochs} epochs"}
        create_format = partial(SFTSplitConfig.create_format, tokenizer=model.tokenizer, as_chat=data.chat)
        splits = data.create_splits(lambda split: create_format(split, last_answer_only=split is data.train_ds))
        return Task(splits, data.train_ds.global_batch_size, iteration_count=config.iteration_count, identity=identity)

    def __init__(self, config: SPINConfig, resources: Resources) -> None:
        super().__init__(config, resources)
        sampling = config.generation.create_sampling_params(resources.tokenizer, resources.context_length)
        self.sampling = replace(sampling, context_length=config.data.train_ds.max_seq_length or sampling.context_length)
        self.reference = self.model.create_snapshot()

    def create_objective(self, batch: Batch) -> Objective:
        return create_sft_objective(batch)

    def train_step(self, step: int, batch: Batch) -> Metrics:
        iteration, offset = divmod(step - 1, self.config.schedule.max_epochs * self.resources.steps_per_epoch)
        if iteration and not offset:
            del self.reference  # frees its memory for the next snapshot
            self.reference = self.model.create_snapshot()
        prompts = Batch.from_rows(batch.get_prompts())
        seed = self.resources.seed, step
        samples = self.resources.create_inference_engine(self.reference).generate(prompts, self.sampling, seed)
        rows = Batch.concatenate([Batch(x.tokens, x.lengths, {"loss_mask": x.loss_mask}) for x in (batch, samples)])
        indices = torch.arange(len(rows))
        pairs = rows.select(indices.view(2, -1).T.flatten())
        pairs = pairs.with_row_columns(group=indices // 2, reward=torch.zeros(len(rows)))
        betas = self.config.ref_policy_kl_penalty
        loss = DPOLossConfig(beta=betas[iteration] if isinstance(betas, list) else betas, sft_average_log_probs=False)
        metrics = self.optimize(create_dpo_objective(pairs, compute_row_logprobs(self.reference, pairs), loss))
        mean_length = samples.loss_mask.sum().item() / len(samples)
        return metrics | {"train/iteration": iteration + 1, "train/generation_length": mean_length}

    def save(self, checkpoint: CheckpointInfo) -> None:
        super().save(checkpoint)
        assert checkpoint.directory
        self.reference.save_snapshot(checkpoint.directory)

    def load(self, checkpoint: CheckpointInfo) -> None:
        super().load(checkpoint)
        if checkpoint.directory:
            self.reference.load_snapshot(checkpoint.directory)
