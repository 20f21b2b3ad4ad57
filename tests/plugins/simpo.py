"""An algorithm outside the package: SimPO (Meng et al. 2024), a preference loss with no reference model."""

from dataclasses import replace

import torch.nn.functional as F
from pydantic import PositiveFloat

from nemo_like_aligner.algorithms.base import Task, register_algorithm
from nemo_like_aligner.algorithms.offline import Objective, OfflineAlgorithm, OfflineConfig
from nemo_like_aligner.common import option, section
from nemo_like_aligner.core import LogProbsHead
from nemo_like_aligner.data.config import PrefixDataConfig
from nemo_like_aligner.data.formats import PreferenceFormat


class SimPOConfig(OfflineConfig, prefix="model.simpo"):
    BLOCK = "simpo"
    data: PrefixDataConfig = section("model.data")
    beta: PositiveFloat = option(2.0, "Multiplies the mean log-prob of an answer")
    margin: float = option(1.0, "The target margin between the chosen and the rejected answer")

    def get_requirements(self):
        return replace(super().get_requirements(), rows_per_example=2)


@register_algorithm("train_gpt_simpo", SimPOConfig)
class SimPO(OfflineAlgorithm[SimPOConfig]):
    """Train on chosen and rejected answers, by SimPO."""

    @classmethod
    def create_task(cls, config, model):
        record_format = PreferenceFormat(tokenizer=model.tokenizer, as_chat=config.data.chat)
        return Task(config.data.create_splits(record_format), config.batch.global_batch_size)

    def create_objective(self, batch):
        def compute_losses(outputs, micro_batch):
            rewards = self.config.beta * micro_batch.sum_by_row(outputs["logprobs"]) / micro_batch.trained_lengths
            return {"loss": -F.logsigmoid(rewards[::2] - rewards[1::2] - self.config.margin)}

        return Objective(batch, LogProbsHead(), compute_losses, len(batch) // 2)
