"""Constructs an algorithm without its job, for tests that supply the batches."""

from dataclasses import dataclass, replace

from nemo_like_aligner.algorithms.base import Resources
from nemo_like_aligner.core.batch import Batch
from nemo_like_aligner.core.heads import LogProbsHead
from nemo_like_aligner.data.dataset import EmptyDataset
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.jobs.commands import get_commands


def load_job_config(command, *overrides):
    config, unused_keys = get_commands()[command].load_config(overrides)
    assert not unused_keys
    return config


def create_algorithm(job_config, model, **resource_overrides):
    resources = Resources(
        model=model,
        reference=None,
        create_inference_engine=ColocatedInferenceEngine,
        tokenizer=Tokenizer(model.checkpoint),
        pad_id=model.checkpoint.pad_id,
        context_length=99,
        train_data=EmptyDataset(),
        validation_data={},
        examples_per_step=job_config.algorithm.batch.global_batch_size,
        steps_per_epoch=1,
        seed=0,
        run_on_rank_zero=model.distributed.run_on_rank_zero,
    )
    return job_config.algorithm_class(job_config.algorithm, replace(resources, **resource_overrides))


@dataclass(frozen=True)
class ReplayInferenceEngine:
    """Returns fixed samples, with the log-probs of `model`."""

    model: Engine
    samples: Batch  # one row for each prompt, with the columns `loss_mask` and `ended`

    @property
    def policy_version(self):
        return self.model.step_count

    def generate(self, prompts, sampling, seed):
        batch = replace(self.samples, records=prompts.records).with_row_columns(**prompts.per_row)
        return batch.with_trained_columns(logprobs=self.model.forward(batch, LogProbsHead())["logprobs"])
