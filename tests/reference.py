"""Shared test inputs, and reference results from plain PyTorch on a transformers model."""

import torch

from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.heads import LogProbsHead
from nemo_like_aligner.engine.optimizer import OptimizerOptions
from tests.models import EOS, VOCAB, compute_reference_logprobs, make_sentences

CLOSE = {"atol": 1e-4, "rtol": 0}
ADAM = OptimizerOptions(lr=1e-2, min_lr=1e-2, total_steps=2, eps=1e-3, weight_decay=0.1, max_gradient_norm=0.5)
OUTPUT_HEAD = LogProbsHead(temperature=0.7, entropy=True)
PREFIXES = make_sentences(6, seed=5, max_word_count=50)  # the last fills a cache page, which its extensions share
TEXTS = [*PREFIXES, f"{PREFIXES[-1]} dog", f"{PREFIXES[-1]} river sat", "the cat", "the cat"]


def create_sample_batch():
    """More tokens than one pack, with shared prefixes, a duplicate, gaps in the loss mask and an untrained row."""
    torch.manual_seed(0)
    rows = [torch.randint(VOCAB, (length,)).tolist() for length in (2, 37, 200, 5, 150, 64, 180, 9)]
    rows += [rows[1][:20] + rows[3], rows[1], rows[2][:50], [*rows[3], EOS, EOS], [EOS, EOS]]
    batch = Batch.from_rows(rows)
    return batch.with_token_columns(loss_mask=(batch.positions > 0) & (batch.positions % 5 != 3) & (batch.row_ids != 7))


def compute_reference_outputs(model, batch):
    tables = torch.cat([compute_reference_logprobs(model, row, OUTPUT_HEAD.temperature) for row in batch.get_rows()])
    tables = tables[batch.loss_mask[batch.positions > 0]]
    logprobs = tables.gather(1, batch.tokens[batch.loss_mask][:, None])[:, 0]
    return {"logprobs": logprobs, "entropy": -(tables.exp() * tables).sum(1)}


def compute_reference_attention(heads, window):
    """For one row. `heads` [T, G, R + 2, d] holds each KV group's query heads, then its key and its value."""
    distances = torch.arange(len(heads)).unsqueeze(1) - torch.arange(len(heads))
    scores = torch.einsum("qgrd,kgd->grqk", heads[:, :, :-2], heads[:, :, -2]) / heads.shape[-1] ** 0.5
    scores = scores.masked_fill((distances < 0) | (distances >= (window or len(heads))), -torch.inf)
    return torch.einsum("grqk,kgd->qgrd", scores.softmax(-1), heads[:, :, -1])


def compute_loss(outputs, micro_batch=None):
    return {"loss": -(outputs["logprobs"] + 0.3 * outputs["entropy"]).sum() / 500}


def create_training_batches():
    batch = create_sample_batch()
    return [batch, batch.select([1])]  # the second leaves a data-parallel rank with no rows


def train_reference_model(model):
    model.get_input_embeddings().padding_idx = None  # transformers would not train the pad token's embedding
    groups = [
        {
            "params": [x for x in model.parameters() if x.requires_grad and (x.ndim > 1) == is_decayed],
            "weight_decay": ADAM.weight_decay * is_decayed,
        }
        for is_decayed in (True, False)
    ]
    adam = torch.optim.AdamW(groups, lr=ADAM.lr, betas=ADAM.betas, eps=ADAM.eps)
    metrics = []
    for batch in create_training_batches():
        adam.zero_grad()
        loss = compute_loss(compute_reference_outputs(model, batch))["loss"]
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), ADAM.max_gradient_norm)
        adam.step()
        metrics.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": ADAM.lr})
    return model, metrics
