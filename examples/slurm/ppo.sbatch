#!/usr/bin/env bash
# PPO as a heterogeneous job: first the critic's nodes, then the actor's, with one task for each GPU.
#
#   sbatch -N 1 --ntasks-per-node 8 --gpus-per-node 8 : -N 4 --ntasks-per-node 8 --gpus-per-node 8 \
#       examples/slurm/ppo.sbatch OVERRIDES_OF_RUN_PPO...
#
#SBATCH --job-name=ppo --nodes=1 --requeue --open-mode=append --signal=B:USR1@300
#SBATCH hetjob
#SBATCH --nodes=1 --requeue

# SLURM runs a copy of this file, so the original's path comes from scontrol.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p' | head -n 1)
# shellcheck source=examples/slurm/common.sh
source "$(dirname "${script%%.sbatch*}")/common.sh" || exit

host=$(get_first_address "$SLURM_JOB_NODELIST_HET_GROUP_0")
address=("critic.trainer.ppo.host=$host" "critic.trainer.ppo.port=$(find_free_port "$host" 2)")
address+=("actor.remote_critic_rm.critic.ip=$host")
start_step "$SLURM_JOB_NODELIST_HET_GROUP_0" 0 --het-group=0 run_ppo "${address[@]}" "$@" side=critic
start_step "$SLURM_JOB_NODELIST_HET_GROUP_1" 1 --het-group=1 run_ppo "${address[@]}" "$@" side=actor
critic=${step_pids[0]} actor=${step_pids[1]}

while is_running "$critic" && is_running "$actor"; do sleep 1 || true; done
if is_running "$critic"; then
    kill -USR1 "$critic"
    wait_for_step "$critic" 60
else
    wait_for_step "$actor" 30  # otherwise it waits for the missing critic until its timeout
fi
finish_job "$actor"
