"""The keys that describe a model's devices, layout, optimizer and adapters."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_like_aligner.common import AtLeastTwo, Config, Text, option, section
from nemo_like_aligner.training.config import Duration

type NonEmptyList[T] = Annotated[list[T], Field(min_length=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "bf16", "bf16-mixed", 32, "32", "32-true", "fp32"]
Granularity = Literal["selective", "full"]
LoraTarget = Literal["attention_qkv", "attention_dense", "mlp_fc1", "mlp_fc2", "attention", "mlp", "all"]


class DeviceConfig(Config):
    num_nodes: PositiveInt = option(1, "Machines in the job; above 1, start the ranks with torchrun or srun")
    devices: PositiveInt | None = option(None, "Ranks on each node; null: every GPU, or TP x PP on a CPU")
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = option("auto", "auto: GPUs if there are any")
    precision: Precision = option("auto", "bf16 (with fp32 master weights) or 32; auto: bf16 if the hardware has it")
    max_time: Duration | None = option(None, "The default of exp_manager.max_time_per_run: DD:HH:MM:SS, quoted in YAML")
    collective_timeout_s: PositiveFloat = option(1800, "Seconds that ranks wait for each other inside a model")


class PlanConfig(Config):
    only: bool = option(False, "Prints the memory plan and exits, with 0 if the job fits")
    device_memory_gib: PositiveFloat | None = option(None, "Memory of each rank; with `only`, the GPUs need not exist")


class CheckpointConfig(Config):
    base_model: Text | None = option(None, "Replaces the base model that an adapter names")
    tokenizer: Text | None = option(None, "A replacement tokenizer's directory or Hub id", key="tokenizer.type")
    tokenizer_file: Text | None = option(None, "A replacement SentencePiece file", key="tokenizer.model")
    scale_positional_embedding: bool | None = option(None, "Whether a .nemo has Llama 3.1's RoPE; null: as it says")


class EngineConfig(Config):
    tensor_model_parallel_size: PositiveInt = option(1, "TP: ranks that split each layer; must divide the KV groups")
    pipeline_model_parallel_size: PositiveInt = option(1, "PP: pipeline stages; need not divide the layer count")
    sequence_parallel: bool = option(False, "Also splits norms and residuals between the TP ranks")
    encoder_seq_length: AtLeastTwo | None = option(
        None, "Maximum sequence length; null: the checkpoint's, but at most 4096 in trainers and what fits on servers"
    )
    transformer_engine: bool = option(True, "On a GPU, uses Transformer Engine and Apex if they are installed")
    cuda_graphs: bool = option(True, "On a GPU, replays each decode step as a CUDA graph")
    seed: NonNegativeInt = option(1234, "For the data order, sampling, and new heads and adapters")

    @property
    def model_parallel_size(self) -> int:
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size


class RecomputeConfig(Config):
    activations_checkpoint_granularity: Granularity | None = option(None, "full recomputes layers; selective: no-op")
    activations_checkpoint_method: Literal["uniform", "block"] | None = option(None, "For `full`; null: uniform")
    activations_checkpoint_num_layers: PositiveInt | None = option(None, "Per chunk (null: 1) or block (null: all)")


class OptimizerConfig(Config):
    lr: NonNegativeFloat = option(9e-6, "AdamW's peak learning rate")
    weight_decay: NonNegativeFloat = option(0.1, "AdamW's weight decay; not applied to norms and biases")
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = option([0.9, 0.98], "AdamW's betas")
    eps: PositiveFloat = option(1e-8, "Added to AdamW's denominator")
    warmup_steps: NonNegativeInt = option(10, "Optimizer steps of linear warm-up", key="sched.warmup_steps")
    constant_steps: NonNegativeInt = option(0, "Final optimizer steps at min_lr", key="sched.constant_steps")
    min_lr: NonNegativeFloat | None = option(None, "The end of the cosine decay; null: lr / 10", key="sched.min_lr")


class LoraConfig(Config):
    target_modules: NonEmptyList[LoraTarget] = option(["attention_qkv"], f"Any of {', '.join(get_args(LoraTarget))}")
    adapter_dim: PositiveInt = option(32, "The rank of the adapters")
    alpha: PositiveFloat | None = option(None, "The weight update is alpha / rank times B A; null: the rank")
    adapter_dropout: BelowOne = option(0.0, "Dropout on an adapter's input")
    column_init_method: Literal["xavier", "kaiming", "normal"] = option("xavier", "Initializes A; B starts at zero")
    layer_selection: NonEmptyList[PositiveInt] | None = option(None, "Layers with adapters, from 1; null: all")


class PeftConfig(Config):
    peft_scheme: Literal["none", "lora", "None"] | None = option("none", "none trains all weights; lora, adapters")
    restore_from_path: Text | None = option(None, "An adapter to continue training; its rank and targets apply")
    lora_tuning: LoraConfig = section()


class ScoringConfig(Config):
    forward_micro_batch_size: PositiveInt | None = option(None, "Maximum rows in a forward-only micro-batch")
    standardize: bool = option(False, "Serves (x - mean) / std instead of x", key="reward_standardization.enable")
    mean: float | None = option(None, "null: the checkpoint's stored mean", key="reward_standardization.mean")
    std: PositiveFloat | None = option(None, "null: the stored standard deviation", key="reward_standardization.std")
    merge_attributes: bool = option(False, "Serves a weighted sum of the outputs", key="regression.merge_attributes")
    attribute_weights: NonEmptyList[float] | None = option(
        None, "The weights for merge_attributes; null: the mean of the outputs", key="regression.attribute_weights"
    )
    num_attributes: PositiveInt | None = option(None, "Only checked against the head", key="regression.num_attributes")
