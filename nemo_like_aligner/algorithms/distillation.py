"""Knowledge distillation from stored top-k logits."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from nemo_like_aligner.algorithms.base import ModelInfo, Resources, Task, register_algorithm
from nemo_like_aligner.algorithms.losses import compute_softmax_kl
from nemo_like_aligner.algorithms.offline import Objective, OfflineAlgorithm, OfflineConfig
from nemo_like_aligner.algorithms.sft import SFT_DEFAULTS
from nemo_like_aligner.common import UserError, option, section
from nemo_like_aligner.core import Batch, Outputs, TopKHead
from nemo_like_aligner.data.config import PrefixDataConfig
from nemo_like_aligner.data.teacher_logits import TeacherLogitsFormat

ChunkCount = PositiveInt | None


class TeacherDataConfig(PrefixDataConfig):
    top_k: NonNegativeInt | None = option(None, "Logits to use at each position; null: all")
    n_chunks: ChunkCount | dict[str, ChunkCount] = option(None, "Files for CHUNK_ID, in all or by split; null: all")


class DistillationConfig(OfflineConfig, prefix="model.knowledge_distillation"):
    BLOCK, CONFIG_NAME = "knowledge_distillation", "gpt_knowledge_distillation"
    data: TeacherDataConfig = section("model.data")
    kd_loss: Literal["fwd_kl", "bwd_kl"] = option("fwd_kl", "fwd_kl: KL(teacher || student); bwd_kl: the reverse")
    kd_loss_weight: NonNegativeFloat = option(1.0, "Weight of the KL loss")
    sft_loss_weight: NonNegativeFloat = option(0.0, "Weight of the cross-entropy on the data's tokens")
    logits_scale: PositiveFloat = option(1.0, "Multiplies the student's logits")
    target_logits_scale: PositiveFloat = option(1.0, "Multiplies the teacher's logits")
    cross_tokenizer: bool = option(False, "Matches the student's top k to the teacher's by rank, not by token id")
    DEFAULTS: ClassVar = SFT_DEFAULTS | {"exp_manager.name": "megatron_gpt_knowledge_distillation"}

    def model_post_init(self, _: object) -> None:
        if not self.kd_loss_weight and not self.sft_loss_weight:
            raise UserError("kd_loss_weight and sft_loss_weight are both 0: set at least one above 0")


@register_algorithm("train_gpt_knowledge_distillation", DistillationConfig)
class Distillation(OfflineAlgorithm[DistillationConfig]):
    """Train a student on a teacher's top logits."""

    @classmethod
    def create_task(cls, config: DistillationConfig, model: ModelInfo) -> Task:
        record_format = TeacherLogitsFormat(model.spec.vocab_size, config.data.top_k, not config.cross_tokenizer)
        return Task(config.data.create_splits(record_format, config.data.n_chunks), config.batch.global_batch_size)

    def __init__(self, config: DistillationConfig, resources: Resources) -> None:
        super().__init__(config, resources)
        batch = resources.train_data.get_batch([0])
        fetch_columns: Any = batch.fetch_top_k_columns
        top_k = resources.run_on_rank_zero(lambda: fetch_columns(batch)["teacher_ids"].shape[1])
        candidates = top_k if config.cross_tokenizer else "teacher_ids"
        self.head = TopKHead(candidates, self._compute_kl, 1 / config.logits_scale)

    def create_objective(self, batch: Batch) -> Objective:
        return Objective(batch, self.head, self._compute_losses, int(batch.loss_mask.sum()))

    def _compute_kl(self, logprobs: Tensor, student: Tensor, ids: Tensor, batch: Batch) -> Outputs:
        teacher = batch.top_k_columns["teacher_logits"] * self.config.target_logits_scale
        logits = (student, teacher) if self.config.kd_loss == "bwd_kl" else (teacher, student)
        return {"kd_loss": compute_softmax_kl(*logits), "sft_loss": -logprobs}

    def _compute_losses(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        loss = self.config.kd_loss_weight * outputs["kd_loss"] + self.config.sft_loss_weight * outputs["sft_loss"]
        return {"loss": loss, **outputs}
