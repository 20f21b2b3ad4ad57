# PPO as two services, on one GPU each. See docs/container.md.
x-service: &service
  image: nemo-like-aligner
  pull_policy: never  # an image of that name on a public registry is not this project's
  user: ${RUN_AS:?set it to your uid:gid, the owner of the output files}
  shm_size: ${SHM_SIZE:-8g}
  ulimits:
    memlock: -1  # NCCL pins memory
  stop_grace_period: 5m
  environment:
    NEMO_LIKE_ALIGNER_TOKEN: ${NEMO_LIKE_ALIGNER_TOKEN:?set it to a secret}
    HF_TOKEN:
    WANDB_API_KEY:
  volumes:
    - type: bind
      source: ${WORK_DIR:?set it to the directory with the prompts and the reward model}
      target: /work
      bind:
        create_host_path: false
    - cache:/home/aligner/.cache
  # Both services take the same overrides. Paths are relative to WORK_DIR.
  command:
    - actor.pretrained_checkpoint.restore_from_path=${POLICY:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - critic.pretrained_checkpoint.restore_from_path=${REWARD_MODEL:-rm/checkpoints/hf}
    - "actor.model.data.data_prefix={train: [prompts.jsonl]}"
    - actor.model.ppo.num_rollout_samples=32
    - actor.model.ppo.length_params.max_length=64
    - actor.exp_manager.explicit_log_dir=ppo
    - actor.remote_critic_rm.critic.ip=critic
    - critic.trainer.ppo.host=critic
    - critic.trainer.ppo.port=5556

services:
  critic:
    <<: *service
    build: .
    entrypoint: [tini, -s, --, nemo-like-aligner, run_ppo, side=critic]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${CRITIC_GPU:-0}"]}

  actor:
    <<: *service
    entrypoint: [tini, -s, --, nemo-like-aligner, run_ppo, side=actor]
    depends_on:
      critic:
        condition: service_healthy
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${ACTOR_GPU:-1}"]}

volumes:
  cache:
