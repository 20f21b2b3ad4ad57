# shellcheck shell=bash
# Shared by the sbatch scripts in this directory. See docs/slurm.md.
set -euo pipefail

export NEMO_LIKE_ALIGNER_TOKEN=${NEMO_LIKE_ALIGNER_TOKEN:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}
export NEMO_LIKE_ALIGNER_PAUSED=$PWD/slurm-$SLURM_JOB_ID.paused  # a trainer creates it when it pauses
token_file=$PWD/slurm-$SLURM_JOB_ID.token
rm -f "$NEMO_LIKE_ALIGNER_PAUSED"

step_pids=()  # of the srun commands
is_cancelled=
trap 'is_cancelled=yes' TERM  # a job that is cancelled must not requeue itself
trap 'kill -USR1 "${step_pids[-1]}" 2>/dev/null || true' USR1
trap 'rm -f "$NEMO_LIKE_ALIGNER_PAUSED" "$token_file"' EXIT

# NODELIST: prints the address of its first node.
get_first_address() {
    local nodes
    mapfile -t nodes < <(scontrol show hostnames "$1")
    scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'
}

# ADDRESS N: prints the Nth of this job's four ports, or another if that one is in use.
find_free_port() {
    local port_index=$((4 * SLURM_JOB_ID + $2))
    # shellcheck disable=SC2016
    while timeout 2 bash -c ': <"/dev/tcp/$0/$1"' "$1" $((20000 + port_index % 12000)) 2>/dev/null; do
        port_index=$((port_index + 4 * 1009))
    done
    echo $((20000 + port_index % 12000))
}

# NODELIST N SRUN_FLAG NAME OVERRIDES...: starts the command in the background, with each task as one rank.
start_step() {
    local address flags=("$3" --kill-on-bad-exit=1 --export=ALL --unbuffered)
    address=$(get_first_address "$1")
    [[ $1 == *[,[]* ]] || address=127.0.0.1  # the ranks of one node use loopback
    if [[ ${CONTAINER_IMAGE:-} ]]; then
        flags+=(--container-image="$CONTAINER_IMAGE" --container-workdir="$PWD")
        flags+=(--container-mounts="$PWD:$PWD${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}")
    fi
    # shellcheck disable=SC2016
    MASTER_ADDR=$address MASTER_PORT=$(find_free_port "$address" "$2") srun "${flags[@]}" bash -c '
        trap "" USR1
        RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_STEP_NUM_TASKS LOCAL_RANK=$SLURM_LOCALID exec nemo-like-aligner "$@"
    ' rank "${@:4}" &
    step_pids+=($!)
}

is_running() { kill -0 "$1" 2>/dev/null; }

# PID SECONDS: waits for a step to exit, and terminates it after SECONDS.
wait_for_step() {
    local deadline=$((SECONDS + $2))
    while is_running "$1" && ((SECONDS < deadline)); do sleep 1 || true; done
    ! is_running "$1" || kill "$1"
}

# PID: ends the job with the status of that step, or requeues it if the run has paused or was preempted.
finish_job() {
    local status=0 preempted='' job=$SLURM_JOB_ID
    # One task of an array has the job id of the entire array.
    [[ ${SLURM_ARRAY_TASK_ID:-} ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    while is_running "$1"; do sleep 1 || true; done
    wait "$1" || status=$?
    [[ $(scontrol show job "$job") =~ PreemptTime=[0-9] ]] && preempted=yes
    if [[ ! $is_cancelled && (-e $NEMO_LIKE_ALIGNER_PAUSED || ($preempted && $status != 0)) ]]; then
        echo "requeueing job $job"
        scontrol requeue "$job"
    fi
    exit "$status"
}
