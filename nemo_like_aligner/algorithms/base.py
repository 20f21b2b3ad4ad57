"""The interface between an algorithm and the job that runs it, and the registry of algorithms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from nemo_like_aligner.common import BatchConfig, Config, Registry, option, section
from nemo_like_aligner.core import Batch, CheckpointInfo, Critic, Metrics, RankZeroRunner, TrainEngine
from nemo_like_aligner.core.inference import InferenceEngine
from nemo_like_aligner.data.chat import ChatPromptTokens
from nemo_like_aligner.data.config import DataConfig, Split
from nemo_like_aligner.data.dataset import Dataset
from nemo_like_aligner.data.tokenizer import Tokenizer
from nemo_like_aligner.models.spec import ModelSpec, TensorKey
from nemo_like_aligner.rollout.config import GenerationConfig
from nemo_like_aligner.rollout.worker import RolloutWorker

CountOrFraction = NonNegativeInt | Annotated[float, Field(ge=0, le=1)]
type HeadFactory = Callable[[Dataset, int], dict[TensorKey, Tensor]]  # from the training data and the seed
Limit = PositiveInt | Literal[-1]


class ScheduleConfig(Config):
    max_steps: Limit = option(-1, "Maximum steps of the run; -1: no limit")
    max_epochs: Limit = option(1, "Maximum passes over the data; -1: no limit; the earlier of the two limits applies")
    val_check_interval: CountOrFraction = option(100, "Steps or epoch fraction between validations; 0: none")
    save_interval: CountOrFraction = option("${.val_check_interval}", "Steps or epoch fraction; 0: only the last step")
    limit_train_batches: CountOrFraction = option(1.0, "Steps in an epoch (float: fraction of the data)")
    train_random_sampler: bool = option(True, "Shuffles the data; false reads it in file order")
    gradient_clip_val: NonNegativeFloat = option(1.0, "Maximum gradient norm; 0: off")


@dataclass(frozen=True)
class Requirements:
    """What a command needs of its model. It follows from the config alone, and determines the memory plan."""

    role: str  # names the model in logs
    batch_size: int  # examples in one engine call
    micro_batch_size: int | None = None
    forward_micro_batch_size: int | None = None
    rows_per_example: int = 1
    max_row_tokens: int | None = None  # None: model.encoder_seq_length
    is_trainable: bool = True
    has_value_head: bool = False  # instead of an output layer
    uses_reference: bool = False  # a frozen copy of the initial weights
    uses_snapshot: bool = False  # a frozen copy of the trained weights
    generation: GenerationConfig | None = None
    sample_count: int = 0  # generated in one call
    offload_optimizer: bool | None = False  # None: if the memory plan needs it
    checkpoint_path: str | None = None  # replaces the job's


class AlgorithmConfig(Config):
    """A subclass sets BLOCK, the name under `trainer` and `model` of its keys."""

    CONFIG_NAME: ClassVar[str] = "config"  # the default of --config-name
    CHAT_PROMPT_TOKENS: ClassVar[ChatPromptTokens] = ChatPromptTokens()  # if neither config nor checkpoint has any
    schedule: ScheduleConfig = section("trainer.{block}")
    batch: BatchConfig = section("model")
    data: DataConfig = section("model.data")

    def get_requirements(self) -> Requirements:
        size, micro_size = self.batch.global_batch_size, self.batch.micro_batch_size
        return Requirements("model", size, micro_size, max_row_tokens=self.data.seq_length)


@dataclass(frozen=True)
class ModelInfo:
    """The initial model, as far as it is known before its weights load."""

    source: str
    spec: ModelSpec
    head_width: int  # 0 for a language model
    tokenizer: Tokenizer
    context_length: int


@dataclass(frozen=True)
class Task:
    """The data and the schedule of an algorithm for one model."""

    splits: Mapping[str, Split]  # `train` and any `validation*`; empty if an environment creates the tasks
    examples_per_step: int
    batch_size_key: str = "model.global_batch_size"  # for error messages
    updates_per_step: int = 1
    iteration_count: int = 1  # multiplies max_epochs
    ignore_max_epochs: bool = False  # if max_steps is set
    identity: Mapping[str, str] = field(default_factory=dict)  # stored; a resumed run must have the same values
    head_width: int = 0
    discard_head: bool = False  # the checkpoint's
    create_head: HeadFactory | None = None  # used if there is no stored head


@dataclass(frozen=True, kw_only=True)
class Resources:
    model: TrainEngine
    reference: TrainEngine | None  # if the requirements ask for one
    create_inference_engine: Callable[[Any], InferenceEngine]  # on `model` or a snapshot of it
    tokenizer: Tokenizer
    pad_id: int | None
    context_length: int
    train_data: Dataset
    validation_data: Mapping[str, Dataset]  # by metric prefix
    examples_per_step: int
    steps_per_epoch: int
    seed: int
    run_on_rank_zero: RankZeroRunner
    rollout_worker: RolloutWorker | None = None  # for an OnlineConfig
    critic: Critic | None = None  # for an OnlineConfig with USES_CRITIC


class Algorithm[C: AlgorithmConfig](ABC):
    """Every rank runs the same methods on the same global batch."""

    config_class: ClassVar[type[AlgorithmConfig]]
    progress_metrics: ClassVar[Mapping[str, str]]  # label -> the metric shown in the progress bar

    def __init__(self, config: C, resources: Resources) -> None:
        self.config, self.resources, self.model = config, resources, resources.model

    @classmethod
    @abstractmethod
    def create_task(cls, config: C, model: ModelInfo) -> Task: ...

    @abstractmethod
    def train_step(self, step: int, batch: Batch) -> Metrics: ...

    @abstractmethod
    def validate(self) -> Metrics: ...

    def count_tokens(self, batch: Batch, metrics: Metrics) -> float:
        """For the throughput of the step with this batch and these metrics."""
        return len(batch.tokens)

    def pop_samples(self, count: int) -> list[dict[str, Any]]:
        """Return up to `count` samples, as text, of each rollout since the last call."""
        return []

    def get_metadata(self) -> dict[str, Any]:
        """Return the entries to add to the metadata of a saved model."""
        return self.resources.tokenizer.metadata

    def save(self, checkpoint: CheckpointInfo) -> None:
        assert checkpoint.directory
        self.model.save(checkpoint.directory, self.get_metadata())

    def load(self, checkpoint: CheckpointInfo) -> None:
        """Called before the first step, also in a new run."""
        self.model.load(checkpoint.directory)


ALGORITHMS = Registry[type[Algorithm]]("algorithm", __package__)


def register_algorithm[T: type[Algorithm]](command: str, config_class: type[AlgorithmConfig]) -> Callable[[T], T]:
    """Define a command. The first line of the class's docstring describes it."""

    def register(algorithm_class: T) -> T:
        algorithm_class.config_class = config_class
        ALGORITHMS.register(command, algorithm_class)
        return algorithm_class

    return register


def resolve_count(value: float, total: int) -> int:
    """An int is a count. A float is a fraction of `total`, and at least 1 unless it is 0."""
    return value if isinstance(value, int) else max(int(value * total), value > 0)
