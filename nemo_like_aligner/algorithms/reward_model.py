"""Reward model training: on ranked pairs, whose rows alternate between chosen and rejected, or on rated attributes."""

import math
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from nemo_like_aligner.algorithms.base import ModelInfo, Requirements, Task, register_algorithm
from nemo_like_aligner.algorithms.losses import RANKING_LOSSES
from nemo_like_aligner.algorithms.offline import Objective, OfflineAlgorithm, OfflineConfig
from nemo_like_aligner.common import UserError, option, section
from nemo_like_aligner.core import Batch, Metrics, Outputs
from nemo_like_aligner.data.config import PrefixDataConfig
from nemo_like_aligner.data.dataset import Dataset, Format
from nemo_like_aligner.data.formats import RankingFormat, RegressionFormat
from nemo_like_aligner.data.steerlm_attributes import ATTRIBUTES
from nemo_like_aligner.models.spec import HEAD, HEAD_BIAS, TensorKey
from nemo_like_aligner.rewards.scorer import create_reward_head

# A zero head needs many steps to grow; at norm 1, its random rewards dominate the first gradients.
NEW_HEAD_NORM = 0.3
EXAMPLES_FOR_STATISTICS = 128
EXAMPLES_FOR_LABEL_MEANS = 2048
ModelType = Literal["binary_ranking", "regression"]
LossName = Literal["regression", "regular_bt", "margin_bt", "scaled_bt"]


class RewardModelConfig(OfflineConfig, prefix="model.regression"):
    BLOCK, CONFIG_NAME = "rm", "training_rm"
    data: PrefixDataConfig = section("model.data")
    model_type: ModelType = option("binary_ranking", "binary_ranking or regression", key="model.reward_model_type")
    max_rows: PositiveInt | None = option(None, "Validation micro-batch size", key="model.forward_micro_batch_size")
    append_eod: bool | None = option(False, "Adds EOS to plain text, like add_EOS", key="model.data.append_eod")
    num_attributes: PositiveInt | None = option(None, "Outputs of a regression head; null: the checkpoint's, or 1")
    loss_func: LossName = option("regression", "regression, regular_bt (the default of pairs), margin_bt or scaled_bt")
    # An int is not converted to float, since the resume fingerprint hashes its repr.
    loss_mask_val: int | float = option(-100, "The value of a missing label")
    load_rm_head_weights: bool | None = option(None, "null keeps any stored head; false creates a new one")

    @property
    def loss_name(self) -> str:
        return "regular_bt" if (self.model_type, self.loss_func) == ("binary_ranking", "regression") else self.loss_func

    def get_requirements(self) -> Requirements:
        requirements = replace(super().get_requirements(), role="reward model", has_value_head=True)
        row_count = 1 if self.model_type == "regression" else 2
        return replace(requirements, rows_per_example=row_count, forward_micro_batch_size=self.max_rows)


@register_algorithm("train_reward_model", RewardModelConfig)
class RewardModelTraining(OfflineAlgorithm[RewardModelConfig]):
    """Train a reward model on ranked pairs or rated attributes."""

    _last_validation: tuple[int, Metrics] = -1, {}

    @classmethod
    def create_task(cls, config: RewardModelConfig, model: ModelInfo) -> Task:
        is_regression, is_ranking = config.model_type == "regression", config.loss_name != "regression"
        width = config.num_attributes or (model.head_width if is_regression else 1) or 1
        if is_ranking and width != 1 and not (is_regression and width == len(ATTRIBUTES)):
            raise UserError(f"a ranking loss needs one output, or a regression head with SteerLM's nine, not {width}")
        discard_head = config.load_rm_head_weights is False
        if not discard_head and model.head_width != width and (model.head_width or config.load_rm_head_weights):
            hint = "set model.regression.num_attributes, or model.regression.load_rm_head_weights=false for a new head"
            raise UserError(f"{model.source} has a head of {model.head_width} outputs, but needs {width}: {hint}")
        shared: dict = {"tokenizer": model.tokenizer, "as_chat": config.data.chat, "add_eos": config.append_eod}
        record_format: Format = RegressionFormat(**shared, attribute_count=width, missing_label=config.loss_mask_val)
        if is_ranking:
            record_format = RankingFormat(**shared, signed_labels=is_regression, missing_label=config.loss_mask_val)
        size, hidden_size = config.batch.global_batch_size, model.spec.hidden_size
        return Task(
            config.data.create_splits(record_format),
            -(-size // 2) if is_regression and is_ranking else size,  # there, NeMo-Aligner counts records, not pairs
            identity={"loss": f"{config.loss_name} on {width} outputs"},
            head_width=width,
            discard_head=discard_head,
            create_head=lambda data, seed: create_head(width, hidden_size, seed, None if is_ranking else data),
        )

    def create_objective(self, batch: Batch) -> Objective:
        head = create_reward_head(self.resources.pad_id)
        counts = dict.fromkeys(["rewards_all_mean", "rewards_all_square"], len(batch))
        if self.config.loss_name == "regression":
            return Objective(batch, head, _compute_regression_losses, int(batch.per_row["labelled"].sum()), counts)
        return Objective(batch, head, self._compute_ranking_losses, len(batch) // 2, counts)

    def validate(self) -> Metrics:
        metrics = super().validate()
        self._last_validation = self.model.step_count, {name.removeprefix("val/"): x for name, x in metrics.items()}
        return metrics

    def get_metadata(self) -> dict[str, Any]:
        """Add the mean and standard deviation of the rewards, on validation data if there is any."""
        if self.model.head_width > 1:
            return super().get_metadata()
        step, metrics = self._last_validation
        if step != self.model.step_count or "rewards_all_mean" not in metrics:
            has_validation = "val" in self.resources.validation_data
            metrics = self.evaluate(self.iterate_validation_batches("val")) if has_validation else {}
            metrics = metrics or self.evaluate([_sample_evenly(self.resources.train_data, EXAMPLES_FOR_STATISTICS)])
        mean, square = metrics["rewards_all_mean"], metrics["rewards_all_square"]
        return super().get_metadata() | {"reward_mean": mean, "reward_std": math.sqrt(max(square - mean**2, 0))}

    def _compute_ranking_losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        scores = outputs["scores"][:, ATTRIBUTES.index("helpfulness") if self.model.head_width > 1 else 0]
        chosen, rejected = scores.view(-1, 2).unbind(1)
        loss = RANKING_LOSSES[self.config.loss_name](chosen - rejected, batch.per_row["strength"][::2])
        means = {"rewards_chosen_mean": chosen, "rewards_rejected_mean": rejected}
        return {"loss": loss, "acc": chosen > rejected, **means, **_compute_moments(scores)}


def create_head(width: int, hidden_size: int, seed: int, labelled_data: Dataset | None) -> dict[TensorKey, Tensor]:
    """With `labelled_data`, add a bias at the label means, which Adam would take thousands of steps to reach."""
    noise = torch.randn(width, hidden_size, generator=torch.Generator().manual_seed(seed))
    head = {HEAD: noise * NEW_HEAD_NORM * hidden_size**-0.5}
    if labelled_data:
        columns = _sample_evenly(labelled_data, EXAMPLES_FOR_LABEL_MEANS).per_row
        head[HEAD_BIAS] = (columns["labels"] * columns["labelled"]).sum(0) / columns["labelled"].sum(0).clamp(min=1)
    return head


def _sample_evenly(dataset: Dataset, count: int) -> Batch:
    return dataset.get_batch(range(0, len(dataset), -(-len(dataset) // count)))


def _compute_regression_losses(outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
    is_labelled, scores = batch.per_row["labelled"], outputs["scores"]
    errors = torch.where(is_labelled, scores - batch.per_row["labels"], 0)
    return {"loss": errors.square(), "acc": (errors.abs() < 0.5) & is_labelled, **_compute_moments(scores.mean(1))}


def _compute_moments(scores: Tensor) -> dict[str, Tensor]:
    return {"rewards_all_mean": scores.double(), "rewards_all_square": scores.double().square()}
