"""The keys under `exp_manager`, and those of the critic."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from nemo_like_aligner.common import BatchConfig, Config, Text, option, section

Duration = Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")]


class CheckpointingConfig(Config):
    enabled: bool = option(True, "false saves no checkpoints", key="create_checkpoint_callback")
    resume_if_exists: bool = option(True, "Resumes from the log directory's last checkpoint; false refuses to run")
    resume_ignore_no_checkpoint: bool = option(True, "false refuses a log directory that has no checkpoint")
    resume_from_checkpoint: Text | None = option(None, "A step_N directory, for a run in a new log directory")


class RetentionConfig(Config):
    monitor: Text = option("val_loss", "The metric that ranks checkpoints; any name in metrics.jsonl")
    mode: Literal["min", "max"] = option("min", "Whether the minimum or the maximum of `monitor` is best")
    save_top_k: Annotated[int, Field(ge=-1)] = option(3, "Best checkpoints to keep in addition to the last; -1: all")
    save_nemo_on_train_end: bool | None = option(None, "Also writes <name>.nemo; null: if the run began from a .nemo")


class LoggingConfig(Config):
    samples_per_step: NonNegativeInt = option(4, "Samples of each step and validation to write to samples.jsonl")
    create_tensorboard_logger: bool = option(True, "Writes <log directory>/tensorboard")
    create_wandb_logger: bool = option(False, "Also logs to Weights & Biases, which needs the `wandb` extra")
    wandb_logger_kwargs: dict[str, Any] = option({}, "Arguments of wandb.init, as in {project: rlhf, mode: offline}")


class ExperimentConfig(Config):
    explicit_log_dir: Text | None = option(None, "The log directory; null: <exp_dir>/<name>")
    exp_dir: Text | None = option(None, "The parent of log directories; null: nemo_experiments")
    name: Text = option("megatron_gpt", "Names the log directory, and any .nemo")
    max_time_per_run: Duration | None = option(
        "${..trainer.max_time}", "DD:HH:MM:SS, quoted in YAML; the run saves and exits after the step that exceeds it"
    )
    checkpointing: CheckpointingConfig = section("")
    retention: RetentionConfig = section("checkpoint_callback_params")
    logging: LoggingConfig = section("")

    @property
    def log_directory(self) -> Path:
        return Path(self.explicit_log_dir or Path(self.exp_dir or "nemo_experiments", self.name)).expanduser()


class CriticConfig(BatchConfig):
    loss_clip_val: NonNegativeFloat = option(0.2, "Clips values to this distance from the old ones in the loss; 0: off")
