#!/usr/bin/env bash
# One run on several nodes, with a torchrun on each. Submit it from the checkout:
#   sbatch scripts/torchrun.sbatch [overrides]
#   sbatch --nodes=4 --gpus-per-node=8 --time=8:00:00 scripts/torchrun.sbatch [overrides]
# Near the time limit, and on preemption, the run saves, and the job is requeued and resumes.
#SBATCH --job-name=truestep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python)}
ranks_per_node=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
restarts=${SLURM_RESTART_COUNT:-0}
folder=outputs/slurm-$SLURM_JOB_ID # the same after a requeue, which is what resumes the run
for argument; do
  case $argument in
    hydra.run.dir=* | resume=*) folder=${argument#*=} ;;
  esac
done
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')

# SLURM signals every process of the step, and USR2 would kill torchrun. It passes on the signals
# that are named here; that of torch 2.9 can't, and ignores them instead.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGUSR1,SIGUSR2
# It would kill the ranks 30 s after a signal, however long an update and a save take. SLURM does
# that at the time limit anyway.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-86400}
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c 'trap "" USR1 USR2; exec "$0" -m torch.distributed.run --node-rank="$SLURM_NODEID" "$@"' "$python" \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks_per_node" \
  --master-addr="$address" --master-port=$((20000 + (7 * SLURM_JOB_ID + restarts) % 12000)) \
  -m truestep train "hydra.run.dir='$folder'" "$@"
status=$?

# torchrun turns every status into 1, so the summary tells. A cancelled job is no longer RUNNING.
if grep -qs '"status": "interrupted"' "$folder/summary.json" && ! grep -q max_minutes "$folder/summary.json" &&
  [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
