"""NeMo-Aligner's records of a teacher's top logits: entry t of each list is the prediction after token t."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nemo_like_aligner.data.fields import InvalidRecordError, get_required
from nemo_like_aligner.data.rows import Example, Row
from nemo_like_aligner.data.sources import ReadNext, Record


@dataclass
class TeacherLogitsFormat:
    vocab_size: int
    top_k: int | None  # None: the number of logits per token in the first record
    use_ids: bool = True
    expected_fields = "`tokens`, `labels`, `loss_mask`, `topk_logits` and `topk_token_ids`, from compute_topk_logits"

    def __call__(self, record: Record, read_next: ReadNext) -> list[Example]:
        tokens, labels, mask = (_get_array(record, x, np.int64, 1) for x in ("tokens", "labels", "loss_mask"))
        logits = _get_array(record, "topk_logits", np.float32, 2)
        ids = _get_array(record, "topk_token_ids", np.int32, 2)
        if not len(tokens) == len(labels) == len(mask) == len(logits) or logits.shape != ids.shape:
            raise InvalidRecordError("the lists must have equal lengths, and each logit must have an id")
        self.top_k = self.top_k or logits.shape[1]
        if logits.shape[1] < self.top_k:
            raise InvalidRecordError(f"a token has {logits.shape[1]} logits, but model.data.top_k={self.top_k}")
        (positions,) = mask.nonzero()
        end = positions[-1] + 1 if len(positions) else 1  # the rest is padding
        row = np.append(tokens[:end], labels[end - 1])
        if (row[positions + 1] != labels[positions]).any():
            raise InvalidRecordError("`labels` must be `tokens`, shifted by one")
        columns = {"teacher_logits": logits[positions, : self.top_k], "teacher_ids": ids[positions, : self.top_k]}
        used_ids = np.concatenate([row, columns["teacher_ids"].ravel() * self.use_ids])
        if used_ids.min() < 0 or used_ids.max() >= self.vocab_size:
            raise InvalidRecordError(f"token ids must be below {self.vocab_size}: check the teacher's tokenizer")
        if not np.isfinite(columns["teacher_logits"]).all():
            raise InvalidRecordError("`topk_logits` must be finite")
        spans = (np.diff(mask != 0, prepend=False, append=False).nonzero()[0] + 1).reshape(-1, 2).tolist()
        return [[Row(loss_spans=[(a, b) for a, b in spans], top_k_columns=columns, tokens=row.astype(np.int32))]]


def create_teacher_record(index: int, tokens: Tensor, mask: Tensor, logprobs: Tensor, ids: Tensor) -> Record:
    """From a row and its top log-probs [N, K]. The entries of untrained positions are zero."""

    def scatter_rows(values: Tensor) -> list:
        table = values.new_zeros(len(tokens) - 1, *values.shape[1:])
        table[mask[1:]] = values
        return table.tolist()

    return {
        "tokens": tokens[:-1].tolist(),
        "labels": tokens[1:].tolist(),
        "loss_mask": mask[1:].int().tolist(),
        "topk_logits": scatter_rows((logprobs - logprobs[:, :1]).double().round(decimals=6)),
        "topk_token_ids": scatter_rows(ids),
        "log_sum_exp_logits": scatter_rows(-logprobs[:, 0].double().round(decimals=6)),
        "index": index,
    }


def _get_array(record: Record, name: str, dtype: type, ndim: int) -> np.ndarray:
    value = get_required(record, name)
    try:
        array: np.ndarray = np.array(value, dtype)
    except (TypeError, ValueError, OverflowError):
        array = np.empty(0)
    if array.ndim != ndim or not array.size:
        raise InvalidRecordError(f"`{name}` must be a list of {'equal-length lists of ' * (ndim - 1)}numbers")
    return array
