"""The config of each kind of command. Importing this loads neither megatron-core nor transformers."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from nemo_like_aligner.algorithms.base import Algorithm, AlgorithmConfig, Requirements
from nemo_like_aligner.algorithms.online import OnlineConfig
from nemo_like_aligner.common.config import BatchConfig, Config, Port, Text, option, section
from nemo_like_aligner.data.config import RecordsConfig, SFTFileConfig
from nemo_like_aligner.jobs import sections
from nemo_like_aligner.rollout.config import GenerationConfig
from nemo_like_aligner.serving.config import RemoteCriticConfig, RemoteRewardConfig, ServerConfig
from nemo_like_aligner.training.config import CriticConfig, ExperimentConfig

CHECKPOINT_FORMATS = "A Hub id, a Hugging Face or PEFT directory, or a .nemo"
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]
DEFAULT_CONTEXT_CAP = 4096
SERVER_BATCH_SIZE = 256  # rows in one engine call, for the memory plan
SAMPLES_PER_CALL = 2048  # in `generate`, which writes its results after each call


class JobConfig(Config):
    FUNCTION: ClassVar[str]  # "module:function" in this package
    key_prefix: str = ""  # of this config's keys in the command's
    plugins: list[Text] = option([], "Files or modules that register algorithms, families or rewards", key="/plugins")
    checkpoint_path: Text | None = option(None, CHECKPOINT_FORMATS, key="pretrained_checkpoint.restore_from_path")
    checkpoint: sections.CheckpointConfig = section("model")


class ConvertJobConfig(JobConfig):
    FUNCTION = "convert_checkpoint:run_job"
    checkpoint_path: Text | None = option(None, CHECKPOINT_FORMATS, key="input_path")
    output_path: Text | None = option(None, "A file named *.nemo, or else a directory for transformers or PEFT")
    merge_adapter: bool = option(True, "false writes an adapter as an adapter")
    precision: sections.Precision = option("auto", "Of the written weights: bf16 or 32; auto: as stored")


class ModelJobConfig(JobConfig):
    trainer: sections.DeviceConfig = section()
    plan: sections.PlanConfig = section()
    model: sections.EngineConfig = section()
    context_cap: int | None = None  # limits the checkpoint's context length if model.encoder_seq_length is not set

    def get_requirements(self) -> Requirements:
        raise NotImplementedError


class TrainableJobConfig(ModelJobConfig):
    recompute: sections.RecomputeConfig = section("model")
    optimizer: sections.OptimizerConfig = section("model.optim")
    peft: sections.PeftConfig = section("model.peft")


class GenerateJobConfig(ModelJobConfig):
    FUNCTION = "generate:run_job"
    generation: GenerationConfig = section("")
    prompt: Text | None = option(None, "Literal text; one pair of quotes around all of it is removed")
    prompts_file: Text | None = option(None, "Instead of `prompt`: records with `text`, `prompt` or `messages`")
    fields: dict[str, str] = option({}, "Maps standard field names to the record's, as in {prompt: question}")
    chat: bool = option(False, "Renders each prompt as a user turn, with the model's chat template")
    num_samples: PositiveInt = option(1, "Responses to each prompt")
    output_file: Text | None = option(None, "A JSONL file; null: standard output")
    DEFAULTS: ClassVar = {"length_params.max_length": 128}

    def get_requirements(self) -> Requirements:
        count = SAMPLES_PER_CALL
        return Requirements("model", count, is_trainable=False, generation=self.generation, sample_count=count)


class TeacherJobConfig(ModelJobConfig):
    FUNCTION = "compute_topk_logits:run_job"
    batch: BatchConfig = section("model")
    records: RecordsConfig = section("data")
    file: SFTFileConfig = section("data.data")
    output_path: Text | None = option(None, "A JSONL file; records that it already has are skipped")
    top_k: PositiveInt = option(100, "Logits to keep at each position")
    start_from_idx: NonNegativeInt | None = option(None, "Index of the first record; null: 0")
    end_at_idx: NonNegativeInt | None = option(None, "Index of the last record, inclusive; null: the file's last")
    DEFAULTS: ClassVar = {"model.global_batch_size": 32}

    def get_requirements(self) -> Requirements:
        sizes = self.batch.global_batch_size, None, self.batch.micro_batch_size
        return Requirements("teacher", *sizes, max_row_tokens=self.file.max_seq_length, is_trainable=False)


class RewardServerJobConfig(ModelJobConfig):
    FUNCTION = "serve:serve_reward_model"
    checkpoint_path: Text | None = option(None, "A checkpoint with a reward head", key="rm_model_file")
    scoring: sections.ScoringConfig = section("model")
    server: ServerConfig = section("inference")
    model_name: ModelName = option(
        "reward_model", "The name that clients request: letters, digits, dots, _ and -", key="inference.model_name"
    )

    def get_requirements(self) -> Requirements:
        sizes = SERVER_BATCH_SIZE, None, self.scoring.forward_micro_batch_size
        return Requirements("reward model", *sizes, is_trainable=False, has_value_head=True)


class TrainableServerJobConfig(TrainableJobConfig, prefix="trainer.{block}"):
    max_steps: PositiveInt = option(10000, "The length of the learning-rate schedule; the server does not stop there")
    gradient_clip_val: NonNegativeFloat = option(1.0, "Maximum gradient norm; 0: off")


class CriticJobConfig(TrainableServerJobConfig, prefix="trainer.ppo"):
    FUNCTION, BLOCK = "serve:serve_critic", "ppo"
    critic: CriticConfig = section("model")
    scoring: sections.ScoringConfig = section("model")
    server: ServerConfig = section("trainer.ppo")
    experiment: ExperimentConfig = section("exp_manager")
    combine_rm_and_critic_server: bool = option(True, "Also serves rewards, from a frozen copy of the initial weights")
    offload: bool | None = option(False, "Keeps idle optimizer state in host memory", key="model.offload_adam_states")
    DEFAULTS: ClassVar = {"trainer.ppo.port": 5556, "exp_manager.name": "megatron_gpt_ppo_critic"}
    DEFAULTS |= {"model.regression.merge_attributes": True}

    def get_requirements(self) -> Requirements:
        sizes = self.critic.global_batch_size, self.critic.micro_batch_size, self.scoring.forward_micro_batch_size
        return Requirements("critic", *sizes, has_value_head=True, uses_reference=self.combine_rm_and_critic_server)


class PolicyJobConfig(TrainableServerJobConfig, prefix="model"):
    FUNCTION, BLOCK = "serve:serve_policy", "policy"
    batch: BatchConfig = section("model")
    server: ServerConfig = section("inference")
    save_dir: Text = option(".", "A client's `save` writes only below this directory", key="inference.save_dir")
    forward_micro_batch_size: PositiveInt | None = option(None, "Maximum contexts in a forward-only micro-batch")
    DEFAULTS: ClassVar = {"inference.port": 5557, "model.optim.lr": 1e-5, "model.optim.weight_decay": 0.0}
    DEFAULTS |= {"model.optim.sched.warmup_steps": 0, "model.optim.sched.min_lr": "${..lr}"}

    def get_requirements(self) -> Requirements:
        """The policy is not trainable until its first update."""
        sizes = SERVER_BATCH_SIZE, self.batch.micro_batch_size, self.forward_micro_batch_size
        return Requirements("policy", *sizes, rows_per_example=2, is_trainable=False, sample_count=SERVER_BATCH_SIZE)


class TrainJobConfig(TrainableJobConfig):
    FUNCTION = "train:run_job"
    algorithm_class: type[Algorithm]
    algorithm: AlgorithmConfig = section("")
    experiment: ExperimentConfig = section("exp_manager")

    def get_requirements(self) -> Requirements:
        return self.algorithm.get_requirements()


class OnlineJobConfig(TrainJobConfig):
    algorithm: OnlineConfig = section("")
    remote: RemoteRewardConfig = section("remote_rm")
    rewards: list[dict[str, Any]] | None = option(None, "See docs/rewards.md; null: the environment, else the server")

    def get_reward_entries(self) -> list[dict[str, Any]]:
        default = [] if self.algorithm.environment.target else [{"server": True}]
        return default if self.rewards is None else self.rewards

    @property
    def uses_default_server(self) -> bool:
        return any(entry.get("server") is True for entry in self.get_reward_entries())


class ActorCriticJobConfig(OnlineJobConfig):
    remote: RemoteCriticConfig = section("remote_critic_rm")
    critic: CriticJobConfig = section("/critic")  # read by run_ppo, and with remote_critic_rm.in_process=true
    shares_critic_memory: bool = False  # with a critic server on the same devices
    DEFAULTS: ClassVar = {"remote_critic_rm.critic.port": 5556}


class RunPPOConfig(Config):
    actor: ActorCriticJobConfig = section()
    plan: sections.PlanConfig = section()
    side: Literal["actor", "critic"] | None = option(None, "Starts only this role, as on its own nodes or container")
    listen_port: Port | None = option(None, "The critic's port; null: a free one", key="critic.trainer.ppo.port")
    connect_port: Port | None = option(None, "null: the critic's port", key="actor.remote_critic_rm.critic.port")
    DEFAULTS: ClassVar = {
        **{f"{x}.plan.{key}": f"${{...plan.{key}}}" for x in ("actor", "critic") for key in sections.PlanConfig.KEYS},
        "actor.remote_critic_rm.combine_rm_and_critic_server": "${...critic.trainer.ppo.combine_rm_and_critic_server}",
        **dict.fromkeys(["critic.trainer.ppo.port", "actor.remote_critic_rm.critic.port"]),
    }
