"""Supervised fine-tuning."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from nemo_like_aligner.algorithms.base import ModelInfo, Requirements, Task, register_algorithm
from nemo_like_aligner.algorithms.offline import Objective, OfflineAlgorithm, OfflineConfig
from nemo_like_aligner.common import Text, option, section
from nemo_like_aligner.core import Batch, LogProbsHead
from nemo_like_aligner.data.chat import ChatPromptTokens
from nemo_like_aligner.data.config import FileDataConfig, Split

SFT_DEFAULTS = {"model.optim.lr": 3e-5, "model.optim.weight_decay": 0.01}
SFT_DEFAULTS |= {"exp_manager.checkpoint_callback_params.save_top_k": 5}


class SupervisedConfig(OfflineConfig):
    data: FileDataConfig = section("model.data")

    def get_requirements(self) -> Requirements:
        train = self.data.train_ds
        sizes = train.global_batch_size, train.micro_batch_size, self.data.validation_ds.micro_batch_size
        return Requirements("model", *sizes, max_row_tokens=train.max_seq_length or self.data.seq_length)

    def get_validation_batch_size(self) -> int:
        return self.data.validation_ds.global_batch_size


class SFTConfig(SupervisedConfig, prefix="model"):
    BLOCK, CONFIG_NAME = "sft", "gpt_sft"
    CHAT_PROMPT_TOKENS = ChatPromptTokens("\x00", "\x11", "\x12")  # as in NeMo-Aligner's SFT config
    restore_from_path: Text | None = option("${..pretrained_checkpoint.restore_from_path}", "The initial model")
    sample: bool = option(False, "Runs to max_steps, regardless of max_epochs", key="model.data.sample")
    DEFAULTS: ClassVar = SFT_DEFAULTS | {"exp_manager.name": "megatron_gpt_sft", "model.global_batch_size": 128}

    def get_requirements(self) -> Requirements:
        return replace(super().get_requirements(), checkpoint_path=self.restore_from_path)

    def create_task(self, splits: Mapping[str, Split], loss_name: str) -> Task:
        size, key = self.data.train_ds.global_batch_size, "model.data.train_ds.global_batch_size"
        return Task(splits, size, key, ignore_max_epochs=self.sample, identity={"loss": loss_name})


def create_sft_objective(batch: Batch) -> Objective:
    token_count = int(batch.loss_mask.sum())
    return Objective(batch, LogProbsHead(), lambda outputs, _: {"loss": -outputs["logprobs"]}, token_count)


@register_algorithm("train_gpt_sft", SFTConfig)
class SFT(OfflineAlgorithm[SFTConfig]):
    """Fine-tune on answers or conversations."""

    @classmethod
    def create_task(cls, config: SFTConfig, model: ModelInfo) -> Task:
        splits = config.data.create_splits(lambda split: split.create_format(model.tokenizer, as_chat=config.data.chat))
        return config.create_task(splits, "sft")

    def create_objective(self, batch: Batch) -> Objective:
        return create_sft_objective(batch)
