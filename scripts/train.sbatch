#!/usr/bin/env bash
# Trains under Slurm, on one node or several. Before the time limit it saves, and puts itself back in the queue.
#
#   sbatch --gpus-per-node 8 --cpus-per-gpu 8 --time 4:00:00 scripts/train.sbatch --config my.yaml
#   sbatch --nodes 4 --gpus-per-node 8 --exclusive --time 4:00:00 scripts/train.sbatch --config my.yaml
#   OPSD_TEACHER_GPUS=half sbatch --gpus-per-node 8 --cpus-per-task 64 scripts/train.sbatch --config my.yaml
#   OPSD_VLLM_GPUS=2 OPSD_VLLM_MODEL=org/student sbatch --gpus-per-node 8 scripts/train.sbatch --config my.yaml
#
# sbatch flags override the lines below. docs/scale.md lists the OPSD_ variables.
#SBATCH --job-name=opsd
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

fail() {
  echo "error: $*" >&2
  exit 2
}

# So many of this node's GPUs from a given one on, as CUDA_VISIBLE_DEVICES lists them.
# shellcheck disable=SC2329 # the nodes call it
gpu_range() {
  local all IFS=,
  read -ra all <<< "${CUDA_VISIBLE_DEVICES:-$(seq -s , 0 $((SLURM_GPUS_ON_NODE - 1)))}"
  echo "${all[*]:$1:$2}"
}

address_of() {
  scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'
}

# Runs on each node, and puts servers on its last GPUs. The arguments are the addresses that the nodes listen on.
# shellcheck disable=SC2329 # srun calls it
serve_node() {
  local addresses=("$@") first=$((${SLURM_GPUS_ON_NODE:-0} - OPSD_VLLM_GPUS)) each=$OPSD_VLLM_TENSOR_PARALLEL number options
  ((first > 0)) || fail "OPSD_VLLM_GPUS=$OPSD_VLLM_GPUS leaves none of a node's ${SLURM_GPUS_ON_NODE:-0} GPU(s) to train on."
  read -ra options <<< "${OPSD_VLLM_OPTIONS:-}"
  for ((number = 0; number < OPSD_VLLM_GPUS / each; number++)); do
    CUDA_VISIBLE_DEVICES=$(gpu_range $((first + number * each)) "$each") "$OPSD_VLLM_SCRIPT" "$OPSD_VLLM_MODEL" \
      --host "${addresses[SLURM_NODEID]}" --port $((OPSD_VLLM_PORT + number)) --tensor-parallel-size "$each" "${options[@]}" &
  done
  wait -n
}

# Starts a step of servers, waits until all of them answer, and sets `served` to the flags that name them.
start_servers() {
  export OPSD_VLLM_SCRIPT=${OPSD_VLLM_SCRIPT:-$PWD/scripts/serve_vllm.sh} OPSD_VLLM_TENSOR_PARALLEL=${OPSD_VLLM_TENSOR_PARALLEL:-1}
  export OPSD_VLLM_PORT=${OPSD_VLLM_PORT:-$((10000 + SLURM_JOB_ID % 600 * 16))}
  [[ -n ${OPSD_VLLM_MODEL:-} ]] || fail "OPSD_VLLM_GPUS needs OPSD_VLLM_MODEL, which is student.model."
  if ! [[ $OPSD_VLLM_TENSOR_PARALLEL =~ ^[1-9][0-9]*$ ]] || ((OPSD_VLLM_GPUS % OPSD_VLLM_TENSOR_PARALLEL)); then
    fail "OPSD_VLLM_TENSOR_PARALLEL should divide OPSD_VLLM_GPUS."
  fi
  "$OPSD_VLLM_SCRIPT" --install # once, and not by every server at the same time
  local addresses=() urls=() node number url deadline=$((SECONDS + 1800))
  for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    # The servers have no authentication, so they leave loopback only for other nodes' sake.
    if ((SLURM_JOB_NUM_NODES == 1)); then addresses+=(127.0.0.1); else addresses+=("$(address_of "$node")"); fi
    for ((number = 0; number < OPSD_VLLM_GPUS / OPSD_VLLM_TENSOR_PARALLEL; number++)); do
      urls+=("http://${addresses[-1]}:$((OPSD_VLLM_PORT + number))")
    done
  done
  "${on_each_node[@]}" bash -c 'serve_node "$@"' vllm "${addresses[@]}" &
  servers=$!
  trap 'kill "$servers" 2> /dev/null || true' EXIT
  for url in "${urls[@]}"; do
    until curl --silent --fail --noproxy '*' --max-time 10 --output /dev/null "$url/health"; do
      kill -0 "$servers" 2> /dev/null || fail "A vLLM server has ended before it answered. Its output is above."
      ((SECONDS < deadline)) || fail "The vLLM server at $url has not answered in 30 minutes."
      sleep 2
    done
  done
  served=(--rollout.engine vllm --rollout.url "[$(printf '"%s",' "${urls[@]}" | sed 's/,$//')]")
}

# Runs on each node, whose GPU count need not be the first node's.
# shellcheck disable=SC2329 # srun calls it
launch_node() {
  local gpus=${SLURM_GPUS_ON_NODE:-0} ranks container placement=()
  if ((${OPSD_VLLM_GPUS:-0})); then
    gpus=$((gpus - OPSD_VLLM_GPUS))
    CUDA_VISIBLE_DEVICES=$(gpu_range 0 "$gpus")
    export CUDA_VISIBLE_DEVICES
  fi
  ranks=$((gpus > 0 ? gpus : 1))
  if [[ ${OPSD_TEACHER_GPUS:-} == half ]]; then
    ((gpus >= 2 && gpus % 2 == 0)) || fail "OPSD_TEACHER_GPUS=half needs an even number of GPUs on a node, not $gpus."
    ranks=$((gpus / 2))
    placement=(--teacher.placement complement)
  fi
  ranks=${OPSD_RANKS_PER_NODE:-$ranks}
  if [[ $ranks =~ ^[0-9]+$ ]] && ((${SLURM_CPUS_ON_NODE:-$ranks} < ranks)); then
    echo "warning: The $ranks ranks of node $SLURM_NODEID share $SLURM_CPUS_ON_NODE CPU(s)." \
      "Ask sbatch for more, with --cpus-per-gpu, --cpus-per-task or --exclusive." >&2
  fi
  read -ra container <<< "${OPSD_CONTAINER:-}"
  exec "${container[@]}" torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node_rank "$SLURM_NODEID" \
    --nproc_per_node "$ranks" --master_addr "$OPSD_ADDRESS" --master_port "$OPSD_PORT" \
    -m opsd train "$@" "${placement[@]}"
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail "Submit this script with sbatch."
[[ ${OPSD_TEACHER_GPUS:-shared} =~ ^(half|shared)$ ]] || fail "OPSD_TEACHER_GPUS should be half or shared."
[[ ${OPSD_VLLM_GPUS:-0} =~ ^(0|[1-9][0-9]*)$ ]] || fail "OPSD_VLLM_GPUS should be a number."
if [[ -n ${OPSD_SETUP:-} ]]; then
  set +u # module systems and conda read variables that are not set
  eval "$OPSD_SETUP"
  set -u
fi
if [[ -z ${OPSD_CONTAINER:-} ]]; then
  venv=${OPSD_VENV:-${VIRTUAL_ENV:-$PWD/.venv}}
  [[ -z ${OPSD_VENV:-} || -x $venv/bin/torchrun ]] || fail "OPSD_VENV: $venv has no bin/torchrun."
  export PATH="$venv/bin:$PATH"
  command -v torchrun > /dev/null || fail "torchrun is not found. Run scripts/setup.sh, or set OPSD_VENV."
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export OPSD_ADDRESS=${OPSD_ADDRESS:-$(address_of "$first_node")}
export OPSD_PORT=${OPSD_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # jobs that share a node need different ports
# torchrun would kill a rank 30 s after the signal, whether or not it has saved.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}
export SLURM_EXPORT_ENV=ALL # also after sbatch --export=NONE
export -f launch_node serve_node gpu_range fail

# A step that names no count gets all of the job's CPUs on each node. It does not always inherit sbatch's count.
on_each_node=(srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES")
on_each_node+=(${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
served=()
if ((${OPSD_VLLM_GPUS:-0})); then
  on_each_node+=(--overlap) # two steps share the job's CPUs and GPUs
  start_servers
fi

out_of_time=false
# The ranks get SIGTERM, which torchrun passes on. SIGUSR1 would kill torchrun alone.
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1
# On pre-emption or scancel, Slurm signals the ranks itself. This shell must outlive their save.
trap : TERM

"${on_each_node[@]}" --kill-on-bad-exit bash -c 'launch_node "$@"' opsd "$@" "${served[@]}" &
step=$!
while kill -0 "$step" 2> /dev/null; do
  wait "$step" || true # a signal ends this wait early
done
status=0
wait "$step" || status=$?

if ((status != 0)) && $out_of_time; then
  ((${SLURM_RESTART_COUNT:-0} < ${OPSD_MAX_REQUEUES:-100})) || fail "Not requeued: OPSD_MAX_REQUEUES is reached."
  echo "The time limit is near, so job $SLURM_JOB_ID is requeued."
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
