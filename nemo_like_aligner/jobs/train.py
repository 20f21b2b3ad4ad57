"""Runs any registered algorithm. The order of the steps raises every error that it can before weights load."""

import logging
import math
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from nemo_like_aligner.algorithms.base import ModelInfo, Resources, Task, resolve_count
from nemo_like_aligner.checkpoints.nemo.config import convert_config_to_nemo
from nemo_like_aligner.common import UserError
from nemo_like_aligner.data.dataset import Dataset, EmptyDataset
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.inference.engine import ColocatedInferenceEngine
from nemo_like_aligner.jobs.config import OnlineJobConfig, TrainJobConfig
from nemo_like_aligner.jobs.model_setup import ModelSetup, create_optimizer_options, prepare_rank_model
from nemo_like_aligner.jobs.planning import DataLengths, check_memory_plan
from nemo_like_aligner.jobs.rollout import RolloutBuilder
from nemo_like_aligner.jobs.scoring import remove_reward_statistics
from nemo_like_aligner.training.checkpoint_manager import CheckpointManager
from nemo_like_aligner.training.config import ExperimentConfig
from nemo_like_aligner.training.loop import Schedule, Trainer
from nemo_like_aligner.training.metrics_logger import MetricsLogger

log = logging.getLogger(__name__)
PAUSED_VARIABLE = "NEMO_LIKE_ALIGNER_PAUSED"  # names a file to create on pausing, so that a script can requeue the job
Datasets = tuple[Dataset, dict[str, Dataset]]  # for training, and for validation by metric prefix


def run_job(config: TrainJobConfig, distributed: DistributedContext) -> None:
    algorithm_config, seed, setup = config.algorithm, config.model.seed, prepare_rank_model(config, distributed)
    tokenizer = setup.create_tokenizer(algorithm_config.data.chat_prompt_tokens, algorithm_config.CHAT_PROMPT_TOKENS)
    checkpoint, context_length = setup.checkpoint, setup.get_context_length(algorithm_config.data.seq_length)
    nemo_file_name = _get_nemo_file_name(config.experiment, setup)
    model_info = ModelInfo(checkpoint.source, checkpoint.spec, checkpoint.head_width, tokenizer, context_length)
    task = config.algorithm_class.create_task(algorithm_config, model_info)
    setup = _prepare_head(setup, task, tokenizer) if task.head_width else setup

    train_data, validation_data = _read_datasets(task, setup, model_info, distributed)
    schedule = _create_schedule(config, task, len(train_data))
    lengths = _measure_lengths(config, train_data, validation_data, context_length)
    setup = check_memory_plan(setup, distributed, lengths)
    limits = algorithm_config.schedule
    order = f"seed {seed}" if limits.train_random_sampler else "file order"
    identity = {**setup.get_identity(algorithm_config.BLOCK, distributed), **task.identity}
    identity["training set"] = f"{len(train_data)} examples {train_data.fingerprint}"
    identity["batching"] = f"{schedule.steps_per_epoch} steps of {task.examples_per_step}, {order}"
    manager = CheckpointManager(config.experiment, distributed, identity)

    with ExitStack() as stack:
        builder = None
        if isinstance(config, OnlineJobConfig):
            builder = RolloutBuilder(config, distributed, tokenizer, lengths.max_example_tokens)
            if builder.episode_runner:
                stack.callback(builder.episode_runner.environments.close)
        update_count, max_norm = schedule.step_count * task.updates_per_step, limits.gradient_clip_val
        optimizer = create_optimizer_options(config.optimizer, update_count, max_norm, setup.options.offload_optimizer)
        new_head = task.create_head(train_data, seed) if task.create_head else None
        model = setup.create_engine(distributed, optimizer, head_width=task.head_width, new_head=new_head)
        reference = model.create_reference_model("reference") if setup.requirements.uses_reference else None
        worker, critic = builder.build(model, context_length, manager) if builder else (None, None)
        resources = Resources(
            model=model,
            reference=reference,
            create_inference_engine=ColocatedInferenceEngine,
            tokenizer=tokenizer,
            pad_id=setup.checkpoint.pad_id,
            context_length=context_length,
            train_data=train_data,
            validation_data=validation_data,
            examples_per_step=task.examples_per_step,
            steps_per_epoch=schedule.steps_per_epoch,
            seed=seed,
            run_on_rank_zero=distributed.run_on_rank_zero,
            rollout_worker=worker,
            critic=critic,
        )
        logger = MetricsLogger(config.experiment, config.get_values(), distributed.run_on_rank_zero)
        trainer = Trainer(config.algorithm_class(algorithm_config, resources), schedule, manager, logger, distributed)
        order_seed = [seed] if limits.train_random_sampler else None
        batches = partial(train_data.iterate_epochs, task.examples_per_step, order_seed, schedule.steps_per_epoch)
        if not trainer.fit(batches, nemo_file_name) and (marker := os.environ.get(PAUSED_VARIABLE)):
            distributed.run_on_rank_zero(Path(marker).touch)


def _get_nemo_file_name(config: ExperimentConfig, setup: ModelSetup) -> str | None:
    checkpoint, requested = setup.checkpoint, config.retention.save_nemo_on_train_end
    if not (checkpoint.is_nemo if requested is None else requested):
        return None
    convert_config_to_nemo(checkpoint.config, checkpoint.source)  # raises now if it would raise at the end
    return f"{config.name}.nemo"


def _prepare_head(setup: ModelSetup, task: Task, tokenizer: Tokenizer) -> ModelSetup:
    checkpoint = remove_reward_statistics(setup.checkpoint.replace(head={}) if task.discard_head else setup.checkpoint)
    if not checkpoint.head and not (setup.lora and setup.lora.adapter.head) and tokenizer.pad_id is not None:
        # transformers locates the reward by the config's pad id, in batches that the tokenizer has padded.
        checkpoint = checkpoint.replace(pad_id=tokenizer.pad_id)
    return replace(setup, checkpoint=checkpoint)


def _read_datasets(task: Task, setup: ModelSetup, model: ModelInfo, distributed: DistributedContext) -> Datasets:
    if not task.splits:
        return EmptyDataset(), {"val": EmptyDataset()}
    datasets, tokenizer = {}, model.tokenizer
    for name, split in task.splits.items():
        max_tokens = setup.get_context_length(split.max_row_tokens or model.context_length)
        dataset = Dataset(split.sources, split.record_format, tokenizer, max_tokens, distributed.run_on_rank_zero)
        datasets[name.replace("validation", "val", 1)] = dataset
    datasets["train"].log_first_example()
    if distributed.run_on_rank_zero(lambda: tokenizer.uses_chat_prompt_tokens):  # only rank 0 has seen the records
        tokenizer.use_chat_prompt_tokens()
    return datasets.pop("train"), datasets


def _measure_lengths(config: TrainJobConfig, train: Dataset, validation: dict[str, Dataset], limit: int) -> DataLengths:
    if not isinstance(config, OnlineJobConfig):
        factor = 2 if config.get_requirements().generation else 1  # a sample is seldom longer than its record
        return DataLengths(factor * train.max_example_tokens, factor * train.token_count / len(train))
    if config.algorithm.environment.target:
        return DataLengths(limit, limit)
    new_tokens = config.algorithm.generation.get_max_new_tokens(limit)
    max_prompt = max(dataset.max_example_tokens for dataset in (train, *validation.values()))
    max_tokens, mean_tokens = (min(limit, x + new_tokens) for x in (max_prompt, train.token_count // len(train)))
    return DataLengths(max_tokens, mean_tokens, max_prompt * (config.algorithm.num_rollouts_per_prompt > 1))


def _create_schedule(config: TrainJobConfig, task: Task, example_count: int) -> Schedule:
    limits, size = config.algorithm.schedule, task.examples_per_step
    if not (batch_count := example_count // size):
        raise UserError(f"{task.batch_size_key}={size} is more than the {example_count} training examples: lower it")
    if limits.max_epochs < 0 and (limits.max_steps < 0 or task.iteration_count > 1):
        raise UserError(f"trainer.{config.algorithm.BLOCK}.max_epochs=-1 needs max_steps, and a single iteration")
    steps_per_epoch = max(1, min(batch_count, resolve_count(limits.limit_train_batches, batch_count)))
    step_count = task.iteration_count * limits.max_epochs * steps_per_epoch
    if limits.max_steps > step_count > 0 and not task.ignore_max_epochs:
        log.warning("max_epochs=%d ends the run at step %d, before max_steps", limits.max_epochs, step_count)
    elif limits.max_steps > 0:
        step_count = limits.max_steps
    validation, save = (resolve_count(x, steps_per_epoch) for x in (limits.val_check_interval, limits.save_interval))
    return Schedule(step_count, steps_per_epoch, validation, save, _get_deadline(config.experiment))


def _get_deadline(config: ExperimentConfig) -> float:
    if config.max_time_per_run is None:
        return math.inf
    if not config.checkpointing.enabled:
        raise UserError("exp_manager.max_time_per_run would lose the run, since create_checkpoint_callback is false")
    days, hours, minutes, seconds = map(int, config.max_time_per_run.split(":"))
    return psutil.Process().create_time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds
