#!/usr/bin/env bash
# A single trainer or server, with one task for each GPU.
#
#   sbatch -N 2 --ntasks-per-node 8 --gpus-per-node 8 examples/slurm/single.sbatch NAME OVERRIDES...
#
#SBATCH --job-name=align --requeue --open-mode=append --signal=B:USR1@300

# SLURM runs a copy of this file, so the original's path comes from scontrol.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p' | head -n 1)
# shellcheck source=examples/slurm/common.sh
source "$(dirname "${script%%.sbatch*}")/common.sh" || exit

name=${1:?expected the name of a command, then its overrides}
address=()
if [[ $name == serve_* ]]; then
    [[ $name == serve_ppo_critic* ]] && section=trainer.ppo || section=inference
    host=$(get_first_address "$SLURM_JOB_NODELIST")
    address=("$section.host=$host" "$section.port=$(find_free_port "$host" 2)")
    (umask 077 && echo "$NEMO_LIKE_ALIGNER_TOKEN" >"$token_file")
    echo "clients need: export NEMO_LIKE_ALIGNER_TOKEN=\$(cat ${token_file@Q})"
    trap '' USR1  # a server has nothing to save before the time limit
fi
start_step "$SLURM_JOB_NODELIST" 0 --nodes="$SLURM_JOB_NUM_NODES" "$name" "${address[@]}" "${@:2}"
finish_job "${step_pids[0]}"
