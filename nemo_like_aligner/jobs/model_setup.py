"""What a job determines about its model before the weights load."""

from dataclasses import dataclass
from typing import Any

import torch

from nemo_like_aligner.algorithms.base import Requirements
from nemo_like_aligner.checkpoints.adapter import TARGET_MODULES, Adapter
from nemo_like_aligner.checkpoints.checkpoint import Checkpoint, hash_tensors
from nemo_like_aligner.checkpoints.loader import CheckpointOverrides, open_adapter, open_checkpoint
from nemo_like_aligner.common import UserError, import_plugins, require_value
from nemo_like_aligner.data.chat import ChatPromptTokens
from nemo_like_aligner.data.config import ChatPromptConfig
from nemo_like_aligner.data.tokenizer import CHAT_PROMPT_TOKENS_KEY, Tokenizer
from nemo_like_aligner.distributed.context import DistributedContext
from nemo_like_aligner.distributed.parallel_config import ModelOptions, ParallelConfig
from nemo_like_aligner.engine.engine import Engine
from nemo_like_aligner.engine.lora import LoraOptions
from nemo_like_aligner.engine.memory import get_default_dtype
from nemo_like_aligner.engine.optimizer import OptimizerOptions
from nemo_like_aligner.jobs.config import DEFAULT_CONTEXT_CAP, JobConfig, ModelJobConfig, TrainableJobConfig
from nemo_like_aligner.jobs.sections import OptimizerConfig, Precision, RecomputeConfig


@dataclass(frozen=True)
class ModelSetup:
    config: ModelJobConfig
    requirements: Requirements
    checkpoint: Checkpoint
    options: ModelOptions
    lora: LoraOptions | None

    def get_context_length(self, requested: int | None = None, *, capped: bool = True) -> int:
        spec, cap = self.checkpoint.spec, self.config.context_cap or DEFAULT_CONTEXT_CAP
        default = min(spec.max_positions, cap) if capped else spec.max_positions
        length = requested or self.config.model.encoder_seq_length or default
        if length > spec.max_positions and not spec.rope:
            source = self.checkpoint.source
            raise UserError(f"{source} has {spec.max_positions} positions: lower model.encoder_seq_length={length}")
        return length

    def create_tokenizer(self, config: ChatPromptConfig, defaults: ChatPromptTokens) -> Tokenizer:
        """A chat prompt token is the config's, else the one that the model was trained with, else the default."""
        tokens = self.checkpoint.metadata.get(CHAT_PROMPT_TOKENS_KEY, {}) | config.model_dump(exclude_none=True)
        return Tokenizer(self.checkpoint, ChatPromptTokens(**vars(defaults) | tokens))

    def create_engine(self, distributed: DistributedContext, *optimizer: OptimizerOptions, **head: Any) -> Engine:
        role = self.requirements.role
        return Engine(distributed, self.checkpoint, self.options, *optimizer, lora=self.lora, role=role, **head)

    def get_identity(self, trainer_name: str, distributed: DistributedContext) -> dict[str, str]:
        """What a resumed run must have in common with the saved one. Checkpoints store this text."""
        assert isinstance(self.config, TrainableJobConfig)
        lora_setting = "none"
        if self.lora:
            tensors = self.lora.adapter.get_tensors()
            if not self.config.peft.restore_from_path:  # a random A may differ between PyTorch versions
                tensors = {key: tensor.new_tensor(tensor.shape) for key, tensor in tensors.items()}
            lora_setting = f"{hash_tensors(tensors)} at scale {self.lora.adapter.scale:g}"
        fingerprint = distributed.run_on_rank_zero(lambda: self.checkpoint.fingerprint)
        return {"trainer": trainer_name, "model": fingerprint, "LoRA setting": lora_setting}


def prepare_model(
    config: ModelJobConfig, rank_count: int, device_type: str, layout: ParallelConfig | None = None
) -> ModelSetup:
    """`layout` replaces the config's, for a critic on the actor's ranks."""
    requirements, model, lora = config.get_requirements(), config.model, None
    checkpoint = open_job_checkpoint(config, requirements.checkpoint_path)
    layout = layout or ParallelConfig(rank_count, model.tensor_model_parallel_size, model.pipeline_model_parallel_size)
    layout.validate(checkpoint.spec)
    recompute = config.recompute if isinstance(config, TrainableJobConfig) else RecomputeConfig()
    is_recomputed = recompute.activations_checkpoint_granularity == "full"
    options = ModelOptions(
        layout=layout,
        dtype=get_dtype(config.trainer.precision) or get_default_dtype(device_type),
        sequence_parallel=model.sequence_parallel,
        transformer_engine=model.transformer_engine,
        cuda_graphs=model.cuda_graphs,
        recompute_method=(recompute.activations_checkpoint_method or "uniform") if is_recomputed else None,
        recompute_layer_count=recompute.activations_checkpoint_num_layers,
        micro_batch_size=requirements.micro_batch_size,
        forward_micro_batch_size=requirements.forward_micro_batch_size,
    )
    if isinstance(config, TrainableJobConfig):
        lora, checkpoint = _create_lora(config, checkpoint)
    return ModelSetup(config, requirements, checkpoint, options, lora)


def prepare_rank_model(config: ModelJobConfig, distributed: DistributedContext) -> ModelSetup:
    """`prepare_model` on a running rank. It also reads the checkpoint's head, which plan.only must not."""
    setup = prepare_model(config, distributed.size, distributed.device.type)
    if not setup.requirements.has_value_head and setup.checkpoint.head_width:
        raise UserError(f"{setup.checkpoint.source} is a reward model, and this command needs a language model")
    return setup


def open_job_checkpoint(config: JobConfig, path: str | None = None) -> Checkpoint:
    import_plugins(config.plugins)  # they may register the checkpoint's family
    key, values = config.key_prefix + config.KEYS["checkpoint_path"], config.checkpoint
    source = require_value(path or config.checkpoint_path, key, "a Hub id, a model's directory or a .nemo")
    tokenizer = values.tokenizer_file or values.tokenizer
    return open_checkpoint(source, CheckpointOverrides(values.base_model, tokenizer, values.scale_positional_embedding))


def get_dtype(precision: Precision) -> torch.dtype | None:
    return None if precision == "auto" else torch.bfloat16 if "bf16" in str(precision) else torch.float32


def create_optimizer_options(
    config: OptimizerConfig, total_steps: int, max_norm: float, offload: bool = False
) -> OptimizerOptions:
    min_lr = config.lr / 10 if config.min_lr is None else config.min_lr
    values: dict[str, Any] = dict(config) | {"min_lr": min_lr, "betas": tuple(config.betas)}
    return OptimizerOptions(**values, total_steps=total_steps, max_gradient_norm=max_norm, offload=offload)


def _create_lora(config: TrainableJobConfig, checkpoint: Checkpoint) -> tuple[LoraOptions | None, Checkpoint]:
    peft, tuning, spec, seed = config.peft, config.peft.lora_tuning, checkpoint.spec, config.model.seed
    if peft.restore_from_path and (peft.peft_scheme != "lora" or checkpoint.adapter):
        raise UserError("model.peft.restore_from_path needs model.peft.peft_scheme=lora, and a full model as its base")
    if peft.peft_scheme != "lora":
        return None, checkpoint
    if peft.restore_from_path:
        keep_tokenizer = bool(config.checkpoint.tokenizer or config.checkpoint.tokenizer_file)
        adapter, checkpoint = open_adapter(peft.restore_from_path, checkpoint, keep_tokenizer=keep_tokenizer)
        return LoraOptions(adapter, tuning.adapter_dropout, seed), checkpoint
    if max(layers := tuning.layer_selection or range(1, spec.layer_count + 1)) > spec.layer_count:
        raise UserError(f"model.peft.lora_tuning.layer_selection={layers} must be from 1 to {spec.layer_count}")
    targets = [name for name in TARGET_MODULES if any(x == "all" or name.startswith(x) for x in tuning.target_modules)]
    rank, indices = tuning.adapter_dim, sorted({layer - 1 for layer in layers})
    scale = (tuning.alpha or rank) / rank
    adapter = Adapter.create(spec, targets, indices, rank, scale, tuning.column_init_method, seed)
    return LoraOptions(adapter, tuning.adapter_dropout, seed), checkpoint
