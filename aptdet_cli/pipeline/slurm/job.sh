#!/usr/bin/env bash
# One job of the chain. submit.sh runs it in the project's folder as:  sbatch job.sh STEP_FILE [FIRST_SHARD]
source make/step.sh
source "$1"

MOST_REQUEUES=200

# Train on all the job's tasks. SLURM warns this shell alone of the time limit, so pass the warning on;
# `aptdet train` then saves and fails, and the job goes back into the queue with its dependants waiting.
train() {
  local warned= status=0 launcher
  trap 'warned=yes; kill -USR1 $launcher || true' USR1
  srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} bash -c "exec $command" &
  launcher=$!
  while kill -0 $launcher 2>/dev/null; do wait $launcher || true; done # a signal ends `wait` early
  wait $launcher || status=$?
  if ((status)) && [[ $warned ]]; then
    if ((${SLURM_RESTART_COUNT:-0} < MOST_REQUEUES)); then
      echo "job.sh: the time limit is near, so the job is requeued" >&2
      scontrol requeue "$SLURM_JOB_ID"
      sleep 300 # until SLURM ends this shell: a failure reported now could overtake the requeue
    else
      echo "job.sh: requeued $MOST_REQUEUES times; raise TIME and submit again" >&2
    fi
  fi
  return $status
}

echo "$command" >&2
export SHARDS
case $job in
shards)
  index=$(($2 + SLURM_ARRAY_TASK_ID))
  SHARD=$index/$SHARDS PART=$out/$parts/$index-of-$SHARDS.h5 run_command
  ;;
train) make_result train ;;
*) make_result run_command ;;
esac
