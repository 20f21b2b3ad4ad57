"""The commands that take Hydra overrides: one for each registered algorithm, and the built-in others."""

import inspect
import pkgutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_like_aligner.algorithms.base import ALGORITHMS, Algorithm
from nemo_like_aligner.algorithms.online import OnlineConfig
from nemo_like_aligner.algorithms.ppo import PPO
from nemo_like_aligner.common import Config
from nemo_like_aligner.config.loader import load_config
from nemo_like_aligner.config.schema import Schema
from nemo_like_aligner.jobs import config
from nemo_like_aligner.jobs.devices import create_job
from nemo_like_aligner.jobs.run_ppo import create_jobs
from nemo_like_aligner.launch.processes import launch_jobs


@dataclass(frozen=True)
class Command:
    schema: Schema
    config_name: str  # the default of --config-name
    description: str

    def load_config(self, arguments: Sequence[str]) -> tuple[Any, list[str]]:
        return load_config(self.schema, self.config_name, arguments)


def get_commands() -> dict[str, Command]:
    commands = {name: _create_training_command(algorithm) for name, algorithm in ALGORITHMS.get_all().items()}
    run_ppo = Schema(config.RunPPOConfig, _create_training_command(PPO).schema.bindings)
    for name, schema, config_name, description in [
        ("run_ppo", run_ppo, "run_ppo", "Start the critic server and the PPO actor, and stop both."),
        ("serve_reward_model", Schema(config.RewardServerJobConfig), "inference_rm", "Serve a reward model over HTTP."),
        ("serve_ppo_critic", Schema(config.CriticJobConfig), "gpt_ppo_critic", "Serve a critic, and its reward model."),
        ("serve_policy", Schema(config.PolicyJobConfig), None, "Serve a policy that scores, generates and trains."),
        ("generate", Schema(config.GenerateJobConfig), None, "Sample from a checkpoint."),
        ("compute_topk_logits", Schema(config.TeacherJobConfig), None, "Write a teacher's top logits."),
        ("convert_checkpoint", Schema(config.ConvertJobConfig), None, "Convert a checkpoint, or merge an adapter."),
    ]:
        commands[name] = Command(schema, config_name or name, description)
    return commands


def start_job(name: str, job: config.ModelJobConfig | config.ConvertJobConfig | config.RunPPOConfig) -> None:
    if isinstance(job, config.ConvertJobConfig):
        return _run_without_ranks(job.FUNCTION, job)
    roles = [job.actor, job.actor.critic] if isinstance(job, config.RunPPOConfig) else [job]
    if any(role.plan.only for role in roles):
        return _run_without_ranks("planning:print_plan", job)
    launch_jobs(create_jobs(job) if isinstance(job, config.RunPPOConfig) else [create_job(name, job)])


def _run_without_ranks(function: str, job: Config) -> None:
    with warnings.catch_warnings(action="ignore"):  # too late for PYTHONWARNINGS
        pkgutil.resolve_name(f"{__package__}.{function}")(job)


def _create_training_command(algorithm: type[Algorithm]) -> Command:
    root: type[config.TrainJobConfig] = config.TrainJobConfig
    if issubclass(config_class := algorithm.config_class, OnlineConfig):
        root = config.ActorCriticJobConfig if config_class.USES_CRITIC else config.OnlineJobConfig
    schema = Schema(root, {"algorithm": config_class, "algorithm_class": algorithm})
    return Command(schema, config_class.CONFIG_NAME, (inspect.getdoc(algorithm) or "").partition("\n")[0])
