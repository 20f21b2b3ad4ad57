"""The critic server and the actor from one command."""

import secrets
from dataclasses import replace
from pathlib import Path

from nemo_like_aligner.common import UserError, require_value
from nemo_like_aligner.jobs.config import DEFAULT_CONTEXT_CAP, ActorCriticJobConfig, CriticJobConfig, RunPPOConfig
from nemo_like_aligner.jobs.devices import create_job, divide_gpus
from nemo_like_aligner.launch.cluster import find_free_port
from nemo_like_aligner.launch.processes import get_gpu_count
from nemo_like_aligner.launch.rank import Job
from nemo_like_aligner.serving import TOKEN_VARIABLE, get_access_token
from nemo_like_aligner.serving.environment import prepare_frontend_python

CRITIC_PORT = 5556  # the default for roles that are started separately


def link_roles(config: RunPPOConfig) -> tuple[ActorCriticJobConfig, list[range]]:
    """Return the actor's config with its critic's, and the GPUs of both if this command starts both."""
    actor, critic, gpus = config.actor, config.actor.critic, []
    for role in (actor, critic):
        require_value(role.checkpoint_path, f"{role.key_prefix}pretrained_checkpoint.restore_from_path", "a model")
    if config.side and actor.remote.in_process:
        raise UserError(f"actor.remote_critic_rm.in_process=true starts one job: remove side={config.side}")
    max_length = actor.algorithm.data.seq_length or actor.model.encoder_seq_length or DEFAULT_CONTEXT_CAP
    is_combined = critic.combine_rm_and_critic_server and actor.uses_default_server
    # The reward model may add a BOS and an EOS.
    critic = critic.model_copy(update={"context_cap": max_length + 2, "combine_rm_and_critic_server": is_combined})
    actor = actor.model_copy(update={"critic": critic})
    if not (actor.remote.in_process or config.side or (actor.plan.only and actor.plan.device_memory_gib)):
        gpus = [range(get_gpu_count(role.trainer.accelerator)) for role in (actor, critic)]
        if all(gpus):
            requests = [(role.trainer.devices, role.model.model_parallel_size) for role in (actor, critic)]
            gpus = list(divide_gpus(len(gpus[0]), *requests))
            actor = actor.replace_values({"trainer.devices": len(gpus[0]), "critic.trainer.devices": len(gpus[1])})
        shares_memory = gpus[0] == gpus[1] and (bool(gpus[0]) or not actor.plan.device_memory_gib)
        actor = actor.model_copy(update={"shares_critic_memory": shares_memory})
    return actor, gpus


def create_jobs(config: RunPPOConfig) -> list[Job]:
    actor, gpus = link_roles(config)
    if actor.remote.in_process:
        return [create_job("train_gpt_ppo_actor", actor)]
    port = config.listen_port or (CRITIC_PORT if config.side else find_free_port())
    ports = {"critic.trainer.ppo.port": port, "remote_critic_rm.critic.port": config.connect_port or port}
    actor = actor.model_copy(update={"critic": nest_critic_directory(actor)}).replace_values(ports)
    if config.side:
        roles = {"critic": ("serve_ppo_critic", actor.critic), "actor": ("train_gpt_ppo_actor", actor)}
        return [create_job(*roles[config.side])]
    prepare_frontend_python()  # first, or the actor would load its weights while the installation fails
    environment = {TOKEN_VARIABLE: get_access_token() or secrets.token_hex(16)}
    critic_job = replace(create_job("serve_ppo_critic", actor.critic, gpus[1]), background=True)
    actor_job = create_job("train_gpt_ppo_actor", actor, gpus[0])
    return [replace(job, environment=environment) for job in (critic_job, actor_job)]


def nest_critic_directory(actor: ActorCriticJobConfig) -> CriticJobConfig:
    """A critic that starts with its actor logs inside the actor's log directory, unless it has its own."""
    experiment, directory = actor.critic.experiment, actor.experiment.log_directory
    has_directory = experiment.explicit_log_dir or experiment.exp_dir
    if has_directory and experiment.log_directory.resolve() != directory.resolve():
        return actor.critic
    values = {"exp_manager.explicit_log_dir": str(directory / "critic")}
    origin = Path(actor.experiment.checkpointing.resume_from_checkpoint or directory).expanduser().resolve()
    if not origin.is_relative_to(directory.resolve()) and not experiment.checkpointing.resume_from_checkpoint:
        critic_origin = origin.parent.parent / "critic" / origin.parent.name / origin.name
        values["exp_manager.resume_from_checkpoint"] = str(critic_origin)
    return actor.critic.replace_values(values)
