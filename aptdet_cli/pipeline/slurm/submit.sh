#!/usr/bin/env bash
# Submit the whole pipeline as a chain of SLURM jobs:  slurm/submit.sh [SETTINGS_FILE]
# Submitting again redoes only what is missing, and what was made with other settings.
set -euo pipefail

say() { printf 'submit.sh: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }

scripts=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
settings=$(realpath -e -- "${1:-$scripts/settings.sh}")
cd "$scripts/.."
source "$settings"

[[ $IMAGES ]] || fail "$settings: IMAGES is empty; set it to the folder of images"
[[ $SHARDS =~ ^([1-9][0-9]*)?$ ]] || fail "$settings: SHARDS=$SHARDS is not a count; give 1 or more"
[[ $GPUS =~ ^[0-9]+$ ]] || fail "$settings: GPUS=$GPUS is not a count; give 0 or more"
[[ $MEMORY =~ ^([0-9]+)([KMGT]?)$|^$ ]] || fail "$settings: MEMORY=$MEMORY is not a size, such as 32G"
for program in aptdet sbatch; do
  command -v $program >/dev/null || fail "$program is not on PATH; load it in $settings"
done

# Whatever can fail does so here, and not after hours in the queue.
recipe=$(aptdet recipes "$RECIPE")
finetune_recipe=${FINETUNE_RECIPE:+$(aptdet recipes "$FINETUNE_RECIPE")}
labels=${LABELS:+$(cksum <"$LABELS")}
val=${VAL:+$(cksum <"$VAL")}
[[ $LABELS ]] && aptdet list -- "$LABELS" >/dev/null

mkdir -p -- "$OUT"
OUT=$(realpath -- "$OUT")
state=$OUT/.slurm
mkdir -p "$state" "$OUT/logs"
touch "$state/jobs"
queued=$(squeue --noheader --user="$(id -u)" --format=%F)
if waiting=$(grep -Fxf "$state/jobs" <<<"$queued"); then
  fail "$OUT: its jobs are still queued; wait, or scancel $(sort -u <<<"$waiting" | xargs)"
fi

# Move results out of the way, since they may have cost days.
set_aside() {
  local name
  for name; do
    [[ -e $OUT/$name ]] || continue
    : "${aside:=$(mktemp -d "$OUT/outdated-XXXX")}"
    mv "$OUT/$name" "$aside/"
    say "$name is out of date, and is now in $aside"
  done
}

# depends STEP SETTINGS RESULT...: the results depend on these settings and on those of all earlier steps.
so_far=
depends() {
  so_far=$(cksum <<<"$so_far $2")
  [[ -e $state/$1 && $(<"$state/$1") == "$so_far" ]] || set_aside "${@:3}"
  echo "$so_far" >"$state/$1"
}

# Every shard must cut the same list, however the folder changes while the jobs wait.
depends images "$IMAGES $val" images.txt
so_far= # later steps depend on the list alone, so correcting a box of VAL keeps the pretraining
if [[ -e $OUT/images.txt ]]; then
  say "keeping the list in $OUT/images.txt; delete it to list the images afresh"
else
  aptdet list ${VAL:+--without "$VAL"} -o "$OUT/images.txt" -- "$IMAGES"
fi
: "${SHARDS:=$(($(wc -l <"$OUT/images.txt") / 10000 + 1))}"

depends propose "$(cksum <"$OUT/images.txt") $SEED ${FEATURIZE[*]-} / ${PROPOSE[*]-}" proposals
depends cluster "${CLUSTER[*]-}" stage0.h5
depends train "$recipe" stage1 relabelled stage1.h5 stage2
depends finetune "$finetune_recipe $labels $val" finetune
[[ -e $OUT/stage1/model.safetensors ]] || set_aside relabelled # a new model's shards would not join them

# The jobs read this copy, so the settings can be edited while they wait.
declare -p OUT LABELS VAL RECIPE FINETUNE_RECIPE SEED SHARDS FEATURIZE PROPOSE CLUSTER >"$state/settings"

# submit STEP GPUS_PER_NODE [SBATCH_OPTION...]: the job starts when the previous one has succeeded.
previous=
submit() {
  local step=$1 gpus=$2 tasks=$(($2 > 1 ? $2 : 1)) partition=$PARTITION log=%x-%j job
  local options=(--parsable --job-name="$step" --export=ALL --requeue --open-mode=append --nodes=1)
  if ((gpus)); then options+=(--gres="gpu:$gpus"); else partition=${CPU_PARTITION:-$PARTITION}; fi
  [[ ${3-} == --array=* ]] && log=%x-%A_%a
  [[ $MEMORY =~ ^([0-9]+)(.?)$ ]] && options+=(--mem="$((BASH_REMATCH[1] * tasks))${BASH_REMATCH[2]}")
  options+=(--ntasks-per-node=$tasks --output="${OUT//%/%%}/logs/$log.log")
  options+=(${CPUS:+--cpus-per-task="$CPUS"} ${TIME:+--time="$TIME"})
  options+=(${partition:+--partition="$partition"} ${ACCOUNT:+--account="$ACCOUNT"})
  options+=(${previous:+--dependency="afterok:$previous" --kill-on-invalid-dep=yes})
  if ! job=$(sbatch "${options[@]}" "${@:3}" ${SBATCH[@]+"${SBATCH[@]}"} "$scripts/job.sh" "$state/settings" "$step"); then
    [[ $previous ]] && xargs scancel <"$state/jobs"
    fail "$settings: SLURM refused the $step job, so nothing is queued; correct the settings"
  fi
  previous=${job%%;*}
  echo "$previous" >>"$state/jobs"
  echo "$previous $step"
}

# submit_shards STEP FOLDER JOINING_STEP RESULT: an array of the missing shards, and the job that joins them.
submit_shards() {
  local shard missing=
  [[ -e $OUT/$4 ]] && return
  mkdir -p "$OUT/$2"
  for ((shard = 0; shard < SHARDS; shard++)); do
    [[ -e $OUT/$2/$shard-of-$SHARDS.h5 ]] || missing+=,$shard
  done
  [[ $missing ]] && submit "$1" $((GPUS > 0)) --array="${missing#,}"
  submit "$3" 0
}

submit_training() {
  [[ -e $OUT/$1/model.safetensors ]] && return
  submit "$1" "$GPUS" --nodes="${NODES:-1}" --signal="B:USR1@$WARNING_SECONDS"
}

: >"$state/jobs"
submit_shards propose proposals cluster stage0.h5
submit_training stage1
submit_shards relabel relabelled join stage1.h5
submit_training stage2
[[ $LABELS ]] && submit_training finetune

if [[ $previous ]]; then say "results and logs will be in $OUT"; else say "nothing is missing in $OUT"; fi
