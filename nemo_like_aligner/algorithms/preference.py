"""The base class of algorithms that train on log-ratios against a reference model: DPO and KTO."""

import hashlib
from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from safetensors.torch import load_file, save
from torch import Tensor

from nemo_like_aligner.algorithms.base import Requirements, Resources
from nemo_like_aligner.algorithms.offline import OfflineAlgorithm, OfflineConfig
from nemo_like_aligner.common import Config, option, section
from nemo_like_aligner.common.files import RESUME_DIRECTORY, translate_read_errors
from nemo_like_aligner.core import Batch, CheckpointInfo, LogProbsHead, TrainEngine
from nemo_like_aligner.data.config import PrefixDataConfig

CACHE_FILE = f"{RESUME_DIRECTORY}/reference.safetensors"
MAX_CACHED_ROWS = 2**22  # about 100 bytes each, on every rank


class PreferenceLossConfig(Config):
    beta: PositiveFloat = option(0.2, "Beta: the strength of the reference's KL term", key="ref_policy_kl_penalty")
    preference_loss_weight: NonNegativeFloat = option(1.0, "Weight of the preference loss")
    preference_average_log_probs: bool = option(False, "Averages log-probs over an answer instead of summing them")
    sft_loss_weight: NonNegativeFloat = option(0.0, "Weight of the cross-entropy on the preferred answers")
    sft_average_log_probs: bool = option("${.preference_average_log_probs}", "Averages in the SFT loss too")

    def model_post_init(self, _: object) -> None:
        if not self.preference_loss_weight and not self.sft_loss_weight:
            raise ValueError("preference_loss_weight and sft_loss_weight are both 0: set at least one above 0")

    def compute_log_ratios(self, batch: Batch, logprobs: Tensor) -> Tensor:
        """[N] -> [B], against the row column `reference`."""
        sums = (batch.sum_by_row(logprobs.double()) - batch.per_row["reference"]).float()
        return sums / (batch.trained_lengths if self.preference_average_log_probs else 1)

    def compute_sft_logprobs(self, batch: Batch, logprobs: Tensor) -> Tensor:
        """[N] -> [B]"""
        return batch.sum_by_row(logprobs) / (batch.trained_lengths if self.sft_average_log_probs else 1)


class PreferenceConfig(OfflineConfig, prefix="model.{block}"):
    data: PrefixDataConfig = section("model.data")
    loss: PreferenceLossConfig = section("model.{block}")
    log_prob_forward_micro_batch_size: PositiveInt | None = option(None, "Maximum forward-only examples")
    append_eod: bool | None = option(None, "Adds EOS; null: except in NeMo's formats", key="model.data.append_eod")
    DEFAULTS: ClassVar = {"trainer.{block}.val_check_interval": 0.1, "trainer.{block}.save_interval": 100}

    def get_requirements(self) -> Requirements:
        size = self.log_prob_forward_micro_batch_size
        return replace(super().get_requirements(), uses_reference=True, forward_micro_batch_size=size)


def compute_row_logprobs(model: TrainEngine, batch: Batch) -> Tensor:
    """[B] in fp64, since the loss depends on the small difference of two such sums."""
    return batch.sum_by_row(model.forward(batch, LogProbsHead())["logprobs"].double())


class PreferenceAlgorithm[C: PreferenceConfig](OfflineAlgorithm[C]):
    """Caches the reference log-prob of each row, and checkpoints the cache: rounding depends on batch composition."""

    def __init__(self, config: C, resources: Resources) -> None:
        super().__init__(config, resources)
        assert resources.reference
        self.reference, self._cache = resources.reference, dict[int, float]()

    def get_reference_logprobs(self, batch: Batch) -> Tensor:
        masked_rows = (2 * batch.tokens + batch.loss_mask).split(batch.lengths.tolist())
        keys = [int.from_bytes(hashlib.sha256(row.numpy()).digest()[:8], signed=True) for row in masked_rows]
        missing_rows, computed = [row for row, key in enumerate(keys) if key not in self._cache], {}
        if missing_rows:
            logprobs = compute_row_logprobs(self.reference, batch.select(missing_rows)).tolist()
            computed = {keys[row]: value for row, value in zip(missing_rows, logprobs, strict=True)}
        if len(self._cache) < MAX_CACHED_ROWS:
            self._cache |= computed
        values = [computed[key] if key in computed else self._cache[key] for key in keys]
        return torch.tensor(values, dtype=torch.float64)

    def save(self, checkpoint: CheckpointInfo) -> None:
        super().save(checkpoint)
        assert checkpoint.directory
        path, logprobs = checkpoint.directory / CACHE_FILE, torch.tensor([*self._cache.values()], dtype=torch.float64)
        tensors = {"rows": torch.tensor([*self._cache]), "logprobs": logprobs}
        self.resources.run_on_rank_zero(lambda: path.write_bytes(save(tensors)))

    def load(self, checkpoint: CheckpointInfo) -> None:
        super().load(checkpoint)
        if checkpoint.directory and (path := checkpoint.directory / CACHE_FILE).exists():
            with translate_read_errors(path, "a safetensors file"):
                tensors = load_file(path)
            self._cache = dict(zip(tensors["rows"].tolist(), tensors["logprobs"].tolist(), strict=True))
