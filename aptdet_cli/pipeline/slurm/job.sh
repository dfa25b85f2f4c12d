#!/usr/bin/env bash
# One job of the chain. submit.sh runs it as:  sbatch job.sh FROZEN_SETTINGS STEP
set -eo pipefail
source "$1"

MOST_REQUEUES=200

# Train on all the job's tasks. SLURM warns this shell alone of the time limit, so pass the warning on;
# `aptdet train` then saves and fails, and the job goes back into the queue with its dependants waiting.
train() {
  local warned= status=0 launcher
  trap 'warned=yes; kill -USR1 $launcher || true' USR1
  srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    aptdet train --seed "$SEED" --move-outdated "$@" &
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

shard=$SLURM_ARRAY_TASK_ID/$SHARDS
part=$SLURM_ARRAY_TASK_ID-of-$SHARDS.h5

case $2 in
propose)
  aptdet featurize "$OUT/images.txt" --shard "$shard" "${FEATURIZE[@]}" |
    aptdet propose --seed "$SEED" "${PROPOSE[@]}" -o "$OUT/proposals/$part"
  ;;
cluster) aptdet cluster "$OUT"/proposals/*-of-"$SHARDS".h5 --seed "$SEED" "${CLUSTER[@]}" -o "$OUT/stage0.h5" ;;
stage1) train "$OUT/stage0.h5" --recipe "$RECIPE" -o "$OUT/stage1" ;;
relabel) aptdet relabel "$OUT/stage1" "$OUT/images.txt" --shard "$shard" -o "$OUT/relabelled/$part" ;;
join) aptdet convert "$OUT"/relabelled/*-of-"$SHARDS".h5 -o "$OUT/stage1.h5" ;;
stage2) train "$OUT/stage1.h5" --recipe "$RECIPE" --init "$OUT/stage1" -o "$OUT/stage2" ;;
finetune)
  train "$LABELS" --init "$OUT/stage2" ${FINETUNE_RECIPE:+--recipe "$FINETUNE_RECIPE"} ${VAL:+--val "$VAL"} \
    -o "$OUT/finetune"
  ;;
esac
